/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Whether the images depend on the journal, and the flags by which they say so.
 *
 * To write through:
 *   1. marks begin to wait for the images, and write-back to keep their order;
 *   2. once the images have all that older marks promised, the header becomes
 *      drained, and nothing would be replayed;
 *   3. the flags go.
 * The way back has the same steps in reverse.
 */
#include <errno.h>

#include "speculation/core/journal/store/apply.h"
#include "speculation/core/journal/internal.h"

/* Spares the images two flushes for each of a row of speculations. */
#define UNFLAG_DELAY G_TIME_SPAN_SECOND

/* Each sync checks too.  This is for what earlier ones have promised. */
#define PLACE_INTERVAL (200 * G_TIME_SPAN_MILLISECOND)

static bool through_is_wanted(Journal *j)
{
    return j->through.asked || j->through.misplaced;
}

/* Whether a copy of the header says that it is @drained, or soon may. */
static bool through_header_may_be(Journal *j, bool drained)
{
    return j->header.drained == drained ||
           (j->copies_left && j->storing.drained == drained);
}

bool journal_is_through(Journal *j)
{
    return through_is_wanted(j) || through_header_may_be(j, true);
}

uint64_t journal_releasable(Journal *j)
{
    uint64_t limit = journal_is_through(j) ? journal_copied(j) : UINT64_MAX;

    j->through.reached = MAX(j->through.reached, MIN(j->durable, limit));
    return j->through.reached;
}

bool journal_wants_drained(Journal *j)
{
    return through_is_wanted(j) &&
           (j->header.drained || journal_copied(j) >= j->through.from);
}

static void through_set(Journal *j, bool *reason, bool holds)
{
    if (holds && !journal_is_through(j)) {
        journal_releasable(j);
        j->through.from = journal_committed(j);
        journal_want_write_back(j, j->through.from);
    }
    *reason = holds;
    g_cond_signal(&j->syncer.wake);
}

void journal_write_through(Journal *j, bool through)
{
    g_mutex_lock(&j->lock);
    through_set(j, &j->through.asked, through);
    g_mutex_unlock(&j->lock);
    j->options.changed();
}

void journal_check_length(Journal *j)
{
    JournalFile *file = j->options.file;
    int64_t needed = JOURNAL_RING_OFFSET + j->header.capacity, size;

    g_mutex_unlock(&j->lock);
    size = file->size(file);
    g_mutex_lock(&j->lock);
    if (size >= 0 && size < needed && !j->lost.error) {
        j->lost =
            (JournalFault){ ENODATA, JOURNAL_ITSELF, JOURNAL_OP_READ, true };
        j->failures++;
    }
}

void journal_check_place(Journal *j)
{
    JournalFile *file = j->options.file;
    bool misplaced;

    journal_check_length(j);
    if (!file->put_back) {
        return;
    }
    g_mutex_unlock(&j->lock);
    misplaced = file->put_back(file) < 0;
    g_mutex_lock(&j->lock);
    through_set(j, &j->through.misplaced, misplaced);
    j->through.check_place_at = g_get_monotonic_time() + PLACE_INTERVAL;
}

/* With xsync they stay, so that no reply has to wait for an image. */
static bool flags_are_needed(Journal *j)
{
    Entry *oldest = journal_oldest(j);

    return through_header_may_be(j, false) &&
           (j->options.xsync ||
            (oldest && oldest->record.sequence < journal_committed(j)));
}

int64_t journal_flags_due(Journal *j)
{
    Through *through = &j->through;

    if (flags_are_needed(j)) {
        through->flags_idle_since = JOURNAL_NEVER;
        return through->flags == FLAGS_SET ? JOURNAL_NEVER : 0;
    }
    if (through->flags == FLAGS_CLEAR) {
        return JOURNAL_NEVER;
    }
    if (j->header.drained || through->flags == FLAGS_MIXED) {
        return 0;
    }
    if (through->flags_idle_since == JOURNAL_NEVER) {
        through->flags_idle_since = g_get_monotonic_time();
    }
    return through->flags_idle_since + UNFLAG_DELAY;
}

bool journal_update_flags(Journal *j, JournalFault *fault)
{
    unsigned disks = j->header.disks->len;
    g_autofree JournalRequest *requests = NULL;
    bool set = flags_are_needed(j), ok;

    if (journal_flags_due(j) > g_get_monotonic_time()) {
        return true;
    }
    requests = g_new0(JournalRequest, disks);
    for (unsigned disk = 0; disk < disks; disk++) {
        requests[disk].action = set ? JOURNAL_FLAG : JOURNAL_UNFLAG;
        requests[disk].disk = disk;
    }
    j->through.flags = FLAGS_MIXED;
    g_mutex_unlock(&j->lock);
    ok = journal_run_requests(j->options.images, requests, disks, fault);
    g_mutex_lock(&j->lock);
    if (ok) {
        j->through.flags = set ? FLAGS_SET : FLAGS_CLEAR;
    }
    return ok;
}
