/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * An honest flush goes to the image if that has all writes, and otherwise waits
 * for the journal.  Either can turn into an early one while it waits.
 */
#include "qemu/osdep.h"

#include "block/aio-wait.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "qemu/stats64.h"
#include "qemu/timer.h"
#include "speculation/base/config.h"
#include "speculation/core/journal/flush-choice.h"
#include "speculation/gate/shortcut.h"
#include "speculation/gate/source.h"
#include "speculation/state/disk/filter/flush.h"
#include "speculation/state/disk/filter/park.h"
#include "system/runstate.h"

/* With xsync */
#define LONGEST_HONEST_MS 1000

typedef enum FlushState {
    FLUSH_RUNNING,
    FLUSH_DONE,
    FLUSH_ABANDONED,
} FlushState;

/* A flush of an image on a guest's behalf, which can outlive the request. */
typedef struct DetachedFlush {
    ImageIO *io;
    uint32_t disk;
    BlockDriverState *image;
    FlushState state; /* atomic; leaves FLUSH_RUNNING once */
    int result;
} DetachedFlush;

static Stat64 current_mark;
static uint64_t outputs, held; /* atomic; since the last flush */

uint64_t flush_current_mark(void)
{
    return stat64_get(&current_mark);
}

void flush_count_output(void)
{
    qatomic_inc(&outputs);
}

void flush_count_held(void)
{
    qatomic_inc(&held);
}

static bool flush_xsync_chooses_honest(void)
{
    static GMutex lock;
    static FlushChoice choice;
    G_GNUC_UNUSED g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&lock);

    return flush_choice_next(&choice, qemu_clock_get_us(QEMU_CLOCK_VIRTUAL),
                             qatomic_xchg(&outputs, 0), qatomic_xchg(&held, 0));
}

static bool flush_may_wait(BlockDriverState *filter)
{
    return park_is_allowed(filter, ~0u);
}

static bool flush_report(void *opaque, int result)
{
    DetachedFlush *flush = opaque;

    flush->result = result;
    return qatomic_cmpxchg(&flush->state, FLUSH_RUNNING, FLUSH_DONE) ==
           FLUSH_RUNNING;
}

static void coroutine_fn flush_co_entry(void *opaque)
{
    DetachedFlush *flush = opaque;

    WITH_GRAPH_RDLOCK_GUARD() {
        image_io_co_flush(flush->io, flush->disk, flush_report, flush);
    }
    park_wake();
    bdrv_dec_in_flight(flush->image);
    qatomic_dec(&flush->io->detached);
    aio_wait_kick();
    g_atomic_rc_box_release(flush);
}

/* Returns whether the flush ended before the request had to. */
static bool coroutine_fn GRAPH_RDLOCK flush_co_image(BlockDriverState *filter,
                                                     ImageIO *io, uint32_t disk,
                                                     int *result)
{
    DetachedFlush *flush = g_atomic_rc_box_new0(DetachedFlush);
    bool done;

    *flush = (DetachedFlush){ io, disk, filter->file->bs, FLUSH_RUNNING };
    qatomic_inc(&io->detached);
    bdrv_inc_in_flight(flush->image);
    qemu_coroutine_enter(
        qemu_coroutine_create(flush_co_entry, g_atomic_rc_box_acquire(flush)));
    for (;;) {
        unsigned seen = park_wakes();

        if (qatomic_read(&flush->state) == FLUSH_DONE ||
            !flush_may_wait(filter)) {
            break;
        }
        park_co_wait(seen);
    }

    done = qatomic_cmpxchg(&flush->state, FLUSH_RUNNING, FLUSH_ABANDONED) ==
           FLUSH_DONE;
    if (done) {
        *result = flush->result;
    }
    g_atomic_rc_box_release(flush);
    return done;
}

/* Returns whether @mark became durable before the request had to end. */
static bool coroutine_fn flush_co_await(BlockDriverState *filter, ImageIO *io,
                                        uint64_t mark, QEMUTimer *limit)
{
    journal_hurry(io->journal, mark);
    for (;;) {
        unsigned seen = park_wakes();

        if (journal_status(io->journal).durable >= mark) {
            return true;
        }
        if (!flush_may_wait(filter) || (limit && !timer_pending(limit))) {
            return false;
        }
        park_co_wait(seen);
    }
}

static void flush_limit_passed(void *opaque)
{
    park_wake();
}

/*
 * Never by the image alone, whose error the guest would then get.  And not for
 * long, so that a guest with xsync goes on while its storage stalls.
 */
static bool coroutine_fn flush_co_await_briefly(BlockDriverState *filter,
                                                ImageIO *io, uint64_t mark)
{
    g_autofree QEMUTimer *limit =
        aio_timer_new(qemu_get_current_aio_context(), QEMU_CLOCK_VIRTUAL,
                      SCALE_MS, flush_limit_passed, NULL);
    bool is_durable;

    timer_mod(limit, qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL) + LONGEST_HONEST_MS);
    is_durable = flush_co_await(filter, io, mark, limit);
    timer_del(limit);
    return is_durable;
}

static void flush_raise_mark(ImageIO *io, uint64_t mark)
{
    journal_acknowledge(io->journal, mark);
    stat64_max(&current_mark, mark);
    spec_source_raised(MARK_DISK, mark, true);
    if (!runstate_is_running()) {
        /* The host's flush of a VM that stops: no output will ask for it. */
        journal_hurry(io->journal, mark);
    }
}

void flush_unseen(ImageIO *io)
{
    bool image_suffices;
    uint64_t mark = journal_flush(io->journal, &image_suffices);

    spec_source_raised(MARK_DISK, mark, false);
    flush_raise_mark(io, mark);
}

void coroutine_fn flush_imply(ImageIO *io)
{
    flush_unseen(io);
    spec_shortcut_co_close();
}

int coroutine_fn flush_co_request(BlockDriverState *filter, ImageIO *io,
                                  uint32_t disk)
{
    bool image_suffices;
    uint64_t mark;
    int ret = 0;

    mark = journal_flush(io->journal, &image_suffices);
    if (spec_config->xsync) {
        if (runstate_is_running() && flush_xsync_chooses_honest() &&
            flush_co_await_briefly(filter, io, mark)) {
            return 0;
        }
    } else if (flush_may_wait(filter) &&
               (image_suffices ? flush_co_image(filter, io, disk, &ret)
                               : flush_co_await(filter, io, mark, NULL))) {
        return ret;
    }
    flush_raise_mark(io, mark);
    spec_shortcut_co_close();
    return 0;
}
