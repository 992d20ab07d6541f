/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Spaces out checkpoints that are taken on demand. */
#include "qemu/osdep.h"
#include "speculation/base/clock.h"
#include "speculation/state/x86/x86.h"
#include "speculation/timeline/pacer.h"

/* A busy guest runs so many times as long as a checkpoint takes, */
#define RUN_PER_COST 8
/* unless output would wait longer than this for that. */
#define PATIENCE_NS (6 * SCALE_MS)
/* No event tells that KVM has put a vCPU to sleep. */
#define IDLE_POLL_NS (200 * SCALE_US)

void pacer_restart(Pacer *pacer)
{
    pacer->since_ns = spec_now_ns();
}

void pacer_add_cost(Pacer *pacer, int64_t ns)
{
    /* Quick to fall, so that one large checkpoint does not delay the next. */
    pacer->cost_ns = MIN(ns, (3 * pacer->cost_ns + ns) / 4);
}

int64_t pacer_awaited_ns(const Pacer *pacer, int least_run_per_cost)
{
    int64_t share_ns = MAX(least_run_per_cost * pacer->cost_ns,
                           MIN(RUN_PER_COST * pacer->cost_ns, PATIENCE_NS));

    if (spec_x86_is_idle()) {
        return pacer->since_ns;
    }
    return MIN(pacer->since_ns + share_ns, spec_now_ns() + IDLE_POLL_NS);
}
