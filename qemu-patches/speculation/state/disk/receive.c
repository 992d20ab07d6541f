/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The standby's disks.  What arrives takes the way of a guest's writes, and an
 * epoch is a speculation that commits when all of it is in the journal.  So is
 * a whole sync over an old copy.
 */
#include "qemu/osdep.h"

#include "block/block-io.h"
#include "block/block_int.h"
#include "block/dirty-bitmap.h"
#include "hw/scsi/scsi.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "speculation/state/disk/copy/changes.h"
#include "speculation/state/disk/copy/compare.h"
#include "speculation/state/disk/disks.h"
#include "speculation/state/disk/filter/park.h"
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
static bool staged;            /* a sync is open in the journal */
static void (*give_up_old)(void);
static bool
    checking; /* polls the main context, and needs its session to stay */

/* The host's flush, as at an exit, would wait for its commit. */
static void receive_set_staged(bool now)
{
    if (staged != now) {
        staged = now;
        park_forbid(NO_WAIT_SPECULATION, now);
    }
}

static bool receive_hold(Error **errp)
{
    if (!disks_hold(true, errp)) {
        return false;
    }
    if (session_io()) {
        session_io()->keep_holes = true;
        image_io_watch(session_io());
    }
    return true;
}

bool spec_disk_receive_start(Error **errp)
{
    g_autoptr(GPtrArray) backends = disks_list();

    qatomic_set(&hurried, false);
    if (receiving) {
        return receive_hold(errp);
    }
    for (unsigned i = 0; i < backends->len; i++) {
        GRAPH_RDLOCK_GUARD_MAINLOOP();

        if (bdrv_activate(blk_bs(backends->pdata[i]), errp) < 0) {
            return false;
        }
    }
    /* A standby does not know where the guest flushed. */
    session_need_replay(true);
    receiving = receive_hold(errp);
    session_need_replay(receiving);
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
            if (staged) {
                receive_set_staged(false);
                give_up_old();
            }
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

bool spec_disk_receive(const GPtrArray *writes, bool whole,
                       void (*give_up)(void), Error **errp)
{
    ImageIO *io = session_io();
    bool ok = true;

    if (whole) {
        compare_rest();
    }
    if (!writes->len && !staged) {
        return true;
    }
    if (!io) {
        return receive_fail(&(JournalStatus){ .fault.error = EIO }, errp);
    }
    if (!staged && (whole || give_up)) {
        journal_begin(io->journal, EPOCH_ID);
        receive_set_staged(!whole);
        give_up_old = give_up;
    }
    if (staged) {
        /* The primary counts these as sent, and they may yet be undone. */
        changes_add_writes(writes);
    }
    for (unsigned i = 0; ok && i < writes->len; i++) {
        ok = receive_write(io, writes->pdata[i]);
    }
    receive_set_staged(staged && ok && !whole);
    if (!ok) {
        JournalStatus status = journal_status(io->journal);

        journal_abort(io->journal, EPOCH_ID);
        return receive_fail(&status, errp);
    }
    if (!staged) {
        journal_commit(io->journal, EPOCH_ID);
    }
    return true;
}

bool spec_disk_receive_was_touched(void)
{
    return receiving && session_io() && image_io_was_touched(session_io());
}

bool spec_disk_receive_compare(ByteReader question, uint64_t seed,
                               GByteArray *hashes, Error **errp)
{
    g_autoptr(GPtrArray) backends = disks_list();

    return compare_answer(backends, question, seed, hashes, errp);
}

/* A crash leaves a backup's bitmap useless, and qcow2 then refuses to grow. */
static void receive_drop_broken_bitmaps(BlockDriverState *bs)
{
    BdrvDirtyBitmap *bitmap = bdrv_dirty_bitmap_first(bs), *next;

    for (; bitmap; bitmap = next) {
        next = bdrv_dirty_bitmap_next(bitmap);
        if (bdrv_dirty_bitmap_inconsistent(bitmap)) {
            block_dirty_bitmap_remove(bdrv_get_node_name(bs),
                                      bdrv_dirty_bitmap_name(bitmap), true,
                                      NULL, NULL);
        }
    }
}

static bool receive_truncate(BlockBackend *disk, uint64_t size, Error **errp)
{
    BlockDriverState *bs = blk_bs(disk);
    Object *device = OBJECT(blk_get_attached_dev(disk));
    BlockBackend *blk =
        blk_new_with_bs(bs, BLK_PERM_RESIZE, BLK_PERM_ALL, errp);
    int ret;

    if (!blk) {
        return false;
    }
    receive_drop_broken_bitmaps(bs);
    ret = blk_truncate(blk, size, true, PREALLOC_MODE_OFF, 0, errp);
    blk_unref(blk);
    /* Its saved state lacks the size, which it learns only at a reset. */
    if (object_dynamic_cast(device, TYPE_SCSI_DEVICE)) {
        device_cold_reset(DEVICE(device));
    }
    return ret >= 0;
}

bool spec_disk_receive_resize(uint32_t disk, uint64_t size, Error **errp)
{
    g_autoptr(GPtrArray) backends = disks_list();
    bool resized;

    if (disk >= backends->len || size > BDRV_MAX_LENGTH || staged) {
        error_setg(errp, "the primary has asked for an invalid size");
        return false;
    }
    if (checking) {
        error_setg(errp, "it is taking over");
        return false;
    }
    if (!session_close(errp)) {
        return false;
    }
    resized = receive_truncate(backends->pdata[disk], size, errp);
    changes_resize(disk, spec_disk_stream_size(disk));
    return receive_hold(resized ? errp : NULL) && resized;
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
        mark = start.committed;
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
    bool synced;

    if (!session_journal()) {
        return true;
    }
    checking = true;
    synced = session_sync(errp);
    checking = false;
    if (!synced) {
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
        journal_abort(session_journal(), EPOCH_ID);
        receive_set_staged(false);
        session_io()->keep_holes = session_io()->is_watched = false;
    }
    receiving = false;
    session_need_replay(false);
    session_await_images();
    disks_release();
    return true;
}
