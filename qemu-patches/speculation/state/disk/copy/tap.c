/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Sees each write of a device, above all nodes.  The journal queues writes for
 * the standby, but it is out of the graph during a backup or another job.  They
 * are then queued here, so the job runs as in stock QEMU.
 */
#include "qemu/osdep.h"

#include "block/block-io.h"
#include "block/block_int.h"
#include "block/reqlist.h"
#include "qemu/memalign.h"
#include "speculation/disk-hooks.h"
#include "speculation/state/disk/copy/changes.h"
#include "speculation/state/disk/filter/filter.h"

/*
 * Overlapping writes take turns, so that both sides end with the same one.
 * That those to other disks do too costs little.
 */
static BlockReqList under_way;
static CoMutex turns;

static void __attribute__((constructor)) tap_init(void)
{
    qemu_co_mutex_init(&turns);
}

static void tap_queue(JournalRequest write)
{
    for (uint64_t left = write.length; left; left -= write.length) {
        write.length = write.data ? MIN(left, DISK_WRITE_MAX_DATA) : left;
        changes_queue(&write);
        write.offset += write.length;
        write.data = write.data ? (uint8_t *)write.data + write.length : NULL;
    }
}

static int coroutine_fn GRAPH_RDLOCK
tap_co_write_and_queue(BdrvChild *root, BlockRange range, QEMUIOVector *qiov,
                       size_t qiov_offset, int flags)
{
    /* The guest could change its buffer between our copy and the disk's. */
    QEMU_AUTO_VFREE void *data =
        qiov ? qemu_blockalign(root->bs, range.length) : NULL;
    JournalAction zero =
        flags & BDRV_REQ_MAY_UNMAP ? JOURNAL_ZERO_UNMAP : JOURNAL_ZERO;
    BlockReq turn;
    int ret;

    WITH_QEMU_LOCK_GUARD(&turns) {
        reqlist_wait_all(&under_way, range.offset, range.length, &turns);
        reqlist_init_req(&under_way, &turn, range.offset, range.length);
    }
    if (qiov) {
        qemu_iovec_to_buf(qiov, qiov_offset, data, range.length);
        ret = bdrv_co_pwrite(root, range.offset, range.length, data,
                             flags & ~BDRV_REQ_REGISTERED_BUF);
    } else {
        ret = bdrv_co_pwritev(root, range.offset, range.length, NULL, flags);
    }
    if (ret >= 0) {
        tap_queue((JournalRequest){ qiov ? JOURNAL_WRITE : zero, range.disk,
                                    range.offset, range.length, data });
    }
    WITH_QEMU_LOCK_GUARD(&turns) {
        reqlist_remove_req(&turn);
    }
    return ret;
}

static bool GRAPH_RDLOCK tap_has_to_queue(BdrvChild *root, int disk,
                                          int64_t bytes)
{
    return disk >= 0 && bytes && filter_skip(root) == root &&
           changes_are_queued();
}

/* Only after the write: its queue may be given up while it is under way. */
static int tap_note(int disk, int64_t offset, int64_t bytes, int ret)
{
    if (disk >= 0 && (ret < 0 || !changes_are_queued())) {
        changes_add((BlockRange){ disk, offset, bytes });
    }
    return ret;
}

int coroutine_fn spec_disk_co_pwritev(BlockBackend *blk, BdrvChild *root,
                                      int64_t offset, int64_t bytes,
                                      QEMUIOVector *qiov, size_t qiov_offset,
                                      int flags)
{
    int disk = changes_find_disk(blk), ret;

    assume_graph_lock();
    if (tap_has_to_queue(root, disk, bytes)) {
        ret = tap_co_write_and_queue(root, (BlockRange){ disk, offset, bytes },
                                     qiov, qiov_offset, flags);
    } else {
        ret =
            bdrv_co_pwritev_part(root, offset, bytes, qiov, qiov_offset, flags);
    }
    return tap_note(disk, offset, bytes, ret);
}

int coroutine_fn spec_disk_co_pdiscard(BlockBackend *blk, BdrvChild *root,
                                       int64_t offset, int64_t bytes)
{
    int disk = changes_find_disk(blk);

    assume_graph_lock();
    /* What a discard leaves would differ between the two sides. */
    if (tap_has_to_queue(root, disk, bytes) &&
        root->bs->open_flags & BDRV_O_UNMAP) {
        return spec_disk_co_pwritev(blk, root, offset, bytes, NULL, 0,
                                    BDRV_REQ_ZERO_WRITE | BDRV_REQ_MAY_UNMAP);
    }
    return tap_note(disk, offset, bytes, bdrv_co_pdiscard(root, offset, bytes));
}
