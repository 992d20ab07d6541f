/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Whether xsync completes flushes early, or honestly.  Not thread-safe.
 *
 * An early flush spares one wait, but all output behind it waits in its place.
 * Many clients that talk to a database in turns lose by that, while a job that
 * only prints its progress gains.  The two look alike from here.  So while far
 * more output waits than there are flushes, the other way is tried now and
 * then, and the one with more flushes and output a second is kept.
 */
#ifndef SPECULATION_CORE_JOURNAL_FLUSH_CHOICE_H
#define SPECULATION_CORE_JOURNAL_FLUSH_CHOICE_H

#include <stdbool.h>
#include <stdint.h>

/* Begins as all zeroes. */
typedef struct FlushChoice {
    bool is_honest;
    bool is_trial;
    int64_t last_trial_us, trial_length_us;
    double kept_rate;  /* of the way that was kept, around that trial */
    double trial_loss; /* the share of that which the other way lacked */

    /* The present period */
    int64_t began_us, last_flush_us;
    uint64_t flushes, outputs, held;
} FlushChoice;

/*
 * The guest flushes.  Since its last flush it has made @outputs items of
 * output, of which @held had to wait for the disks.  Returns whether this flush
 * is to be honest.
 */
bool flush_choice_next(FlushChoice *choice, int64_t now_us, uint64_t outputs,
                       uint64_t held);

#endif
