/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Parks guest requests that wait for the journal or for a flush.  Any thread.
 *
 *     for (;;) {
 *         unsigned seen = park_wakes();
 *         if (condition || !park_is_allowed(filter, reasons)) break;
 *         park_co_wait(seen);
 *     }
 */
#ifndef SPECULATION_STATE_DISK_PARK_H
#define SPECULATION_STATE_DISK_PARK_H

/* Reasons not to wait.  A flush heeds all of them, and completes early. */
typedef enum Haste {
    HASTE_XSYNC = 1,
    HASTE_CHECKPOINT = 2,
    HASTE_SPECULATION = 4,
    HASTE_FAULT = 8,
} Haste;

void park_set_haste(Haste reason, bool holds);

/* False while @filter is drained, or one of @reasons holds. */
bool park_is_allowed(BlockDriverState *filter, unsigned reasons);

/* Lets every parked request look at its condition again. */
void park_wake(void);

unsigned park_wakes(void);

/* Waits for park_wake(), unless there was one since park_wakes() gave @seen. */
void coroutine_fn park_co_wait(unsigned seen);

#endif
