/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The host's monotonic clock, which no pause or rollback touches. */
#ifndef SPECULATION_BASE_CLOCK_H
#define SPECULATION_BASE_CLOCK_H

#include "qemu/timer.h"

static inline int64_t spec_now_ms(void)
{
    return qemu_clock_get_ms(QEMU_CLOCK_REALTIME);
}

static inline int64_t spec_now_ns(void)
{
    return qemu_clock_get_ns(QEMU_CLOCK_REALTIME);
}

#endif
