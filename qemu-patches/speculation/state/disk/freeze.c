/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Follows qemu-guest-agent's protocol just far enough to see a freeze. */
#include "qemu/osdep.h"

#include "speculation/state/disk/freeze.h"
#include "speculation/state/disk/session/session.h"

/* Inside a JSON string these would have backslashes. */
#define FREEZE_PHRASE "\"execute\":\"guest-fsfreeze-freeze"
#define THAW_PHRASE "\"execute\":\"guest-fsfreeze-thaw"
#define SUCCESS_PHRASE "\"return\":"
#define ERROR_PHRASE "\"error\":"

static unsigned frozen_channels;

/* Whether @byte completes @phrase.  The agent also takes single quotes. */
static bool freeze_match(uint8_t *matched, const char *phrase, uint8_t byte)
{
    if (g_ascii_isspace(byte)) {
        return false;
    }
    byte = byte == '\'' ? '"' : byte;
    *matched = byte == phrase[*matched] ? *matched + 1 : byte == phrase[0];
    if (phrase[*matched]) {
        return false;
    }
    *matched = 0;
    return true;
}

static void freeze_enter(Freeze *freeze, FreezeState state)
{
    frozen_channels += (state != FREEZE_THAWED);
    frozen_channels -= (freeze->state != FREEZE_THAWED);
    freeze->state = state;
    session_write_through(SPECULATION_WRITE_THROUGH_FROZEN, frozen_channels);
}

void freeze_end(Freeze *freeze)
{
    if (freeze->state != FREEZE_THAWED) {
        freeze_enter(freeze, FREEZE_THAWED);
    }
}

void freeze_note_input(Freeze *freeze, const uint8_t *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        if (freeze_match(&freeze->freeze, FREEZE_PHRASE, bytes[i]) &&
            freeze->state == FREEZE_THAWED) {
            freeze_enter(freeze, FREEZE_ASKED);
        }
        if (freeze_match(&freeze->thaw, THAW_PHRASE, bytes[i])) {
            freeze_end(freeze);
        }
    }
}

bool freeze_note_output(Freeze *freeze, const uint8_t *bytes, size_t length)
{
    /* Only the first reply counts: a frozen agent refuses most commands. */
    for (size_t i = 0; freeze->state == FREEZE_ASKED && i < length; i++) {
        if (freeze_match(&freeze->success, SUCCESS_PHRASE, bytes[i])) {
            freeze_enter(freeze, FREEZE_FROZEN);
        } else if (freeze_match(&freeze->error, ERROR_PHRASE, bytes[i])) {
            freeze_end(freeze);
        }
    }
    if (freeze->state == FREEZE_THAWED || !session_journal()) {
        return false;
    }
    freeze->mark = journal_status(session_journal()).next;
    journal_hurry(session_journal(), freeze->mark);
    return true;
}

bool freeze_may_send(const Freeze *freeze)
{
    JournalStatus status;

    if (freeze->state == FREEZE_THAWED || !session_journal()) {
        return true;
    }
    status = journal_status(session_journal());
    return status.whole &&
           status.durable >= MIN(freeze->mark, status.committed);
}
