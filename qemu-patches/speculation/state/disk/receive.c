/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The standby's disks.  What arrives takes the way of a guest's writes, and an
 * epoch is a speculation that commits when all of it is in the journal.
 */
#include "qemu/osdep.h"

#include "block/block-io.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "speculation/state/disk/disks.h"
#include "speculation/state/disk/session/session.h"
#include "speculation/state/disk/stream.h"
#include "system/block-backend.h"

/* A standby has no speculations of its own. */
#define EPOCH_ID 1
#define POLL_US 1000
/* One flush of the whole first copy would take so long as to lose the link. */
#define FLUSH_BYTES (64 * MiB)

static bool receiving;
static uint64_t flushed_bytes; /* of the journal's count of direct bytes */
static bool hurried;           /* atomic */

bool spec_disk_receive_start(Error **errp)
{
    g_autoptr(GPtrArray) backends = disks_list();

    qatomic_set(&hurried, false);
    if (receiving) {
        return true;
    }
    for (unsigned i = 0; i < backends->len; i++) {
        GRAPH_RDLOCK_GUARD_MAINLOOP();

        if (bdrv_activate(blk_bs(backends->pdata[i]), errp) < 0) {
            return false;
        }
    }
    /* A standby does not know where the guest flushed. */
    session_need_replay(true);
    receiving = disks_hold(true, errp);
    session_need_replay(receiving);
    if (receiving && session_io()) {
        session_io()->keep_holes = true;
    }
    return receiving;
}

void spec_disk_receive_hurry(void)
{
    qatomic_set(&hurried, true);
}

/* Waits for room, unless storage has failed. */
static JournalRoute receive_route(Journal *journal, const JournalRequest *write)
{
    for (;; g_usleep(POLL_US)) {
        JournalStatus status = journal_status(journal);
        JournalRoute route;

        if (status.full) {
            /* It cannot be all or nothing, but it stays in order. */
            journal_commit(journal, EPOCH_ID);
            journal_begin(journal, EPOCH_ID);
        }
        if (status.fault.permanent) {
            return JOURNAL_ROUTE_REFUSE;
        }
        route = journal_route(journal, write, !qatomic_read(&hurried));
        if (route != JOURNAL_ROUTE_WAIT) {
            return route;
        }
    }
}

static bool receive_fail(const JournalStatus *status, Error **errp)
{
    error_setg_errno(errp, status->fault.error ?: ENOSPC,
                     "the standby's disks cannot be written");
    return false;
}

static bool receive_write(ImageIO *io, DiskWrite *change)
{
    bool has_data = change->action == JOURNAL_WRITE;
    JournalRequest write = { change->action, change->disk };

    for (uint64_t done = 0; done < change->length; done += write.length) {
        JournalRoute route;

        write.offset = change->offset + done;
        write.length = change->length - done;
        write.data = has_data ? change->data + done : NULL;
        route = receive_route(io->journal, &write);
        if (route == JOURNAL_ROUTE_REFUSE) {
            return false;
        }
        if (route == JOURNAL_ROUTE_IMAGE) {
            io->images.run(&io->images, &write, 1);
            journal_wrote_image(io->journal, &write);
            if (write.result >= 0) {
                continue;
            }
        }
        if (has_data) {
            write.length = MIN(write.length, journal_max_write(io->journal));
            write.data = g_memdup2(write.data, write.length);
        }
        journal_append(io->journal, &write);
    }
    return true;
}

bool spec_disk_receive(const GPtrArray *writes, bool whole, Error **errp)
{
    ImageIO *io = session_io();
    bool ok = true;

    if (!writes->len) {
        return true;
    }
    if (whole) {
        journal_begin(io->journal, EPOCH_ID);
    }
    for (unsigned i = 0; ok && i < writes->len; i++) {
        ok = receive_write(io, writes->pdata[i]);
    }
    if (!ok) {
        JournalStatus status = journal_status(io->journal);

        journal_abort(io->journal, EPOCH_ID);
        return receive_fail(&status, errp);
    }
    journal_commit(io->journal, EPOCH_ID);
    return true;
}

bool spec_disk_receive_settle(bool durable, int64_t patience_ms, Error **errp)
{
    Journal *journal = session_journal();
    int64_t last_good = g_get_monotonic_time();
    uint64_t mark = 0;
    JournalStatus start;

    if (!journal) {
        return true;
    }
    start = journal_status(journal);
    if (durable || start.counters.direct_bytes - flushed_bytes >= FLUSH_BYTES) {
        flushed_bytes = start.counters.direct_bytes;
        mark = start.next;
        journal_hurry(journal, mark);
    }
    for (;; g_usleep(POLL_US)) {
        JournalStatus status = journal_status(journal);
        int64_t now = g_get_monotonic_time();

        if (!status.fault.error) {
            if (status.durable >= mark) {
                return true;
            }
            last_good = now;
        } else if (qatomic_read(&hurried) && !durable) {
            return true;
        } else if (qatomic_read(&hurried) || status.fault.permanent ||
                   now - last_good > patience_ms * G_TIME_SPAN_MILLISECOND) {
            return receive_fail(&status, errp);
        }
    }
}

bool spec_disk_receive_check(Error **errp)
{
    JournalStatus status;

    if (!session_journal()) {
        return true;
    }
    if (!session_sync(errp)) {
        return false;
    }
    status = journal_status(session_journal());
    return !status.fault.error || receive_fail(&status, errp);
}

bool spec_disk_receive_finish(Error **errp)
{
    if (!receiving) {
        return true;
    }
    if (session_io()) {
        if (!session_sync(errp)) {
            return false;
        }
        session_io()->keep_holes = false;
    }
    receiving = false;
    session_need_replay(false);
    session_await_images();
    disks_release();
    return true;
}
