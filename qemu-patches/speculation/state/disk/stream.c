/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The primary's disks in replication: passes over them, and their writes. */
#include "qemu/osdep.h"

#include <xxhash.h>

#include "block/block-io.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "speculation/state/disk/copy/changes.h"
#include "speculation/state/disk/disks.h"
#include "speculation/state/disk/session/session.h"
#include "speculation/state/disk/stream.h"
#include "system/block-backend.h"

#define HASH_BYTES (1 * MiB)

static SpecDiskResize *resize_standby; /* while it is open */
static DiskQueue *queue;               /* from the first pass to the stop */

/* What the standby has done ahead of a command that is running. */
static struct {
    uint32_t disk;
    uint64_t size; /* 0 if nothing */
} resized;

uint32_t spec_disk_stream_count(void)
{
    g_autoptr(GPtrArray) backends = disks_list();

    return backends->len;
}

uint64_t spec_disk_stream_size(uint32_t disk)
{
    g_autoptr(GPtrArray) backends = disks_list();

    return blk_bs(backends->pdata[disk])->total_sectors * BDRV_SECTOR_SIZE;
}

char *spec_disk_stream_name(uint32_t disk)
{
    g_autoptr(GPtrArray) backends = disks_list();

    return blk_get_attached_dev_id(backends->pdata[disk]);
}

bool spec_disk_stream_open(SpecDiskResize *resize, Error **errp)
{
    resize_standby = disks_hold(false, errp) ? resize : NULL;
    return resize_standby;
}

void spec_disk_stream_close(void)
{
    if (resize_standby) {
        resize_standby = NULL;
        disks_release();
    }
}

/* The disk that shows @bs to the guest as it is, or -1. */
static int stream_find_disk(BlockDriverState *bs)
{
    g_autoptr(GPtrArray) backends = disks_list();

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    for (uint32_t disk = 0; disk < backends->len; disk++) {
        if (bdrv_skip_filters(blk_bs(backends->pdata[disk])) ==
            bdrv_skip_filters(bs)) {
            return disk;
        }
    }
    return -1;
}

/* The standby goes first, so that no guest sees room that it lacks. */
bool spec_disk_stream_prepare_resize(BlockDriverState *bs, uint64_t size,
                                     Error **errp)
{
    int disk = stream_find_disk(bs);

    size = ROUND_UP(size, BDRV_SECTOR_SIZE);
    if (!resize_standby) {
        error_setg(errp, "Cannot resize a disk of a standby. Do it on the "
                         "primary");
    } else if (disk < 0) {
        error_setg(errp, "Cannot resize this node during replication. Name the "
                         "top node of a writable disk");
    } else if (size < spec_disk_stream_size(disk)) {
        error_setg(errp, "Cannot shrink a disk during replication. End that "
                         "first");
    } else if (resize_standby(disk, size, errp)) {
        resized.disk = disk;
        resized.size = size;
        changes_resize(disk, size);
        /* On a block device or under LUKS, each side finds its own rubbish. */
        changes_add((BlockRange){ disk, spec_disk_stream_size(disk), size });
        return true;
    }
    return false;
}

void spec_disk_stream_finish_resize(void)
{
    uint64_t size = resized.size ? spec_disk_stream_size(resized.disk) : 0;

    if (size != resized.size && resize_standby) {
        resize_standby(resized.disk, size, &error_warn);
        changes_resize(resized.disk, size);
    }
    resized.size = 0;
}

bool spec_disk_stream_is_blank_overlay(BlockDriverState *bs,
                                       BlockDriverState *overlay)
{
    int64_t size = bs->total_sectors * BDRV_SECTOR_SIZE, length;

    if (stream_find_disk(bs) < 0) {
        return true;
    }
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    for (int64_t offset = 0; offset < size; offset += length) {
        if (bdrv_is_allocated(overlay, offset, size - offset, &length) ||
            !length) {
            return false;
        }
    }
    return overlay->total_sectors == bs->total_sectors;
}

static void stream_end_pass(void)
{
    BlockSet *left = pass_end();

    if (left) {
        changes_give_back(left);
    }
}

void spec_disk_stream_begin_pass(const PassOptions *options, bool last)
{
    g_autoptr(GPtrArray) backends = disks_list();

    stream_end_pass();
    queue = queue ?: disk_queue_new(backends->len);
    pass_begin(backends, changes_take(), queue, options);
    if (last) {
        changes_set_queue(queue);
        session_set_stream(queue);
    }
}

void spec_disk_stream_stop(void)
{
    g_autoptr(GPtrArray) left = NULL;

    if (!queue) {
        return;
    }
    /* In this order, each write under way is noted, queued or both. */
    changes_set_queue(NULL);
    session_set_stream(NULL);
    stream_end_pass();
    left = disk_queue_take(queue, disk_queue_end(queue));
    changes_add_writes(left);
    g_clear_pointer(&queue, disk_queue_free);
}

static uint64_t stream_committed(void)
{
    return changes_are_queued() && session_journal()
               ? journal_stream_committed(session_journal())
               : disk_queue_end(queue);
}

uint64_t spec_disk_stream_queued(void)
{
    return queue ? disk_queue_bytes(queue, stream_committed()) : 0;
}

GPtrArray *spec_disk_stream_take(void)
{
    return disk_queue_take(queue, stream_committed());
}

bool spec_disk_stream_hash(uint64_t *hash, Error **errp)
{
    g_autoptr(GPtrArray) backends = disks_list();
    g_autofree uint8_t *buffer = g_malloc(HASH_BYTES);

    *hash = 0;
    for (uint32_t disk = 0; disk < backends->len; disk++) {
        /* Past the BlockBackend, which queues requests while it is drained. */
        BdrvChild *root = (BdrvChild *)blk_root(backends->pdata[disk]);
        uint64_t size = spec_disk_stream_size(disk);

        for (uint64_t offset = 0; offset < size; offset += HASH_BYTES) {
            size_t length = MIN(size - offset, HASH_BYTES);
            int ret = bdrv_pread(root, offset, length, buffer, 0);

            if (ret < 0) {
                error_setg_errno(errp, -ret, "cannot read disk %u", disk);
                return false;
            }
            *hash = XXH3_64bits_withSeed(buffer, length, *hash);
        }
    }
    return true;
}
