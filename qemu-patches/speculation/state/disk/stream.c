/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The primary's disks in replication: their first copy, and their writes. */
#include "qemu/osdep.h"

#include <xxhash.h>

#include "block/aio-wait.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "qemu/main-loop.h"
#include "qemu/memalign.h"
#include "qemu/units.h"
#include "speculation/state/disk/disks.h"
#include "speculation/state/disk/session/session.h"
#include "speculation/state/disk/stream.h"
#include "system/block-backend.h"

#define STEP_BYTES (4 * MiB)
#define STEP_PARTS 256
#define MAX_HOLE (1 * GiB)
#define WRITE_BACK_POLL_NS (2 * SCALE_MS)
#define HASH_BYTES (1 * MiB)

/* A step of the first copy.  It may outlive the stream that started it. */
typedef struct Step {
    ImageIO *io;
    void (*done)(int ret);
    uint8_t *buffer;
    int ret;
} Step;

static bool streaming;
static Step *step; /* the one under way, unless the stream has stopped since */
static uint32_t copy_disk;
static uint64_t copy_offset;
static uint64_t uncopied;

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

bool spec_disk_stream_start(Error **errp)
{
    assert(!streaming);
    if (!disks_hold(false, errp)) {
        return false;
    }
    if (session_journal()) {
        journal_stream_start(session_journal());
    }
    streaming = true;
    copy_disk = copy_offset = uncopied = 0;
    for (uint32_t disk = 0; disk < spec_disk_stream_count(); disk++) {
        uncopied += spec_disk_stream_size(disk);
    }
    return true;
}

void spec_disk_stream_stop(void)
{
    if (!streaming) {
        return;
    }
    if (session_journal()) {
        journal_stream_stop(session_journal());
    }
    streaming = false;
    step = NULL;
    uncopied = 0;
    disks_release();
}

/* Shortens @part to a hole or to some data, and reads that. */
static int coroutine_fn GRAPH_RDLOCK stream_co_read(BdrvChild *child,
                                                    JournalRequest *part)
{
    int64_t length;
    int ret = bdrv_co_block_status_above(child->bs, NULL, part->offset,
                                         MIN(part->length, MAX_HOLE), &length,
                                         NULL, NULL);

    if (ret < 0) {
        return ret;
    }
    part->action = JOURNAL_ZERO_UNMAP;
    if (ret & BDRV_BLOCK_ZERO) {
        part->length = length;
        return 0;
    }

    part->length = MIN(length, DISK_WRITE_MAX_DATA);
    ret = bdrv_co_pread(child, part->offset, part->length, part->data, 0);
    if (ret >= 0 && !buffer_is_zero(part->data, part->length)) {
        part->action = JOURNAL_WRITE;
    }
    return ret < 0 ? ret : part->length;
}

/* Returns the bytes that it has read, or a negative errno. */
static int coroutine_fn stream_co_copy_part(Step *s)
{
    JournalRequest part;
    AioContext *home;
    int ret;

    while (copy_offset == spec_disk_stream_size(copy_disk)) {
        copy_disk++;
        copy_offset = 0;
    }
    part = (JournalRequest){
        .disk = copy_disk,
        .offset = copy_offset,
        .length = spec_disk_stream_size(copy_disk) - copy_offset,
        .data = s->buffer,
    };
    home = image_io_co_enter(s->io, part.disk);
    ret = stream_co_read(s->io->targets[part.disk].child, &part);
    image_io_co_leave(s->io, part.disk, home);

    if (ret >= 0 && s == step) {
        journal_stream_add_copy(s->io->journal, &part);
        copy_offset += part.length;
        uncopied -= part.length;
    }
    return ret;
}

static void stream_step_done(void *opaque)
{
    g_autofree Step *s = opaque;

    qemu_vfree(s->buffer);
    if (s == step) {
        step = NULL;
        s->done(MIN(s->ret, 0));
    }
}

static void coroutine_fn stream_co_step(void *opaque)
{
    Step *s = opaque;
    unsigned parts = 0, bytes = 0;

    while (s == step && !journal_stream_may_copy(s->io->journal)) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, WRITE_BACK_POLL_NS);
    }
    while (s == step && s->ret >= 0 && uncopied && parts++ < STEP_PARTS &&
           bytes < STEP_BYTES) {
        s->ret = stream_co_copy_part(s);
        bytes += MAX(s->ret, 0);
    }
    qatomic_dec(&s->io->detached);
    aio_wait_kick();
    aio_bh_schedule_oneshot(qemu_get_aio_context(), stream_step_done, s);
}

void spec_disk_stream_copy(void (*done)(int ret))
{
    if (step || !uncopied) {
        return;
    }
    step = g_new(Step, 1);
    *step = (Step){
        .io = session_io(),
        .done = done,
        .buffer =
            qemu_memalign(qemu_real_host_page_size(), DISK_WRITE_MAX_DATA),
    };
    qatomic_inc(&step->io->detached);
    qemu_coroutine_enter(qemu_coroutine_create(stream_co_step, step));
}

uint64_t spec_disk_stream_uncopied(void)
{
    return uncopied;
}

uint64_t spec_disk_stream_queued(void)
{
    return streaming && session_journal()
               ? journal_stream_bytes(session_journal())
               : 0;
}

GPtrArray *spec_disk_stream_take(void)
{
    return streaming && session_journal()
               ? journal_stream_take(session_journal())
               : g_ptr_array_new_with_free_func(g_free);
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
