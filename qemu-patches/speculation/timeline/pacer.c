/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Spaces out checkpoints that are taken on demand. */
#include "qemu/osdep.h"
#include "speculation/base/clock.h"
#include "speculation/timeline/pacer.h"

/* The guest runs at least this many times as long as a checkpoint takes. */
#define RUN_PER_COST 3

void pacer_restart(Pacer *pacer)
{
    pacer->since_ns = spec_now_ns();
}

void pacer_add_cost(Pacer *pacer, int64_t ns)
{
    /* Quick to fall, so that one large checkpoint does not delay the next. */
    pacer->cost_ns = MIN(ns, (3 * pacer->cost_ns + ns) / 4);
}

int64_t pacer_due_ns(const Pacer *pacer, int64_t period_ns, bool is_awaited)
{
    return pacer->since_ns +
           (is_awaited ? RUN_PER_COST * pacer->cost_ns : period_ns);
}
