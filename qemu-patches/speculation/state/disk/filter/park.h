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
#ifndef SPECULATION_STATE_DISK_FILTER_PARK_H
#define SPECULATION_STATE_DISK_FILTER_PARK_H

/* Reasons for a request not to wait.  A flush heeds all of them. */
typedef enum NoWaitReason {
    NO_WAIT_CHECKPOINT = 1,
    NO_WAIT_SPECULATION = 2,
    NO_WAIT_FAULT = 4,
} NoWaitReason;

void park_forbid(NoWaitReason reason, bool holds);

/* False while @filter is drained, or one of @reasons holds. */
bool park_is_allowed(BlockDriverState *filter, unsigned reasons);

/* Lets every parked request look at its condition again. */
void park_wake(void);

unsigned park_wakes(void);

/* Waits for park_wake(), unless there was one since park_wakes() gave @seen. */
void coroutine_fn park_co_wait(unsigned seen);

#endif
