/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Runs the journal's requests as coroutines, one each. */
#include "qemu/osdep.h"

#include "block/aio-wait.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "qemu/main-loop.h"
#include "speculation/disk-hooks.h"
#include "speculation/nbd-hooks.h"
#include "speculation/state/disk/image/image-io.h"

#define DRAIN_POLL_NS (1 * SCALE_MS)

/* One call of image_io_run(), on the stack of its caller. */
typedef struct Run {
    ImageIO *io;
    JournalRequest *requests;
    size_t count;
    size_t started; /* main loop only, as is @left */
    size_t left;
    QemuSemaphore done;
} Run;

/* The file of a raw image, where a failed flush can lose no metadata. */
static BlockDriverState *GRAPH_RDLOCK image_io_plain_file(BlockDriverState *bs)
{
    while (bs->drv && bdrv_primary_bs(bs) &&
           (bs->drv->is_filter || !strcmp(bs->drv->format_name, "raw"))) {
        bs = bdrv_primary_bs(bs);
    }
    return bs;
}

/* Whether a flush has failed below a format, as all later ones then will. */
static bool GRAPH_RDLOCK image_io_is_broken(BlockDriverState *bs)
{
    BlockDriverState *plain = image_io_plain_file(bs);

    while (bdrv_primary_bs(bs)) {
        bs = bdrv_primary_bs(bs);
    }
    return bs != plain && raw_has_flush_error(bs);
}

int coroutine_fn image_io_co_flush(ImageIO *io, uint32_t disk,
                                   bool (*report)(void *, int), void *opaque)
{
    ImageTarget *target = &io->targets[disk];
    bool reported;
    int ret;

    if (!io->journal) {
        return bdrv_co_flush(target->child->bs);
    }

    QEMU_LOCK_GUARD(&target->flush_lock);
    journal_image_flush_begin(io->journal, disk);
    ret = bdrv_co_flush(target->child->bs);
    reported = report && report(opaque, ret);
    if (journal_image_flush_end(io->journal, disk, ret, reported) && ret < 0) {
        raw_forget_flush_error(image_io_plain_file(target->child->bs));
    }
    return ret;
}

static int coroutine_fn GRAPH_RDLOCK image_io_co_zero(BdrvChild *child,
                                                      int64_t start,
                                                      int64_t end,
                                                      BdrvRequestFlags flags)
{
    return start < end ? bdrv_co_pwrite_zeroes(child, start, end - start, flags)
                       : 0;
}

/* Without discard=unmap, zeroing a hole would allocate it. */
static int coroutine_fn GRAPH_RDLOCK
image_io_co_zero_data(BdrvChild *child, int64_t start, int64_t end)
{
    int64_t length;

    for (; start < end; start += length) {
        int ret = bdrv_co_block_status_above(child->bs, NULL, start,
                                             end - start, &length, NULL, NULL);

        if (ret >= 0 && !(ret & BDRV_BLOCK_ZERO)) {
            ret = image_io_co_zero(child, start, start + length,
                                   BDRV_REQ_MAY_UNMAP);
        }
        if (ret < 0) {
            return ret;
        }
    }
    return 0;
}

/*
 * The guest has been reading zeroes from a discarded range.  They stay zeroes
 * wherever the image can have them without writing them all.
 */
static int coroutine_fn GRAPH_RDLOCK
image_io_co_discard(BdrvChild *child, int64_t start, int64_t end)
{
    const BlockLimits *limits = &child->bs->bl;
    int64_t unit =
        MAX(limits->pwrite_zeroes_alignment, limits->request_alignment);
    int64_t first = MIN(QEMU_ALIGN_UP(start, unit), end);
    int64_t last = MAX(QEMU_ALIGN_DOWN(end, unit), first);
    int ret = image_io_co_zero(child, first, last,
                               BDRV_REQ_MAY_UNMAP | BDRV_REQ_NO_FALLBACK);

    if (ret == -ENOTSUP) {
        ret = bdrv_co_pdiscard(child, first, last - first);
    }
    ret = ret < 0 ? ret : image_io_co_zero(child, start, first, 0);
    return ret < 0 ? ret : image_io_co_zero(child, last, end, 0);
}

