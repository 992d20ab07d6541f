/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The block filter: sends each guest write to the journal or straight to the
 * image, lays the journal over reads, and turns flushes into disk marks.
 *
 * A request may wait for the journal, but never through a drain: a write is
 * then accepted beyond the limit, and a flush completes early.  That is always
 * safe, because the gate holds whatever the guest says next.
 */
#include "qemu/osdep.h"

#include "block/block-io.h"
#include "block/block_int.h"
#include "block/thread-pool.h"
#include "hw/block/flash.h"
#include "qapi/error.h"
#include "qemu/units.h"
#include "speculation/base/config.h"
#include "speculation/disk-hooks.h"
#include "speculation/state/disk/filter/filter.h"
#include "speculation/state/disk/filter/flush.h"
#include "speculation/state/disk/filter/observers.h"
#include "speculation/state/disk/filter/park.h"
#include "system/block-backend.h"

/* Bounds the memory of a read, and how long it holds the journal's lock. */
#define MAX_OVERLAY_READ (1 * MiB)

typedef struct Filter {
    ImageIO *io; /* NULL once the filter is out */
    uint32_t disk;
    bool flushless; /* the guest takes each write for durable */
} Filter;

static void filter_drain_begin(BlockDriverState *bs)
{
    park_wake();
}

/* Reads */

static int filter_fetch(void *read)
{
    return journal_read_fetch(read);
}

static int coroutine_fn GRAPH_RDLOCK filter_co_overlay(BlockDriverState *bs,
                                                       JournalRead *read,
                                                       QEMUIOVector *qiov,
                                                       size_t qiov_offset)
{
    if (read->image_start < read->image_end) {
        int ret = bdrv_co_preadv_part(
            bs->file, read->image_start, read->image_end - read->image_start,
            qiov, qiov_offset + (read->image_start - read->offset), 0);

        if (ret < 0) {
            return ret;
        }
    }
    for (unsigned i = 0; i < read->pieces->len; i++) {
        JournalPiece *piece = &g_array_index(read->pieces, JournalPiece, i);
        size_t at = piece->start - read->offset;

        qemu_iovec_from_buf(qiov, qiov_offset + at, read->data + at,
                            piece->end - piece->start);
    }
    return 0;
}

static int coroutine_fn GRAPH_RDLOCK
filter_co_preadv_part(BlockDriverState *bs, int64_t offset, int64_t bytes,
                      QEMUIOVector *qiov, size_t qiov_offset,
                      BdrvRequestFlags flags)
{
    Filter *s = bs->opaque;
    Journal *journal = s->io->journal;

    while (bytes && journal_overlaps(journal, s->disk, offset, bytes)) {
        size_t length = MIN(bytes, MAX_OVERLAY_READ);
        g_autoptr(JournalRead) read =
            journal_read_new(journal, s->disk, offset, length);
        int ret = 0;

        if (read->needs_fetch) {
            ret = thread_pool_submit_co(filter_fetch, read);
            if (ret == -EAGAIN) {
                continue;
            }
        }
        ret = ret < 0 ? ret : filter_co_overlay(bs, read, qiov, qiov_offset);
        if (ret < 0) {
            return ret;
        }
        offset += length;
        qiov_offset += length;
        bytes -= length;
    }
    return bytes ? bdrv_co_preadv_part(bs->file, offset, bytes, qiov,
                                       qiov_offset, flags)
                 : 0;
}

/* Writes */

static int coroutine_fn GRAPH_RDLOCK
filter_co_write_image(BlockDriverState *bs, const JournalRequest *write,
                      QEMUIOVector *qiov, size_t qiov_offset,
                      BdrvRequestFlags flags)
{
    switch (write->action) {
    case JOURNAL_WRITE:
        return bdrv_co_pwritev_part(bs->file, write->offset, write->length,
                                    qiov, qiov_offset, flags);
    case JOURNAL_DISCARD:
        return bdrv_co_pdiscard(bs->file, write->offset, write->length);
    default:
        return bdrv_co_pwrite_zeroes(bs->file, write->offset, write->length,
                                     flags);
    }
}

