/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Lets recovery tell our own writes to an image from those that another program
 * has made since the crash.  While there is something to replay, the header has
 * the latest mtime that can be ours: the present one while we leave the images
 * alone, and one a little ahead, the lease, while we write to them.
 *
 * A write starts only under a lease that both copies of the header have.
 */
#include "speculation/core/journal/apply.h"
#include "speculation/core/journal/internal.h"
#include "speculation/core/journal/session.h"

#define LEASE (4 * G_TIME_SPAN_SECOND)
#define RENEW_BEFORE (3 * G_TIME_SPAN_SECOND)
/* For a write to get from our queue to the file system. */
#define MARGIN (2 * G_TIME_SPAN_SECOND)

#define STRAIGHT_LINGER G_TIME_SPAN_SECOND
/* After a quick flush, the header that write-back asks for anyway ends it. */
#define FLUSH_LINGER (50 * G_TIME_SPAN_MILLISECOND)

#define NS_PER_US 1000

/* Until when somebody writes, or wants to. */
static int64_t lease_wanted_until(Journal *j)
{
    for (unsigned disk = 0; disk < j->header.disks->len; disk++) {
        if (journal_disk(&j->header, disk)->inode &&
            j->disks[disk].direct_under_way) {
            return JOURNAL_NEVER;
        }
    }
    return MAX(j->lease.straight_until, j->lease.write_back_until);
}

/* Whether a header that is made now could lead to a replay. */
static bool lease_matters(Journal *j)
{
    return j->lease.needed && !journal_wants_drained(j) &&
           !journal_is_copied(j) &&
           MAX(j->recorded, j->round.recorded) > j->new_applied;
}

bool journal_lease_allows(Journal *j)
{
    int64_t until = j->copies_left ? MIN(j->lease.until, j->lease.storing_until)
                                   : j->lease.until;

    return until - MARGIN > g_get_monotonic_time();
}

static bool lease_ask(Journal *j, int64_t *wanted_until, int64_t until)
{
    *wanted_until = until;
    if (journal_lease_due(j) <= g_get_monotonic_time()) {
        g_cond_signal(&j->syncer.wake);
    }
    return journal_lease_allows(j);
}

bool journal_lease_straight(Journal *j, uint32_t disk)
{
    return !journal_disk(&j->header, disk)->inode ||
           lease_ask(j, &j->lease.straight_until,
                     g_get_monotonic_time() + STRAIGHT_LINGER);
}

bool journal_lease_write_back(Journal *j)
{
    return lease_ask(j, &j->lease.write_back_until, JOURNAL_NEVER);
}

void journal_lease_flushing(Journal *j)
{
    if (!j->options.flushes_write) {
        j->lease.write_back_until = g_get_monotonic_time() + FLUSH_LINGER;
        g_cond_signal(&j->syncer.wake);
    }
}

int64_t journal_lease_due(Journal *j)
{
    int64_t until = j->lease.until, wanted;

    if (!lease_matters(j)) {
        return until == JOURNAL_NEVER ? JOURNAL_NEVER : 0;
    }
    wanted = lease_wanted_until(j);
    if (wanted <= g_get_monotonic_time()) {
        return until ? 0 : JOURNAL_NEVER;
    }
    return until == JOURNAL_NEVER ? 0 : MIN(wanted, until - RENEW_BEFORE);
}

void journal_lease_plan(Journal *j)
{
    int64_t now = g_get_monotonic_time();

    j->lease.described = false;
    if (!lease_matters(j)) {
        j->lease.storing_until = JOURNAL_NEVER;
    } else {
        j->lease.storing_until = lease_wanted_until(j) > now ? now + LEASE : 0;
    }
}

/* For no more writes, or for those of the next LEASE. */
static void lease_describe_disk(JournalHeader *header, JournalImages *images,
                                uint32_t index, bool writes)
{
    JournalDisk *disk = journal_disk(header, index);
    int64_t mtime = disk->inode ? images->written_at(images, index) : -1;
    int64_t now = g_get_real_time() * NS_PER_US;

    if (mtime < 0) {
        disk->written_until = 0;
        return;
    }
    /* A file server's clock may be ahead of ours, and ours may go back. */
    disk->written_until = writes ? (uint64_t)MAX(mtime, now) + LEASE * NS_PER_US
                                 : (uint64_t)MAX(mtime, 1);
    if ((uint64_t)MIN(mtime, now) < disk->written_from) {
        disk->written_from = 0;
    }
}

void journal_lease_describe(Journal *j)
{
    for (unsigned disk = 0; !j->lease.described && disk < j->header.disks->len;
         disk++) {
        if (j->lease.storing_until == JOURNAL_NEVER) {
            journal_disk(&j->header, disk)->written_until = 0;
        } else {
            lease_describe_disk(&j->header, j->options.images, disk,
                                j->lease.storing_until);
        }
    }
    j->lease.described = true;
}

/* A replay has a lease too, since it can be interrupted in its turn. */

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

    replay->until = g_get_monotonic_time() + LEASE;
    for (unsigned disk = 0; disk < header->disks->len; disk++) {
        if (journal_disk(header, disk)->inode &&
            journal_scan_count(replay->scan, disk)) {
            lease_describe_disk(header, replay->images, disk, writes);
            needed = true;
        }
    }
    return !needed || journal_store_header(replay->file, header, fault);
}

static bool replay_ask(JournalPermit *permit, JournalFault *fault)
{
    Replay *replay = (Replay *)permit;

    return replay->until - RENEW_BEFORE > g_get_monotonic_time() ||
           replay_store_lease(replay, true, fault);
}

bool journal_replay(JournalFile *file, JournalScan *scan, JournalImages *images,
                    JournalFault *fault)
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
