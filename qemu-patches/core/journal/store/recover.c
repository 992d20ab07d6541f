/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Replays the records that a crash has left in a journal. */
#include "speculation/core/journal/store/recover.h"

#include "speculation/core/journal/store/apply.h"
#include "speculation/core/journal/store/session.h"

/* A replay needs a lease too, since a crash can interrupt it. */
typedef struct Replay {
    JournalPermit permit;
    JournalFile *file;
    JournalScan *scan;
    JournalImages *images;
    int64_t until;
} Replay;

static bool replay_store_lease(Replay *replay, bool writes, JournalFault *fault)
{
    JournalHeader *header = &replay->scan->header;
    bool needed = false;

    replay->until = g_get_monotonic_time() + JOURNAL_LEASE;
    for (unsigned disk = 0; disk < header->disks->len; disk++) {
        if (journal_disk(header, disk)->inode &&
            journal_scan_count(replay->scan, disk)) {
            journal_note_mtime(header, replay->images, disk, writes);
            needed = true;
        }
    }
    return !needed || journal_store_header(replay->file, header, fault);
}

static bool replay_ask(JournalPermit *permit, JournalFault *fault)
{
    Replay *replay = (Replay *)permit;

    return replay->until - JOURNAL_LEASE_RENEW_BEFORE >
               g_get_monotonic_time() ||
           replay_store_lease(replay, true, fault);
}

/* Brings the records into the images, durably. */
static bool replay_run(JournalFile *file, JournalScan *scan,
                       JournalImages *images, JournalFault *fault)
{
    Replay replay = { { replay_ask }, file, scan, images, 0 };
    uint64_t written = 0;
    JournalFault ignored;

    if (journal_apply_writes(file, &scan->header, images, scan->records,
                             &replay.permit, &written, fault) &&
        journal_apply_flushes(&scan->header, images, scan->records, fault)) {
        return true;
    }
    replay_store_lease(&replay, false, &ignored);
    return false;
}

/*
 * After a crash of the process alone, the scan may have read bytes that are
 * only in the host's cache, even some that a failed sync gave up on.  They
 * must be durable before an image depends on them.
 */
static bool recover_rewrite_ring(JournalFile *file, const JournalScan *scan,
                                 JournalFault *fault)
{
    return journal_copy_ring(file, &scan->header, scan->header.capacity,
                             scan->synced, scan->head, fault);
}

/* Makes both copies say, durably, what the scan went by. */
static bool recover_sync_header(JournalFile *file, JournalScan *scan,
                                JournalFault *fault)
{
    if (!journal_sync_file(file, fault) ||
        (!scan->headers_agree &&
         !journal_store_copy(file, &scan->header, !scan->header_copy, fault))) {
        return false;
    }
    scan->headers_agree = true;
    return true;
}

bool journal_recover(JournalFile *file, JournalScan *scan,
                     JournalImages *images, JournalFault *fault)
{
    if (!recover_rewrite_ring(file, scan, fault) ||
        !recover_sync_header(file, scan, fault)) {
        return false;
    }
    if (scan->header.drained) {
        return true;
    }
    if (!replay_run(file, scan, images, fault)) {
        return false;
    }
    scan->header.drained = true;
    return journal_store_header(file, &scan->header, fault);
}
