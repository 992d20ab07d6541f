/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The disk source, and the explicit speculations as the journal sees them.
 * Both outlast sessions.
 */
#include "qemu/osdep.h"

#include "speculation/base/config.h"
#include "speculation/gate/source.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/disk/filter/flush.h"
#include "speculation/state/disk/marks.h"
#include "speculation/state/disk/filter/park.h"
#include "speculation/state/disk/session/session.h"

static GArray *open_ids; /* uint64_t: the open speculations, oldest first */

static void disk_note_output(void)
{
    static uint64_t last;
    uint64_t mark = flush_current_mark();

    if (mark != last && session_journal()) {
        journal_note_output(session_journal());
    }
    last = mark;
}

static void disk_hurry(uint64_t mark)
{
    if (session_journal()) {
        journal_hurry(session_journal(), mark);
    }
}

void disk_marks_init(void)
{
    static const SpecSource source = {
        .current = flush_current_mark,
        .note_output = disk_note_output,
        .hurry = disk_hurry,
    };

    open_ids = g_array_new(FALSE, FALSE, sizeof(uint64_t));
    park_forbid(NO_WAIT_XSYNC, spec_config->xsync);
    spec_source_register(MARK_DISK, &source);
}

uint64_t disk_marks_oldest_open(void)
{
    return open_ids->len ? g_array_index(open_ids, uint64_t, 0) : 0;
}

void spec_disk_set_checkpointing(bool checkpointing)
{
    park_forbid(NO_WAIT_CHECKPOINT, checkpointing);
}

void spec_disk_begin(uint64_t id)
{
    g_array_append_val(open_ids, id);
    park_forbid(NO_WAIT_SPECULATION, true);
    if (session_journal()) {
        journal_begin(session_journal(), id);
    }
}

/* How many open speculations have an id below @id. */
static unsigned disk_open_below(uint64_t id)
{
    unsigned count = 0;

    while (count < open_ids->len &&
           g_array_index(open_ids, uint64_t, count) < id) {
        count++;
    }
    return count;
}

void spec_disk_commit(uint64_t id)
{
    g_array_remove_range(open_ids, 0, disk_open_below(id + 1));
    if (session_journal()) {
        journal_commit(session_journal(), id);
    }
    park_forbid(NO_WAIT_SPECULATION, open_ids->len);
}

void spec_disk_abort(uint64_t id)
{
    g_array_set_size(open_ids, disk_open_below(id));
    if (session_journal()) {
        journal_abort(session_journal(), id);
    }
    park_forbid(NO_WAIT_SPECULATION, open_ids->len);
}
