/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The blocks in which these disks may differ from those on another host. */
#include "qemu/osdep.h"

#include "block/block_int.h"
#include "speculation/state/disk/copy/changes.h"
#include "system/block-backend.h"

#define LOCK_CHANGES() \
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock)

/* Only the main loop sets the three pointers. */
static GMutex lock;
static GPtrArray *disks; /* of BlockBackend, which are only compared */
static BlockSet *changed;
static DiskQueue *queue;

void changes_stop(void)
{
    LOCK_CHANGES();
    if (disks) {
        g_ptr_array_unref(qatomic_xchg(&disks, NULL));
        g_clear_pointer(&changed, block_set_free);
    }
}

void changes_start(GPtrArray *backends)
{
    BlockSet *set = block_set_new(backends->len);

    for (uint32_t disk = 0; disk < backends->len; disk++) {
        BlockDriverState *bs = blk_bs(backends->pdata[disk]);

        block_set_resize(set, disk, bs->total_sectors * BDRV_SECTOR_SIZE);
    }
    changes_stop();

    LOCK_CHANGES();
    changed = set;
    qatomic_set(&disks, g_ptr_array_ref(backends));
}

bool changes_are_tracked(GPtrArray *backends)
{
    bool same = disks && disks->len == backends->len;

    for (guint i = 0; same && i < backends->len; i++) {
        BlockDriverState *bs = blk_bs(backends->pdata[i]);

        /* At the exit they have closed. */
        same = disks->pdata[i] == backends->pdata[i] &&
               (!bs || bs->total_sectors * BDRV_SECTOR_SIZE ==
                           block_set_size(changed, i));
    }
    return same;
}

int changes_find_disk(BlockBackend *blk)
{
    guint index;

    if (!qatomic_read(&disks)) {
        return -1;
    }

    LOCK_CHANGES();
    return disks && g_ptr_array_find(disks, blk, &index) ? index : -1;
}

void changes_add(BlockRange range)
{
    LOCK_CHANGES();
    if (changed) {
        block_set_add(changed, range);
    }
}

void changes_add_writes(const GPtrArray *writes)
{
    for (guint i = 0; i < writes->len; i++) {
        const DiskWrite *write = writes->pdata[i];

        changes_add((BlockRange){ write->disk, write->offset, write->length });
    }
}

void changes_add_all(void)
{
    LOCK_CHANGES();
    block_set_add_all(changed);
}

void changes_resize(uint32_t disk, uint64_t size)
{
    LOCK_CHANGES();
    if (changed) {
        block_set_resize(changed, disk, size);
    }
}

uint64_t changes_bytes(void)
{
    LOCK_CHANGES();
    return block_set_bytes(changed);
}

BlockSet *changes_take(void)
{
    LOCK_CHANGES();
    BlockSet *taken = changed;

    changed = block_set_new_like(taken);
    return taken;
}

void changes_give_back(BlockSet *set)
{
    LOCK_CHANGES();
    block_set_merge(changed, set);
    block_set_free(set);
}

void changes_encode(GByteArray *bytes)
{
    LOCK_CHANGES();
    block_set_encode(changed, bytes);
}

bool changes_decode(ByteReader *reader)
{
    LOCK_CHANGES();
    return block_set_decode(changed, reader);
}

void changes_set_queue(DiskQueue *new_queue)
{
    LOCK_CHANGES();
    queue = new_queue;
}

bool changes_are_queued(void)
{
    LOCK_CHANGES();
    return queue;
}

void changes_queue(const JournalRequest *write)
{
    LOCK_CHANGES();
    if (queue) {
        disk_queue_push(queue, disk_write_new(write));
    } else if (changed) {
        block_set_add(
            changed, (BlockRange){ write->disk, write->offset, write->length });
    }
}
