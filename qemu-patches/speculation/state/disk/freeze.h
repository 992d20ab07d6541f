/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Whoever has a guest agent freeze the guest is about to copy its images.  So
 * the journal writes through until the thaw, and the agent's replies wait for
 * the images.  Call with the BQL.
 */
#ifndef SPECULATION_STATE_DISK_FREEZE_H
#define SPECULATION_STATE_DISK_FREEZE_H

typedef enum FreezeState {
    FREEZE_THAWED,
    FREEZE_ASKED,
    FREEZE_FROZEN,
} FreezeState;

/* One for each character channel, which may be an agent's.  Starts zeroed. */
typedef struct Freeze {
    FreezeState state;
    uint64_t mark; /* the disks' writes before the last output */
    /* How much of each phrase has just gone by. */
    uint8_t freeze, thaw, success, error;
} Freeze;

void freeze_note_input(Freeze *freeze, const uint8_t *bytes, size_t length);

/* Returns whether this output has to ask freeze_may_send(). */
bool freeze_note_output(Freeze *freeze, const uint8_t *bytes, size_t length);

/* If not, spec_output_retry() follows when that may have changed. */
bool freeze_may_send(const Freeze *freeze);

/* The guest's end has closed, or the channel goes. */
void freeze_end(Freeze *freeze);

#endif
