/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The intervals that have yet to pass, and their views.
 *
 *   closed | closed | open
 *
 * While the VM is verified, every speculation is also an interval with the same
 * id, whoever has begun it, and the next checkpoint closes it.  So each state
 * that the VM can go back to is the end of an interval.  BQL unless noted.
 */
#ifndef SPECULATION_FEATURES_VERIFY_INTERVALS_H
#define SPECULATION_FEATURES_VERIFY_INTERVALS_H

#include "speculation/features/verify/view.h"
#include "speculation/gate/output.h"
#include "speculation/state/ram/ram.h"
#include "speculation/timeline/explicit.h"

/* So much of the unchanged neighbours goes with each run of changed pages. */
#define INTERVAL_MARGIN 256

typedef struct Interval {
    uint64_t id;
    Speculation *speculation; /* has it in a slot */
    View *view;
    GArray *runs; /* of pages on loan to the RAM backend; NULL while open */
    bool has_passed;
} Interval;

void intervals_init(void);

/* In a drained pause. */

/* Before a checkpoint, so that nothing can fail after it. */
bool intervals_prepare(Error **errp);

/* After it: the open interval, if any, is closed, and @id is open. */
void intervals_open(uint64_t id);

/* Those up to @id are clean, and their speculations may commit. */
void intervals_pass(uint64_t id);

/* Forgets all, and frees what was kept for more. */
void intervals_end(void);

/* Each is 0 if there is none. */
uint64_t intervals_oldest_id(void);
uint64_t intervals_open_id(void);

unsigned intervals_closed_count(void);
Interval *intervals_first_closed(void);
Interval *intervals_next_closed(Interval *interval);

/* The oldest comes first. */
#define FOREACH_CLOSED_INTERVAL(interval)                         \
    for (Interval *interval = intervals_first_closed(); interval; \
         interval = intervals_next_closed(interval))

/* Of the open interval's writes and output. */
bool intervals_open_is_empty(void);
size_t intervals_open_bytes(void);

/* Of all views. */
size_t intervals_bytes(void);

#endif
