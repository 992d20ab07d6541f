/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Reads each block from the first layer that has it.  All I/O is in threads. */
#include "qemu/osdep.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "block/thread-pool.h"
#include "qapi/error.h"
#include "speculation/features/history/forks/driver.h"

typedef struct Node {
    SharedDisk *disk;
    CoMutex writing; /* a write may have to read the rest of its block */
} Node;

typedef struct Request {
    SharedDisk *disk;
    int64_t offset, bytes;
    QEMUIOVector *qiov; /* NULL for zeroes */
} Request;

/* Returns the reply's result.  Shortens *@count as that does. */
static int disk_ask_parent(SharedDisk *disk, WireType type, uint64_t first,
                           uint64_t *count, uint8_t *data)
{
    static GMutex lock;
    static bool is_broken;
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);
    WireHeader request = { type, 0, key_of_disk(disk->place, first), *count };
    g_autoptr(WireMessage) reply =
        !is_broken && wire_send(disk->parent, request, NULL, -1, NULL)
            ? wire_receive(disk->parent, NULL)
            : NULL;

    is_broken = !reply || reply->header.type != WIRE_REPLY;
    if (is_broken || reply->header.first > 1 || !reply->header.second ||
        reply->header.second > *count ||
        reply->header.length !=
            (data ? reply->header.second * STORE_BLOCK : 0)) {
        return -EIO;
    }
    *count = reply->header.second;
    if (data) {
        memcpy(data, g_bytes_get_data(reply->data, NULL), reply->header.length);
    }
    return reply->header.first;
}

/* Sets @layer to the one that has the block @first, unless none does. */
static LayerKind disk_look(SharedDisk *disk, uint64_t first, uint64_t *count,
                           DiskLayer **layer)
{
    LayerKind kind = LAYER_ABSENT;

    for (int i = disk->own ? -1 : 0;
         kind == LAYER_ABSENT && i < (int)disk->layers->len; i++) {
        *layer = i < 0 ? disk->own : disk->layers->pdata[i];
        kind = layer_look(*layer, first, count);
    }
    return kind == LAYER_ABSENT && disk->parent < 0 ? LAYER_ZERO : kind;
}

int shared_disk_read(SharedDisk *disk, uint64_t first, uint64_t count,
                     uint8_t *data)
{
    int ret = 0;

    while (!ret && count) {
        uint64_t run = MIN(count, CHUNK_BLOCKS);
        DiskLayer *layer;

        switch (disk_look(disk, first, &run, &layer)) {
        case LAYER_ABSENT:
            ret = disk_ask_parent(disk, WIRE_READ, first, &run, data);
            break;
        case LAYER_ZERO:
            memset(data, 0, run * STORE_BLOCK);
            break;
        case LAYER_DATA:
            ret = layer_read(layer, first, run, data);
        }
        first += run;
        count -= run;
        data += run * STORE_BLOCK;
    }
    return MIN(ret, 0);
}

static uint64_t request_first(const Request *request)
{
    return request->offset / STORE_BLOCK;
}

static uint64_t request_count(const Request *request)
{
    return DIV_ROUND_UP(request->offset + request->bytes, STORE_BLOCK) -
           request_first(request);
}

static int request_read(void *opaque)
{
    Request *request = opaque;
    g_autofree uint8_t *data = g_malloc(request_count(request) * STORE_BLOCK);
    int ret = shared_disk_read(request->disk, request_first(request),
                               request_count(request), data);

    qemu_iovec_from_buf(request->qiov, 0, data + request->offset % STORE_BLOCK,
                        ret < 0 ? 0 : request->bytes);
    return ret;
}

static int request_write(void *opaque)
{
    Request *request = opaque;
    SharedDisk *disk = request->disk;
    uint64_t first = request_first(request), count = request_count(request);
    size_t skip = request->offset % STORE_BLOCK;
    g_autofree uint8_t *data = NULL;
    int ret = 0;

    if (!request->qiov && !skip && request->bytes % STORE_BLOCK == 0) {
        return layer_write(disk->own, first, count, NULL);
    }
    data = g_malloc(count * STORE_BLOCK);
    if (skip) {
        ret = shared_disk_read(disk, first, 1, data);
    }
    if (!ret && (skip + request->bytes) % STORE_BLOCK) {
        ret = shared_disk_read(disk, first + count - 1, 1,
                               data + (count - 1) * STORE_BLOCK);
    }
    if (request->qiov) {
        qemu_iovec_to_buf(request->qiov, 0, data + skip, request->bytes);
    } else {
        memset(data + skip, 0, request->bytes);
    }
    return ret ?: layer_write(disk->own, first, count, data);
}

