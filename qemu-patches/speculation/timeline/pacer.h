/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Spaces out checkpoints that are taken on demand, so the guest gets to run. */
#ifndef SPECULATION_TIMELINE_PACER_H
#define SPECULATION_TIMELINE_PACER_H

/* It starts as all zero. */
typedef struct Pacer {
    int64_t since_ns; /* the guest has run since then */
    int64_t cost_ns;  /* of a checkpoint, smoothed */
} Pacer;

/* The guest begins to run, after a checkpoint or a wait. */
void pacer_restart(Pacer *pacer);

void pacer_add_cost(Pacer *pacer, int64_t ns);

/*
 * When the next checkpoint is due: as soon as the guest has had its share if
 * @is_awaited, else after @period_ns.
 */
int64_t pacer_due_ns(const Pacer *pacer, int64_t period_ns, bool is_awaited);

#endif
