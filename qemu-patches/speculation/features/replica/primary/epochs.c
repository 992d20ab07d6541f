/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The replica source: it holds output, and cuts the epochs that release it. */
#include "qemu/osdep.h"
#include "qemu/timer.h"
#include "speculation/base/clock.h"
#include "speculation/base/wait.h"
#include "speculation/features/replica/primary/epochs.h"
#include "speculation/features/replica/primary/primary.h"
#include "speculation/features/replica/primary/sender.h"
#include "speculation/features/replica/session/status.h"
#include "speculation/gate/source.h"
#include "speculation/state/disk/stream.h"
#include "speculation/state/pause.h"
#include "speculation/timeline/open.h"
#include "speculation/timeline/pacer.h"
#include "speculation/trace.h"

/* Even beside the longest pauses, a busy guest gets half of the time. */
#define LEAST_RUN_PER_CUT 1

static struct {
    int64_t fixed_ns;
    bool with_hashes;
    uint64_t cut_mark; /* what the last whole epoch covers */
    Pacer pacer;
    uint64_t backlog;
    uint64_t hot_bytes; /* of pages that the last epoch found little changed */
} epochs;

/* These outlive a session. */
static uint64_t wanted;
static bool holding;

static uint64_t epochs_current(void)
{
    return holding ? checkpoint_next_place() : 0;
}

static void epochs_hurry(uint64_t mark)
{
    if (mark > wanted) {
        wanted = mark;
        primary_schedule_step();
    }
}

void epochs_reset(int64_t fixed_ms, bool with_hashes)
{
    memset(&epochs, 0, sizeof(epochs));
    epochs.fixed_ns = fixed_ms * SCALE_MS;
    epochs.with_hashes = with_hashes;
}

void epochs_start_holding(void)
{
    spec_pause_begin();
    epochs.cut_mark = checkpoint_skip_place();
    holding = true;
    spec_pause_end();
}

void epochs_stop_holding(void)
{
    holding = false;
    spec_source_committed(MARK_REPLICA, checkpoint_skip_place());
}

bool epochs_have_news(void)
{
    const Checkpoint *oldest = spec_open_oldest_checkpoint();

    return !oldest || oldest->place > epochs.cut_mark;
}

static Epoch *epochs_capture_present(Error **errp)
{
    g_autoptr(Checkpoint) checkpoint = NULL;
    Epoch *epoch = NULL;
    int64_t pause_ns;

    spec_pause_begin();
    checkpoint = spec_pause_try_drain() ? checkpoint_take(errp) : NULL;
    if (checkpoint) {
        epoch = capture_whole(checkpoint, epochs.with_hashes, errp);
    }
    pause_ns = spec_pause_end();
    replica_status.counters.pause_ns += pause_ns;
    pacer_add_cost(&epochs.pacer, pause_ns);
    return epoch;
}

bool epochs_cut(Error **errp)
{
    const Checkpoint *oldest = spec_open_oldest_checkpoint();
    Epoch *epoch = oldest ? capture_whole(oldest, epochs.with_hashes, errp)
                          : epochs_capture_present(errp);

    if (!epoch) {
        return false;
    }
    epochs.cut_mark = epoch->mark;
    pacer_restart(&epochs.pacer);
    epochs.backlog = 0;
    epochs.hot_bytes =
        epoch->ram_bytes - MIN(epoch->ram_bytes, epoch->kept_ram_bytes);
    trace_speculation_epoch(epoch->mark, epoch_kept_bytes(epoch));
    sender_submit(epoch);
    return true;
}

uint64_t epochs_demand(void)
{
    epochs_hurry(checkpoint_next_place());
    return checkpoint_next_place();
}

static int64_t epochs_next_cut_ns(void)
{
    /* Behind a slow link, an epoch would only grow old. */
    if (!epochs_have_news() || !sender_has_room() ||
        (!holding && sender_is_encoding())) {
        return INT64_MAX;
    }
    if (epochs.fixed_ns) {
        return epochs.pacer.since_ns + epochs.fixed_ns;
    }
    if (wanted > epochs.cut_mark || epochs.backlog >= BACKLOG_TO_CUT) {
        return pacer_awaited_ns(&epochs.pacer, LEAST_RUN_PER_CUT);
    }
    return epochs.pacer.since_ns + EPOCH_CEILING_MS * SCALE_MS;
}

int64_t epochs_step(bool measure, Error **errp)
{
    int64_t due_ns;

    if (measure) {
        epochs.backlog = spec_disk_stream_queued();
        if (!spec_open_count()) {
            uint64_t dirty = ram_stream_backlog() * POOL_PAGE_SIZE;

            /* No epoch gets rid of hot pages: they are soon dirty again. */
            epochs.backlog += dirty - MIN(dirty, epochs.hot_bytes);
        }
    }
    due_ns = epochs_next_cut_ns();
    if (spec_now_ns() >= due_ns) {
        due_ns =
            epochs_cut(errp) ? epochs_next_cut_ns() : spec_now_ns() + SCALE_MS;
    }
    spec_wait_set(SPECULATION_WAIT_REASON_REPLICA_BEHIND,
                  holding && epochs.backlog >= BACKLOG_TO_WAIT);
    return due_ns;
}

static bool epochs_are_quiet(void)
{
    return replica_status.state == SPECULATION_REPLICATION_STATE_OFF;
}

void epochs_init(void)
{
    static const SpecSource source = {
        .current = epochs_current,
        .hurry = epochs_hurry,
        .is_quiet = epochs_are_quiet,
    };

    spec_source_register(MARK_REPLICA, &source);
}
