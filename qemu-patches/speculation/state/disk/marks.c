/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The disk source, and the explicit speculations as the journal sees them.
 * Both outlast sessions.
 */
#include "qemu/osdep.h"

#include "speculation/base/config.h"
#include "speculation/base/participants.h"
#include "speculation/gate/source.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/disk/filter/flush.h"
#include "speculation/state/disk/marks.h"
#include "speculation/state/disk/filter/park.h"
#include "speculation/state/disk/session/session.h"

/* The ids of the open speculations lie in this range.  Both are 0 without. */
static uint64_t first_open, last_open;

static void disk_note_output(void)
{
    static uint64_t last;
    uint64_t mark = flush_current_mark();

    flush_count_output();
    if (mark != last && session_journal()) {
        journal_note_output(session_journal());
    }
    last = mark;
}

static void disk_hurry(uint64_t mark)
{
    flush_count_held();
    if (session_journal()) {
        journal_hurry(session_journal(), mark);
    }
}

static bool disk_is_quiet(void)
{
    return !spec_config->xsync;
}

/* Flushes complete early, also those in flight, so no pause waits for one. */
static void disk_paused(void)
{
    park_forbid(NO_WAIT_CHECKPOINT, true);
}

static void disk_resuming(void)
{
    park_forbid(NO_WAIT_CHECKPOINT, false);
}

void disk_marks_init(void)
{
    static const SpecSource source = {
        .current = flush_current_mark,
        .note_output = disk_note_output,
        .hurry = disk_hurry,
        .is_quiet = disk_is_quiet,
    };
    static SpecParticipant participant = {
        .order = SPEC_ORDER_STATE,
        .paused = disk_paused,
        .resuming = disk_resuming,
    };

    spec_participant_add(&participant);
    spec_source_register(MARK_DISK, &source);
}

bool disk_marks_is_speculating(void)
{
    return first_open;
}

static void disk_set_open(uint64_t first, uint64_t last)
{
    bool any = first && first <= last;

    first_open = any ? first : 0;
    last_open = any ? last : 0;
    park_forbid(NO_WAIT_SPECULATION, any);
}

void spec_disk_begin(uint64_t id)
{
    disk_set_open(first_open ?: id, id);
    if (session_journal()) {
        journal_begin(session_journal(), id);
    }
}

void spec_disk_commit(uint64_t id)
{
    if (session_journal()) {
        journal_commit(session_journal(), id);
    }
    disk_set_open(MAX(first_open, id + 1), last_open);
}

void spec_disk_abort(uint64_t id)
{
    if (session_journal()) {
        journal_abort(session_journal(), id);
    }
    disk_set_open(first_open, id ? MIN(last_open, id - 1) : 0);
}