static int coroutine_fn GRAPH_RDLOCK image_io_co_flag(ImageIO *io,
                                                      uint32_t disk, bool set)
{
    ImageFlag *flag = io->targets[disk].flag;
    int ret = flag_co_set(flag, set);

    return ret < 0 || !flag->qcow2 ? ret
                                   : image_io_co_flush(io, disk, NULL, NULL);
}

int coroutine_fn image_io_co_look(BdrvChild *child, JournalRequest *request)
{
    int64_t length = request->length;
    int ret;

    if (request->action == JOURNAL_READ) {
        return bdrv_co_pread(child, request->offset, length, request->data, 0);
    }
    ret = bdrv_co_block_status_above(child->bs, NULL, request->offset, length,
                                     &length, NULL, NULL);
    request->length = length;
    return ret < 0 ? ret : length ? !!(ret & BDRV_BLOCK_ZERO) : -EIO;
}

static int coroutine_fn GRAPH_RDLOCK
image_io_co_request(ImageIO *io, JournalRequest *request)
{
    BdrvChild *child = io->targets[request->disk].child;
    int64_t start = request->offset, end = start + request->length;

    switch (request->action) {
    case JOURNAL_WRITE:
        return bdrv_co_pwrite(child, start, end - start, request->data, 0);
    case JOURNAL_ZERO:
        return image_io_co_zero(child, start, end, 0);
    case JOURNAL_ZERO_UNMAP:
        return io->keep_holes
                   ? image_io_co_zero_data(child, start, end)
                   : image_io_co_zero(child, start, end, BDRV_REQ_MAY_UNMAP);
    case JOURNAL_DISCARD:
        return image_io_co_discard(child, start, end);
    case JOURNAL_READ:
    case JOURNAL_PROBE:
        return image_io_co_look(child, request);
    case JOURNAL_FLUSH:
        return image_io_co_flush(io, request->disk, NULL, NULL);
    case JOURNAL_FLAG:
    case JOURNAL_UNFLAG:
        return image_io_co_flag(io, request->disk,
                                request->action == JOURNAL_FLAG);
    }
    g_assert_not_reached();
}

/*
 * Starts in the main loop, where drains start too: none can come between the
 * check and the moment at which the request counts as in flight.
 */
AioContext *coroutine_fn image_io_co_enter(ImageIO *io, uint32_t disk)
{
    for (;;) {
        BlockDriverState *bs;

        bdrv_graph_co_rdlock();
        bs = io->targets[disk].child->bs;
        if (!qatomic_read(&bs->quiesce_counter) || io->ignore_drain) {
            return bdrv_co_enter(bs);
        }
        bdrv_graph_co_rdunlock();
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, DRAIN_POLL_NS);
    }
}

void coroutine_fn image_io_co_leave(ImageIO *io, uint32_t disk,
                                    AioContext *home)
{
    bdrv_co_leave(io->targets[disk].child->bs, home);
    bdrv_graph_co_rdunlock();
}

/* Notes the files' times.  Those of requests that have just ended are @ours. */
static void image_io_look_at_times(ImageIO *io, bool ours)
{
    for (unsigned i = 0; io->is_watched && !io->running && i < io->count; i++) {
        ImageTarget *target = &io->targets[i];
        struct stat status;

        if (target->flag->fd >= 0 && !fstat(target->flag->fd, &status)) {
            int64_t ctime = status.st_ctim.tv_sec * NANOSECONDS_PER_SECOND +
                            status.st_ctim.tv_nsec;

            io->is_touched |= !ours && ctime != target->ctime;
            target->ctime = ctime;
        }
    }
}