static JournalRoute coroutine_fn filter_co_route(BlockDriverState *bs,
                                                 const JournalRequest *write)
{
    Filter *s = bs->opaque;

    for (;;) {
        unsigned seen = park_wakes();
        JournalRoute route = journal_route(
            s->io->journal, write, park_is_allowed(bs, NO_WAIT_CHECKPOINT));

        if (route != JOURNAL_ROUTE_WAIT) {
            return route;
        }
        park_co_wait(seen);
    }
}

static int coroutine_fn GRAPH_RDLOCK
filter_co_write(BlockDriverState *bs, JournalAction action, int64_t offset,
                int64_t bytes, QEMUIOVector *qiov, size_t qiov_offset,
                BdrvRequestFlags flags)
{
    Filter *s = bs->opaque;
    Journal *journal = s->io->journal;

    while (bytes) {
        JournalRequest write = { action, s->disk, offset, bytes };
        JournalRoute route = filter_co_route(bs, &write);

        if (route == JOURNAL_ROUTE_REFUSE) {
            return -ENOSPC;
        }
        if (route == JOURNAL_ROUTE_IMAGE) {
            write.result =
                filter_co_write_image(bs, &write, qiov, qiov_offset, flags);
            journal_wrote_image(journal, &write);
            /* With xsync an error means the same on both routes: a wait. */
            if (write.result >= 0 || !spec_config->xsync) {
                return write.result;
            }
        }

        if (action == JOURNAL_WRITE) {
            write.length = MIN(write.length, journal_max_write(journal));
            write.data = g_malloc(write.length);
            qemu_iovec_to_buf(qiov, qiov_offset, write.data, write.length);
        }
        spec_disk_notify_write(&write);
        journal_append(journal, &write);
        offset += write.length;
        qiov_offset += write.length;
        bytes -= write.length;
    }
    return 0;
}

static int coroutine_fn GRAPH_RDLOCK
filter_co_pwritev_part(BlockDriverState *bs, int64_t offset, int64_t bytes,
                       QEMUIOVector *qiov, size_t qiov_offset,
                       BdrvRequestFlags flags)
{
    Filter *s = bs->opaque;
    int ret = filter_co_write(bs, JOURNAL_WRITE, offset, bytes, qiov,
                              qiov_offset, flags);

    if (ret >= 0 && s->flushless) {
        flush_imply(s->io);
    }
    return ret;
}

static int coroutine_fn GRAPH_RDLOCK
filter_co_pwrite_zeroes(BlockDriverState *bs, int64_t offset, int64_t bytes,
                        BdrvRequestFlags flags)
{
    return filter_co_write(
        bs, flags & BDRV_REQ_MAY_UNMAP ? JOURNAL_ZERO_UNMAP : JOURNAL_ZERO,
        offset, bytes, NULL, 0, flags);
}

static int coroutine_fn GRAPH_RDLOCK
filter_co_pdiscard(BlockDriverState *bs, int64_t offset, int64_t bytes)
{
    return filter_co_write(bs, JOURNAL_DISCARD, offset, bytes, NULL, 0, 0);
}

/* The block layer turns FUA into a write and one of these. */
static int coroutine_fn GRAPH_RDLOCK filter_co_flush(BlockDriverState *bs)
{
    Filter *s = bs->opaque;

    if (!s->io || (bs->open_flags & BDRV_O_NO_FLUSH)) {
        return 0;
    }
    return flush_co_request(bs, s->io, s->disk);
}

/* The node */

static void filter_child_perm(BlockDriverState *bs, BdrvChild *child,
                              BdrvChildRole role, BlockReopenQueue *queue,
                              uint64_t perm, uint64_t shared, uint64_t *nperm,
                              uint64_t *nshared)
{
    bdrv_default_perms(bs, child, role, queue, perm, shared, nperm, nshared);

    /* Write-back goes on without the device, and would undo others' writes. */
    if (!QLIST_EMPTY(&bs->parents)) {
        *nperm |= BLK_PERM_WRITE;
        *nshared &= ~(BLK_PERM_WRITE | BLK_PERM_RESIZE);
    }
}

