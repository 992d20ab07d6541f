/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A short stop of the guest that, unlike vm_stop(), flushes nothing and tells
 * nobody.  Call from the main loop itself: not from a coroutine, a nested
 * event loop or a timer on the virtual clock.
 */
#ifndef SPECULATION_STATE_PAUSE_H
#define SPECULATION_STATE_PAUSE_H

/* Stops the vCPUs.  Disk requests may still be in flight. */
void spec_pause_begin(void);

/*
 * Completes every request that a device has taken from the guest, and takes
 * no new one.  Nothing changes RAM or device state until the pause ends.
 */
void spec_pause_drain(void);

/* For a VM that may have block jobs.  Fails while one keeps requests back. */
bool spec_pause_try_drain(void);

/* Lets devices take requests again, ahead of the vCPUs. */
void spec_pause_undrain(void);

/* Undrains if need be.  Returns the length of the pause in nanoseconds. */
int64_t spec_pause_end(void);

/* The length of all pauses so far. */
int64_t spec_pause_total_ns(void);

#endif
