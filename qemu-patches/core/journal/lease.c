/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Lets recovery tell our own writes to an image from those that another program
 * has made since the crash.  While there is something to replay, the header has
 * the latest mtime that can be ours: the present one while we leave the images
 * alone, and one a little ahead, the lease, while we write to them.
 *
 * A write starts only under a lease that both copies of the header have.
 */
#include "speculation/core/journal/internal.h"
#include "speculation/core/journal/store/session.h"

/* For a write to get from our queue to the file system. */
#define MARGIN (2 * G_TIME_SPAN_SECOND)

#define STRAIGHT_LINGER G_TIME_SPAN_SECOND
/* After a quick flush, the header that write-back asks for anyway ends it. */
#define FLUSH_LINGER (50 * G_TIME_SPAN_MILLISECOND)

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
    return until == JOURNAL_NEVER
               ? 0
               : MIN(wanted, until - JOURNAL_LEASE_RENEW_BEFORE);
}

void journal_lease_plan(Journal *j)
{
    int64_t now = g_get_monotonic_time();

    j->lease.described = false;
    if (!lease_matters(j)) {
        j->lease.storing_until = JOURNAL_NEVER;
    } else {
        j->lease.storing_until =
            lease_wanted_until(j) > now ? now + JOURNAL_LEASE : 0;
    }
}

void journal_lease_describe(Journal *j)
{
    for (unsigned disk = 0; !j->lease.described && disk < j->header.disks->len;
         disk++) {
        if (j->lease.storing_until == JOURNAL_NEVER) {
            journal_disk(&j->header, disk)->written_until = 0;
        } else {
            journal_note_mtime(&j->header, j->options.images, disk,
                               j->lease.storing_until);
        }
    }
    j->lease.described = true;
}
