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
 * A checkpoint that something waits for is due once the guest is idle or has
 * had its share, so one serves all the replies of a busy stretch.  Returns a
 * time that has come if it is due, and else when to ask again.
 */
int64_t pacer_awaited_ns(const Pacer *pacer, int least_run_per_cost);

#endif
