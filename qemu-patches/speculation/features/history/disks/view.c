/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Lays a point's saved blocks over the image.  A block is saved before it is
 * written, so if the store lacks it after the image was read, that was right.
 */
#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "qemu/main-loop.h"
#include "system/block-backend.h"
#include "speculation/features/history/disks/view.h"
#include "speculation/state/disk/filter/filter.h"

#define DRAIN_POLL_NS (1 * SCALE_MS)
#define PROBE_BLOCKS 65536

typedef struct Run {
    ViewImages *view;
    JournalRequest *requests;
    size_t count;
    QemuSemaphore done;
} Run;

/* Returns false if it has to wait for the end of a drain. */
static bool coroutine_fn view_co_try(ViewImages *view, JournalRequest *request)
{
    BlockBackend *blk = view->disk->blk;
    BlockDriverState *bs;
    BdrvChild *child;
    AioContext *home;

    GRAPH_RDLOCK_GUARD();
    if (!blk || blk != view->disk->blk || !blk_bs(blk)) {
        request->result = -ENODEV;
        return true;
    }
    child = filter_skip((BdrvChild *)blk_root(blk));
    bs = child->bs;
    if (qatomic_read(&bs->quiesce_counter) && !view->ignores_drain) {
        return false;
    }
    home = bdrv_co_enter(bs);
    request->result = image_io_co_look(child, request);
    bdrv_co_leave(bs, home);
    return true;
}

static void coroutine_fn view_co_run(void *opaque)
{
    Run *run = opaque;

    for (size_t i = 0; i < run->count; i++) {
        while (!view_co_try(run->view, &run->requests[i])) {
            qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, DRAIN_POLL_NS);
        }
    }
    qemu_sem_post(&run->done);
}

static void view_run(JournalImages *images, JournalRequest *requests,
                     size_t count)
{
    Run run = { container_of(images, ViewImages, images), requests, count };

    qemu_sem_init(&run.done, 0);
    aio_co_schedule(qemu_get_aio_context(),
                    qemu_coroutine_create(view_co_run, &run));
    qemu_sem_wait(&run.done);
    qemu_sem_destroy(&run.done);
}

ViewImages view_images(PastDisk *disk, bool ignores_drain)
{
    return (ViewImages){ { .run = view_run }, disk, ignores_drain };
}

static int view_look(PastDisk *disk, JournalRequest *request)
{
    ViewImages view = view_images(disk, false);

    request->length = MIN(request->length, disk->size - request->offset);
    view_run(&view.images, request, 1);
    return request->result;
}

static int view_look_up(const Pin *point, PastDisk *disk, uint64_t first,
                        size_t count, StoreWhere *where, uint8_t *data)
{
    g_autofree uint64_t *keys = g_new(uint64_t, count);
    uint32_t space = qatomic_read(&disk->space);

    for (size_t i = 0; i < count; i++) {
        keys[i] = key_make(space, first + i);
    }
    return space ? store_read(point->store, point->id, keys, count, where, data)
                 : -ENOENT;
}

int view_read(const Pin *point, PastDisk *disk, uint64_t first, size_t count,
              uint8_t *data)
{
    JournalRequest read = { JOURNAL_READ, 0, first * STORE_BLOCK,
                            count * STORE_BLOCK, data };
    g_autofree StoreWhere *where = g_new(StoreWhere, count);
    int ret = view_look(disk, &read);

    memset(data + read.length, 0, count * STORE_BLOCK - read.length);
    ret = ret < 0 ? ret : view_look_up(point, disk, first, count, where, NULL);
    for (size_t start = 0, end; ret >= 0 && start < count; start = end + 1) {
        for (end = start; end < count && where[end] != STORE_IN_DISK; end++) {
        }
        if (end > start) {
            ret = view_look_up(point, disk, first + start, end - start, NULL,
                               data + start * STORE_BLOCK);
        }
    }
    return ret;
}

int view_probe(const Pin *point, PastDisk *disk, uint64_t first,
               uint64_t *count)
{
    JournalRequest probe = { JOURNAL_PROBE, 0, first * STORE_BLOCK,
                             MIN(*count, PROBE_BLOCKS) * STORE_BLOCK };
    g_autofree StoreWhere *where = NULL;
    int ret = view_look(disk, &probe);
    uint64_t alike = 1;

    if (ret <= 0 || probe.length < STORE_BLOCK) {
        *count = DIV_ROUND_UP(probe.length, STORE_BLOCK);
        return MIN(ret, 0);
    }
    *count = probe.length / STORE_BLOCK;
    where = g_new(StoreWhere, *count);
    ret = view_look_up(point, disk, first, *count, where, NULL);
    if (ret < 0) {
        return ret;
    }
    while (alike < *count &&
           (where[alike] == STORE_DATA) == (where[0] == STORE_DATA)) {
        alike++;
    }
    *count = alike;
    return where[0] != STORE_DATA;
}