/* For qemu-io: block_resize suspends the journal, and does not come here. */
static int coroutine_fn filter_co_truncate(BlockDriverState *bs, int64_t offset,
                                           bool exact, PreallocMode prealloc,
                                           BdrvRequestFlags flags, Error **errp)
{
    error_setg(errp, "the journal knows this disk's size. Use block_resize");
    return -ENOTSUP;
}

static BlockDriver filter_driver = {
    .format_name = "speculation",
    .instance_size = sizeof(Filter),
    .is_filter = true,

    .bdrv_child_perm = filter_child_perm,
    .bdrv_drain_begin = filter_drain_begin,

    .bdrv_co_preadv_part = filter_co_preadv_part,
    .bdrv_co_pwritev_part = filter_co_pwritev_part,
    .bdrv_co_pwrite_zeroes = filter_co_pwrite_zeroes,
    .bdrv_co_pdiscard = filter_co_pdiscard,
    .bdrv_co_flush = filter_co_flush,
    .bdrv_co_truncate = filter_co_truncate,
};

BlockDriverState *spec_disk_image_of(BlockDriverState *bs)
{
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    return bs->drv == &filter_driver ? bs->file->bs : bs;
}

BdrvChild *filter_skip(BdrvChild *child)
{
    return child->bs->drv == &filter_driver ? child->bs->file : child;
}

/* Makes a node above @image that nothing uses yet. */
static BlockDriverState *filter_new(BlockDriverState *image, Error **errp)
{
    int flags = image->open_flags &
                (BDRV_O_RDWR | BDRV_O_UNMAP | BDRV_O_NOCACHE | BDRV_O_NO_FLUSH);
    BlockDriverState *bs =
        bdrv_new_open_driver(&filter_driver, NULL, flags, &error_abort);
    BdrvChild *child;

    /* Keeps it out of query-block. */
    bs->implicit = true;
    bs->total_sectors = image->total_sectors;
    bs->supported_zero_flags = BDRV_REQ_MAY_UNMAP;
    bdrv_try_change_aio_context(bs, bdrv_get_aio_context(image), NULL,
                                &error_abort);

    bdrv_ref(image);
    bdrv_drained_begin(image);
    bdrv_graph_wrlock();
    child = bdrv_attach_child(bs, image, "file", &child_of_bds,
                              BDRV_CHILD_FILTERED | BDRV_CHILD_PRIMARY, errp);
    if (child) {
        bdrv_refresh_limits(bs, NULL, &error_abort);
    }
    bdrv_graph_wrunlock();
    bdrv_drained_end(image);

    if (!child) {
        bdrv_unref(bs);
        return NULL;
    }
    return bs;
}

/* These devices have neither a cache nor a command to flush one. */
static bool filter_is_flushless(BlockBackend *blk)
{
    Object *device = OBJECT(blk_get_attached_dev(blk));

    return !(blk_bs(blk)->open_flags & BDRV_O_NO_FLUSH) &&
           (object_dynamic_cast(device, TYPE_PFLASH_CFI01) ||
            object_dynamic_cast(device, "floppy") ||
            object_dynamic_cast(device, "speculation-tpm"));
}

BlockDriverState *filter_insert(BlockBackend *blk, ImageIO *io, uint32_t disk,
                                Error **errp)
{
    BlockDriverState *bs = filter_new(blk_bs(blk), errp);

    if (!bs) {
        return NULL;
    }
    bdrv_drained_begin(bs);
    if (blk_replace_bs(blk, bs, errp) < 0) {
        bdrv_drained_end(bs);
        bdrv_unref(bs);
        return NULL;
    }

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    io->targets[disk].child = bs->file;
    *(Filter *)bs->opaque = (Filter){ io, disk, filter_is_flushless(blk) };
    return bs;
}

void filter_remove(BlockDriverState *filter)
{
    Filter *s = filter->opaque;

    s->io = NULL;
    /* A node that was added on top of a drive's name has it as a child too. */
    bdrv_drop_filter(filter, &error_abort);
    bdrv_drained_end(filter);
    bdrv_unref(filter);
}