/* Shortens the request, and returns whether all of that is zero. */
static int request_probe(void *opaque)
{
    Request *request = opaque;
    uint64_t first = request_first(request), count = request_count(request);
    DiskLayer *layer;
    LayerKind kind = disk_look(request->disk, first, &count, &layer);
    int ret = kind == LAYER_ABSENT ? disk_ask_parent(request->disk, WIRE_PROBE,
                                                     first, &count, NULL)
                                   : kind == LAYER_ZERO;

    request->bytes =
        MIN(request->bytes, (first + count) * STORE_BLOCK - request->offset);
    return ret;
}

static int coroutine_fn node_co_preadv(BlockDriverState *bs, int64_t offset,
                                       int64_t bytes, QEMUIOVector *qiov,
                                       BdrvRequestFlags flags)
{
    Node *node = bs->opaque;
    Request request = { node->disk, offset, bytes, qiov };

    return thread_pool_submit_co(request_read, &request);
}

static int coroutine_fn node_co_pwritev(BlockDriverState *bs, int64_t offset,
                                        int64_t bytes, QEMUIOVector *qiov,
                                        BdrvRequestFlags flags)
{
    Node *node = bs->opaque;
    Request request = { node->disk, offset, bytes, qiov };

    QEMU_LOCK_GUARD(&node->writing);
    return thread_pool_submit_co(request_write, &request);
}

static int coroutine_fn node_co_pwrite_zeroes(BlockDriverState *bs,
                                              int64_t offset, int64_t bytes,
                                              BdrvRequestFlags flags)
{
    return node_co_pwritev(bs, offset, bytes, NULL, flags);
}

static int coroutine_fn node_co_block_status(BlockDriverState *bs,
                                             bool want_zero, int64_t offset,
                                             int64_t bytes, int64_t *pnum,
                                             int64_t *map,
                                             BlockDriverState **file)
{
    Node *node = bs->opaque;
    Request request = { node->disk, offset, bytes };
    int ret = thread_pool_submit_co(request_probe, &request);

    *pnum = request.bytes;
    return ret < 0 ? ret : ret ? 0 : BDRV_BLOCK_DATA;
}

static int64_t coroutine_fn node_co_getlength(BlockDriverState *bs)
{
    Node *node = bs->opaque;

    return node->disk ? node->disk->size : 0;
}

static void node_refresh_limits(BlockDriverState *bs, Error **errp)
{
    bs->bl.request_alignment = BDRV_SECTOR_SIZE;
    bs->bl.pwrite_zeroes_alignment = STORE_BLOCK;
    bs->bl.max_transfer = CHUNK_BLOCKS * STORE_BLOCK;
}

static int node_reopen_prepare(BDRVReopenState *state, BlockReopenQueue *queue,
                               Error **errp)
{
    return 0;
}

static BlockDriver driver = {
    .format_name = "speculation-shared",
    .instance_size = sizeof(Node),
    /* It never has one, so its holes are zero, and a backup can skip them. */
    .supports_backing = true,

    .bdrv_refresh_limits = node_refresh_limits,
    .bdrv_reopen_prepare = node_reopen_prepare,

    .bdrv_co_getlength = node_co_getlength,
    .bdrv_co_preadv = node_co_preadv,
    .bdrv_co_pwritev = node_co_pwritev,
    .bdrv_co_pwrite_zeroes = node_co_pwrite_zeroes,
    .bdrv_co_block_status = node_co_block_status,
};

BlockDriverState *shared_disk_open(SharedDisk *disk, const char *node_name,
                                   Error **errp)
{
    BlockDriverState *bs = bdrv_new_open_driver(
        &driver, node_name, disk->own ? BDRV_O_RDWR | BDRV_O_UNMAP : 0, errp);
    Node *node;

    if (!bs) {
        return NULL;
    }
    node = bs->opaque;
    node->disk = disk;
    qemu_co_mutex_init(&node->writing);
    bs->total_sectors = disk->size / BDRV_SECTOR_SIZE;
    bs->supported_zero_flags = BDRV_REQ_MAY_UNMAP | BDRV_REQ_NO_FALLBACK;
    /* These two make the journal encrypt its data, and never replay it. */
    bs->encrypted = disk->is_encrypted;
    bs->open_flags |= BDRV_O_TEMPORARY;
    return bs;
}
