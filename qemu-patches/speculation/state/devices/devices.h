/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The CPU and device half of checkpoints.  Everything needs a drained pause,
 * and no device may come or go between a save and its load.
 */
#ifndef SPECULATION_STATE_DEVICES_DEVICES_H
#define SPECULATION_STATE_DEVICES_DEVICES_H

typedef struct SpecDevices SpecDevices;

void spec_devices_init(void);

SpecDevices *spec_devices_save(Error **errp);
void spec_devices_free(SpecDevices *saved);

/*
 * The first step of a rollback, before RAM goes back, since a reset writes to
 * it.  Resets what loading @saved would not undo, and finds what to load.
 * Returns whether it had to reset the whole machine.
 */
bool spec_devices_prepare_load(SpecDevices *saved, bool must_reset);

/* Leaves the devices fit for any load, also after one has failed. */
void spec_devices_reset_machine(const char *cause);

/*
 * The last step, after RAM has gone back, since devices read it.  For the state
 * of another QEMU, in a VM that has never run, it is the only one.
 */
bool spec_devices_load(SpecDevices *saved, Error **errp);

/* Loads another QEMU's state, but leaves the clocks.  A reset must follow. */
bool spec_devices_try_load(SpecDevices *saved, Error **errp);

#endif
