/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A point that the whole VM can go back to: RAM, CPUs, devices and disks.
 * Call from the main loop itself, as for a pause.
 */
#ifndef SPECULATION_TIMELINE_CHECKPOINT_H
#define SPECULATION_TIMELINE_CHECKPOINT_H

#include "qapi/qapi-types-run-state.h"
#include "qapi/qapi-types-speculation.h"
#include "speculation/state/devices/devices.h"

typedef struct Checkpoint {
    uint64_t id;
    SpecDevices *devices;
    uint64_t replica_mark;   /* of the last output before it */
    ShutdownCause guest_end; /* only an epoch can begin after one */
} Checkpoint;

/*
 * Each takes a pause that has begun, and leaves it to the caller to end: the
 * marks must change first.  @pages is set to the number of pages copied.
 */

/* @id is higher than that of any checkpoint before. */
Checkpoint *checkpoint_take(uint64_t id, size_t *pages, Error **errp);

/*
 * Output since @checkpoint is discarded, and input replayed or dropped.  It
 * and all later checkpoints are then only fit for checkpoint_free().  Returns
 * whether the machine had to be reset.
 */
bool checkpoint_restore(Checkpoint *checkpoint, SpeculationInput input,
                        size_t *pages);

/*
 * May follow checkpoint_restore(): makes @checkpoint one to go back to again,
 * under a new id.
 */
bool checkpoint_renew(Checkpoint *checkpoint, uint64_t id, Error **errp);

/* Follows checkpoint_restore(), once the marks that output takes are right. */
void checkpoint_restart_devices(void);

/*
 * For a VM that has never run, and so needs no pause.  Calls @load, which may
 * change any device, as a rollback would: the host sees nothing of it.  Then
 * puts RAM back and, unless @load has failed half way, resets the machine.
 */
bool checkpoint_try_load(bool (*load)(void *opaque, Error **errp), void *opaque,
                         Error **errp);

/* Gives up going back to @checkpoint, and frees it.  Needs no pause. */
void checkpoint_release(Checkpoint *checkpoint);

void checkpoint_free(Checkpoint *checkpoint);

#endif
