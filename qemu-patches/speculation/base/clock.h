/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The host's monotonic clock, which no pause or rollback touches.
 *
 * With -accel qtest it stands still, until the test sends the qtest command
 * "speculation_clock_step NS".  So a timer that is set from this clock must
 * come from spec_timer_init().
 */
#ifndef SPECULATION_BASE_CLOCK_H
#define SPECULATION_BASE_CLOCK_H

#include "qemu/timer.h"

/* Before any timer is made. */
void spec_clock_init(void);

int64_t spec_now_ns(void);

static inline int64_t spec_now_ms(void)
{
    return spec_now_ns() / SCALE_MS;
}

/* A timer of the main loop.  @scale is SCALE_MS or SCALE_NS. */
void spec_timer_init(QEMUTimer *timer, int scale, QEMUTimerCB *cb,
                     void *opaque);

#endif