void image_io_watch(ImageIO *io)
{
    if (!io->is_watched) {
        io->is_watched = true;
        image_io_look_at_times(io, true);
    }
}

bool image_io_was_touched(ImageIO *io)
{
    bool touched;

    image_io_look_at_times(io, false);
    touched = io->is_touched;
    io->is_touched = false;
    return touched;
}

static void coroutine_fn image_io_co_entry(void *opaque)
{
    Run *run = opaque;
    JournalRequest *request = &run->requests[run->started++];
    AioContext *home = image_io_co_enter(run->io, request->disk);

    request->result = image_io_co_request(run->io, request);
    /* A write too: a format may flush its metadata at any time. */
    if (request->result < 0 && run->io->journal &&
        image_io_is_broken(run->io->targets[request->disk].child->bs)) {
        journal_image_broken(run->io->journal, request->disk, request->result);
    }
    image_io_co_leave(run->io, request->disk, home);

    if (!--run->left) {
        run->io->running--;
        image_io_look_at_times(run->io, true);
        qemu_sem_post(&run->done);
    }
}

static void image_io_start(void *opaque)
{
    Run *run = opaque;

    image_io_look_at_times(run->io, false);
    run->io->running++;

    /* @run is gone when the last request ends. */
    for (size_t left = run->count; left; left--) {
        qemu_coroutine_enter(qemu_coroutine_create(image_io_co_entry, run));
    }
}

static void image_io_run(JournalImages *images, JournalRequest *requests,
                         size_t count)
{
    Run run = {
        .io = container_of(images, ImageIO, images),
        .requests = requests,
        .count = count,
        .left = count,
    };

    qemu_sem_init(&run.done, 0);
    if (bql_locked()) {
        image_io_start(&run);
        AIO_WAIT_WHILE_UNLOCKED(NULL, run.left);
    } else {
        aio_bh_schedule_oneshot(qemu_get_aio_context(), image_io_start, &run);
    }
    qemu_sem_wait(&run.done);
    qemu_sem_destroy(&run.done);
}

static int64_t image_io_written_at(JournalImages *images, uint32_t disk)
{
    ImageIO *io = container_of(images, ImageIO, images);
    struct stat status;

    return fstat(io->targets[disk].flag->fd, &status) ? -errno
                                                      : image_mtime(&status);
}

static void image_io_crypt(JournalImages *images, uint32_t disk, uint8_t *data,
                           size_t length, uint64_t position)
{
    ImageIO *io = container_of(images, ImageIO, images);

    cipher_apply(io->targets[disk].cipher, data, length, position);
}

ImageIO *image_io_new(unsigned disks)
{
    ImageIO *io = g_new0(ImageIO, 1);

    io->images = (JournalImages){
        .run = image_io_run,
        .written_at = image_io_written_at,
        .crypt = image_io_crypt,
    };
    io->count = disks;
    io->targets = g_new0(ImageTarget, disks);
    for (unsigned i = 0; i < disks; i++) {
        qemu_co_mutex_init(&io->targets[i].flush_lock);
    }
    return io;
}

static void GRAPH_RDLOCK image_io_keep_unflushed(BlockDriverState *bs)
{
    BdrvChild *child;

    if (!(bs->open_flags & BDRV_O_NO_FLUSH)) {
        nbd_keep_unflushed(bs);
    }
    QLIST_FOREACH(child, &bs->children, next) {
        image_io_keep_unflushed(child->bs);
    }
}

void image_io_add(ImageIO *io, uint32_t disk, const Image *image)
{
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    image_io_keep_unflushed(image->bs);
    io->targets[disk].flag = flag_new(image);
}

void image_io_free(ImageIO *io)
{
    for (unsigned i = 0; i < io->count; i++) {
        g_clear_pointer(&io->targets[i].flag, flag_free);
        g_clear_pointer(&io->targets[i].cipher, cipher_free);
    }
    g_free(io->targets);
    g_free(io);
}
