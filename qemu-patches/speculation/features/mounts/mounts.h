/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The mount source: output waits until the guest's agent has synced its xsync
 * mounts, and that sync is durable.  Call with the BQL.  Every function works
 * in a VM without the hint device.
 */
#ifndef SPECULATION_FEATURES_MOUNTS_MOUNTS_H
#define SPECULATION_FEATURES_MOUNTS_MOUNTS_H

#include "qapi/qapi-types-speculation.h"
#include "speculation/core/gate/marks.h"

/* For the device. */

/* At most once.  Registers the source and its section of device state. */
void spec_mounts_attach(void);

/* Accesses of 64 bits, at an offset into the window.  Any value is safe. */
uint64_t spec_mounts_read(uint64_t offset);
void spec_mounts_write(uint64_t offset, uint64_t value);

/* The machine resets. */
void spec_mounts_reset(void);

/* For the gate. */

/* The other sources have come this far.  May commit mount marks. */
void spec_mounts_advance(Marks committed);

/* Explicit speculation @id has failed, and the devices are loaded. */
void spec_mounts_roll_back(uint64_t id);

/* Whether output with this committed mark must be dropped, not released. */
bool spec_mounts_is_lost(uint64_t mark);

/*
 * Whether held output can only leave if the vCPUs run.  A full gate must then
 * push back on the devices.
 */
bool spec_mounts_need_guest(void);

/* NULL without the device. */
SpeculationMountsInfo *spec_mounts_query(void);

#endif
