/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A state of the whole VM.  Call from the main loop itself, as for a pause.
 *
 * A checkpoint is counted.  While a reference is left it can be loaded, any
 * number of times.  That ends when an earlier one is loaded, and when its
 * speculation commits: the journal then no longer has the disks as they were.
 */
#ifndef SPECULATION_TIMELINE_CHECKPOINT_H
#define SPECULATION_TIMELINE_CHECKPOINT_H

#include "speculation/base/participants.h"
#include "speculation/state/devices/devices.h"

typedef struct Checkpoint {
    uint64_t place; /* in the VM's history; also its id in the RAM backend */
    bool has_ram;   /* else its RAM is the VM's present one, or is lost */
    SpecDevices *devices;
    SpecRunState run_state;
    uint64_t disk_mark;   /* the sequence number of the first write after it */
    uint64_t predecessor; /* the newest open speculation then; 0 if none */

    /* private */
    unsigned references;
    unsigned readers;
    bool has_expired;
    QTAILQ_ENTRY(Checkpoint) next; /* with @has_ram */
} Checkpoint;

/* The place that the next checkpoint will have.  No rollback lowers it. */
uint64_t checkpoint_next_place(void);

/* Ends that place without a checkpoint, and returns it. */
uint64_t checkpoint_skip_place(void);

/*
 * In a drained pause.  RAM is not kept, so the checkpoint is whole only until
 * the pause ends, unless checkpoint_keep_ram() follows.
 */
Checkpoint *checkpoint_take(Error **errp);

/* In the same pause.  Sets @pages to the number that it had to deal with. */
bool checkpoint_keep_ram(Checkpoint *checkpoint, size_t *pages, Error **errp);

/* Of a state whose RAM and disks are in place already.  Takes @devices. */
Checkpoint *checkpoint_new(SpecDevices *devices, SpecRunState run_state);

Checkpoint *checkpoint_ref(Checkpoint *checkpoint);

/* Neither needs a pause.  The first gives up loading it. */
void checkpoint_expire(Checkpoint *checkpoint);
void checkpoint_unref(Checkpoint *checkpoint);

/*
 * Between these two, its RAM can be read even if it expires, as long as it
 * @has_ram.  They count as a reference.
 */
Checkpoint *checkpoint_begin_reading(Checkpoint *checkpoint);
void checkpoint_end_reading(Checkpoint *checkpoint);

bool checkpoint_any_has_ram(void);

G_DEFINE_AUTOPTR_CLEANUP_FUNC(Checkpoint, checkpoint_unref)

typedef struct CheckpointLoad {
    /* Given.  NULL for a VM that has never run, and so needs no pause. */
    const SpecRollback *rollback;
    bool leaves_reset; /* no devices are loaded, if it still @has_ram then */
    /* Filled in */
    SpecRunState run_state;
    size_t pages;
    bool has_reset; /* the whole machine */
} CheckpointLoad;

/*
 * Uses up one reference.  A rollback takes a pause that has begun, and cannot
 * fail.  The devices stay stopped.
 */
bool checkpoint_load(Checkpoint *checkpoint, CheckpointLoad *load,
                     Error **errp);

/*
 * Follows it, once the marks that output takes are right.  A VM that has never
 * run is started before.
 */
void checkpoint_finish_load(const CheckpointLoad *load);

/*
 * In a pause that has begun, after a load that @leaves_reset: loads the devices
 * of another checkpoint, whose RAM and disks are in place.  Uses up its
 * reference.  After a failure the VM must roll back.
 */
bool checkpoint_load_other(Checkpoint *checkpoint, Error **errp);

/*
 * For a VM that has never run.  Loads the devices where the host sees nothing
 * of it.  Then puts RAM back and, unless that has failed, resets the machine.
 */
bool checkpoint_try_load(Checkpoint *checkpoint, Error **errp);

#endif
