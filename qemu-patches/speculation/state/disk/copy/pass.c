/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A pass goes in steps: read, perhaps ask the standby, queue.  Steps wait for
 * their answers side by side, so that both hosts read at once and the link's
 * delay does not count.
 */
#include "qemu/osdep.h"

#include "block/block-io.h"
#include "block/block_int.h"
#include "qemu/cutils.h"
#include "qemu/main-loop.h"
#include "qemu/memalign.h"
#include "speculation/state/disk/copy/compare.h"
#include "speculation/state/disk/copy/pass.h"
#include "speculation/state/disk/filter/filter.h"
#include "speculation/state/disk/session/session.h"
#include "system/block-backend.h"

#define STEP_PARTS 256
#define MAX_ASKED_STEPS 8
#define POLL_NS SCALE_MS

/* One that is being read may outlive its pass. */
typedef struct Step {
    JournalRequest parts[STEP_PARTS]; /* of whole blocks; holes have no data */
    unsigned count;
    uint8_t *buffer;
    size_t used, room;
    GByteArray *hashes; /* of the data, if it has been asked about */
    int ret;
} Step;

static struct {
    PassOptions options;
    GPtrArray *backends;
    BlockSet *blocks; /* until they are queued */
    DiskQueue *queue;
    uint64_t mark;
    BlockRange last; /* that has been read */
    Step *reading;
    GQueue asked;
    GSList *spare; /* buffers: new ones would cost a fault for each page */
} pass;

static void step_free(void *opaque)
{
    g_autofree Step *step = opaque;

    g_clear_pointer(&step->hashes, g_byte_array_unref);
    qemu_vfree(step->buffer);
}

static BlockRange part_range(const JournalRequest *part)
{
    return (BlockRange){ part->disk, part->offset, part->length };
}

/* Reading */

/* Shortens @part to a hole or to some data, and reads that into @step. */
static int coroutine_fn GRAPH_RDLOCK step_co_read(Step *step, BdrvChild *child,
                                                  JournalRequest *part)
{
    int64_t length;
    int ret = bdrv_co_block_status_above(child->bs, NULL, part->offset,
                                         part->length, &length, NULL, NULL);

    if (ret < 0) {
        return ret;
    }
    if (ret & BDRV_BLOCK_ZERO && length >= MIN(part->length, COPY_BLOCK)) {
        part->length =
            length == part->length ? length : ROUND_DOWN(length, COPY_BLOCK);
        return 0;
    }
    length = ROUND_UP(MAX(length, 1), COPY_BLOCK);
    part->length = MIN(MIN(part->length, length), step->room - step->used);
    part->data = step->buffer + step->used;
    step->used += ROUND_UP(part->length, COPY_BLOCK);
    return bdrv_co_pread(child, part->offset, part->length, part->data, 0);
}

/* Does nothing but wait a moment while the image is drained. */
static int coroutine_fn step_co_add_part(Step *step, BlockRange range)
{
    JournalRequest part = { JOURNAL_ZERO_UNMAP, range.disk, range.offset,
                            range.length };
    BlockBackend *blk = pass.backends->pdata[range.disk];
    BdrvChild *child;
    AioContext *home;
    int ret;

    bdrv_graph_co_rdlock();
    child = filter_skip((BdrvChild *)blk_root(blk));
    if (qatomic_read(&child->bs->quiesce_counter)) {
        bdrv_graph_co_rdunlock();
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, POLL_NS);
        return 0;
    }
    home = bdrv_co_enter(child->bs);
    ret = step_co_read(step, child, &part);
    bdrv_co_leave(child->bs, home);
    bdrv_graph_co_rdunlock();

    if (ret >= 0 && step == pass.reading) {
        step->parts[step->count++] = part;
        pass.last = part_range(&part);
    }
    return ret;
}

/* Queueing */

static void pass_queue_run(JournalRequest *run)
{
    if (run->length) {
        disk_queue_add_copy(pass.queue, run);
    }
    run->length = 0;
}

/* @ours and @theirs have its hashes next, unless it was not asked about. */
static void pass_queue_data(const JournalRequest *part, ByteReader *ours,
                            ByteReader *theirs)
{
    JournalRequest run = {};

    for (uint64_t at = 0; at < part->length; at += COPY_BLOCK) {
        JournalRequest block = { JOURNAL_WRITE, part->disk, part->offset + at,
                                 MIN(part->length - at, COPY_BLOCK),
                                 (uint8_t *)part->data + at };

        if (ours->left && !memcmp(bytes_take(ours, COMPARE_HASH_BYTES),
                                  bytes_take(theirs, COMPARE_HASH_BYTES),
                                  COMPARE_HASH_BYTES)) {
            pass_queue_run(&run);
            continue;
        }
        if (buffer_is_zero(block.data, block.length)) {
            block.action = JOURNAL_ZERO_UNMAP;
        }
        if (run.length && run.length < DISK_WRITE_MAX_DATA &&
            run.action == block.action) {
            run.length += block.length;
        } else {
            pass_queue_run(&run);
            run = block;
        }
    }
    pass_queue_run(&run);
}

