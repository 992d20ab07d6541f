/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The epochs that have yet to pass, and their views.
 *
 *   closed | closed | open
 *
 * While the VM is verified, every speculation is also an epoch with the same
 * id, whoever has begun it, and the next checkpoint closes it.  So each state
 * that the VM can go back to is the end of an epoch.  BQL unless noted.
 */
#ifndef SPECULATION_FEATURES_VERIFY_EPOCHS_H
#define SPECULATION_FEATURES_VERIFY_EPOCHS_H

#include "speculation/core/journal/io.h"
#include "speculation/features/verify/view.h"
#include "speculation/gate/output.h"
#include "speculation/state/ram/ram.h"
#include "speculation/timeline/explicit.h"

/* So much of the unchanged neighbours goes with each run of changed pages. */
#define EPOCH_MARGIN 256

typedef struct Epoch {
    uint64_t id;
    Speculation *speculation; /* has it in a slot */
    View *view;
    GArray *runs; /* of pages on loan to the RAM backend; NULL while open */
    bool has_passed;
} Epoch;

void spec_epochs_init(void);

/* What the VM does.  Each does nothing unless an epoch is open. */

/* Any thread. */
void spec_epochs_note_write(const JournalRequest *write);

/* In a drained pause. */

/* Before a checkpoint, so that nothing can fail after it. */
bool spec_epochs_prepare(Error **errp);

/* After it: the open epoch, if any, is closed, and @id is open. */
void spec_epochs_open(uint64_t id);

/* Those up to @id are clean, and their speculations may commit. */
void spec_epochs_pass(uint64_t id);

/* Forgets all, and frees what was kept for more. */
void spec_epochs_end(void);

/* Each is 0 if there is none. */
uint64_t spec_epochs_oldest_id(void);
uint64_t spec_epochs_open_id(void);

unsigned spec_epochs_closed_count(void);
Epoch *spec_epochs_first_closed(void);
Epoch *spec_epochs_next_closed(Epoch *epoch);

/* The oldest comes first. */
#define FOREACH_CLOSED_EPOCH(epoch)                        \
    for (Epoch *epoch = spec_epochs_first_closed(); epoch; \
         epoch = spec_epochs_next_closed(epoch))

/* Of the open epoch's writes and output. */
bool spec_epochs_open_is_empty(void);
size_t spec_epochs_open_bytes(void);

/* Of all views. */
size_t spec_epochs_bytes(void);

#endif