/* Frees @step.  @answer is as long as its hashes, if it has any. */
static void pass_queue(Step *step, const uint8_t *answer)
{
    size_t length = step->hashes ? step->hashes->len : 0;
    ByteReader ours = { length ? step->hashes->data : NULL, length };
    ByteReader theirs = { answer, length };

    for (unsigned i = 0; i < step->count; i++) {
        JournalRequest *part = &step->parts[i];

        if (part->data) {
            pass_queue_data(part, &ours, &theirs);
        } else {
            disk_queue_add_copy(pass.queue, part);
        }
        block_set_remove(pass.blocks, part_range(part));
    }
    pass.spare = g_slist_prepend(pass.spare, g_steal_pointer(&step->buffer));
    step_free(step);
    if (!pass_remaining()) {
        g_clear_slist(&pass.spare, qemu_vfree);
        disk_queue_set_copying(pass.queue, false);
    }
}

static void pass_ask(Step *step)
{
    g_autoptr(GByteArray) question = g_byte_array_new();

    for (unsigned i = 0; i < step->count; i++) {
        if (step->parts[i].data) {
            block_range_encode(part_range(&step->parts[i]), question);
        }
    }
    g_queue_push_tail(&pass.asked, step);
    pass.options.ask(question);

    step->hashes = g_byte_array_new();
    for (unsigned i = 0; i < step->count; i++) {
        if (step->parts[i].data) {
            compare_hash(step->parts[i].data, step->parts[i].length,
                         pass.options.seed, step->hashes);
        }
    }
}

int64_t pass_answer(const uint8_t *hashes, size_t length)
{
    Step *step = g_queue_peek_head(&pass.asked);
    int64_t compared;

    if (!step || length != step->hashes->len) {
        return -1;
    }
    compared = step->used;
    pass_queue(g_queue_pop_head(&pass.asked), hashes);
    return compared;
}

/* Steps */

static void step_done(void *opaque)
{
    Step *step = opaque;
    int ret = MIN(step->ret, 0);

    if (step != pass.reading) {
        step_free(step);
        return;
    }
    pass.reading = NULL;
    if (ret < 0) {
        step_free(step);
    } else if (pass.options.ask) {
        pass_ask(step);
    } else {
        pass_queue(step, NULL);
    }
    pass.options.stepped(ret);
}

static bool pass_find_next(BlockRange *range)
{
    *range = pass.last;
    return block_set_next(pass.blocks, range);
}

static void coroutine_fn step_co_run(void *opaque)
{
    Step *step = opaque;
    BlockRange range;

    while (step == pass.reading && session_journal() &&
           !journal_stream_may_copy(session_journal(), pass.mark)) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, POLL_NS);
    }
    while (step == pass.reading && step->ret >= 0 && step->count < STEP_PARTS &&
           step->used < step->room && pass_find_next(&range)) {
        step->ret = step_co_add_part(step, range);
    }
    aio_bh_schedule_oneshot(qemu_get_aio_context(), step_done, step);
}

void pass_step(size_t bytes)
{
    BlockRange range;
    Step *step;

    if (pass.reading || pass.asked.length == MAX_ASKED_STEPS ||
        !pass_find_next(&range)) {
        return;
    }
    pass.reading = step = g_new0(Step, 1);
    step->room = MIN(ROUND_UP(bytes, COPY_BLOCK), COMPARE_MAX_BYTES);
    step->buffer = pass.spare ? pass.spare->data
                              : qemu_memalign(qemu_real_host_page_size(),
                                              COMPARE_MAX_BYTES);
    pass.spare = g_slist_delete_link(pass.spare, pass.spare);
    qemu_coroutine_enter(qemu_coroutine_create(step_co_run, step));
}

void pass_begin(GPtrArray *backends, BlockSet *blocks, DiskQueue *queue,
                const PassOptions *options)
{
    assert(!pass.blocks);
    pass.options = *options;
    pass.backends = g_ptr_array_ref(backends);
    pass.blocks = blocks;
    pass.queue = queue;
    pass.mark = session_journal() ? journal_status(session_journal()).next : 0;
    disk_queue_set_copying(queue, pass_remaining());
}

BlockSet *pass_end(void)
{
    BlockSet *left = pass.blocks;

    g_queue_clear_full(&pass.asked, step_free);
    g_slist_free_full(pass.spare, qemu_vfree);
    g_clear_pointer(&pass.backends, g_ptr_array_unref);
    memset(&pass, 0, sizeof(pass));
    return left;
}

uint64_t pass_remaining(void)
{
    return pass.blocks ? block_set_bytes(pass.blocks) : 0;
}
