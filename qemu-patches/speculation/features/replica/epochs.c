/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The replica source: it holds output, and cuts the epochs that release it. */
#include "qemu/osdep.h"
#include "qemu/timer.h"
#include "speculation/base/clock.h"
#include "speculation/base/wait.h"
#include "speculation/features/replica/epochs.h"
#include "speculation/features/replica/replica.h"
#include "speculation/features/replica/sender.h"
#include "speculation/features/replica/status.h"
#include "speculation/gate/source.h"
#include "speculation/state/disk/stream.h"
#include "speculation/state/pause.h"
#include "speculation/timeline/explicit.h"

/* The guest runs at least this many times as long as it is paused. */
#define FLOOR_PAUSES 3

static struct {
    int64_t fixed_ns;
    bool with_hashes;
    uint64_t cut_mark; /* what the last whole epoch covers */
    int64_t cut_ns;    /* when that was */
    int64_t pause_ns;  /* smoothed */
    uint64_t backlog;
} epochs;

/* These outlive a session. */
static uint64_t position = 1;
static uint64_t wanted;
static bool holding;

static uint64_t epochs_current(void)
{
    return holding ? position : 0;
}

static void epochs_hurry(uint64_t mark)
{
    if (mark > wanted) {
        wanted = mark;
        spec_replica_notify();
    }
}

uint64_t spec_replica_close_mark(void)
{
    return position++;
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
    epochs.cut_mark = spec_replica_close_mark();
    holding = true;
    spec_pause_end();
}

void epochs_stop_holding(void)
{
    holding = false;
    spec_source_committed(MARK_REPLICA, spec_replica_close_mark());
}

bool epochs_have_news(void)
{
    const Checkpoint *oldest = spec_explicit_oldest();

    return !oldest || oldest->replica_mark > epochs.cut_mark;
}

static Epoch *epochs_capture_present(Error **errp)
{
    int64_t pause_ns;
    Epoch *epoch;

    spec_pause_begin();
    spec_pause_drain();
    epoch = capture_present(epochs.with_hashes, errp);
    pause_ns = spec_pause_end();
    replica_status.counters.pause_ns += pause_ns;
    /* Quick to fall, so that one large epoch does not delay the next. */
    epochs.pause_ns = MIN(pause_ns, (3 * epochs.pause_ns + pause_ns) / 4);
    return epoch;
}

bool epochs_cut(Error **errp)
{
    const Checkpoint *oldest = spec_explicit_oldest();
    Epoch *epoch = oldest ? capture_checkpoint(oldest, epochs.with_hashes)
                          : epochs_capture_present(errp);

    if (!epoch) {
        return false;
    }
    epochs.cut_mark = epoch->mark;
    epochs.cut_ns = spec_now_ns();
    epochs.backlog = 0;
    sender_submit(epoch);
    return true;
}

uint64_t epochs_demand(void)
{
    epochs_hurry(position);
    return position;
}

static int64_t epochs_next_cut_ns(void)
{
    if (!epochs_have_news() || !sender_has_room()) {
        return INT64_MAX;
    }
    if (epochs.fixed_ns) {
        return epochs.cut_ns + epochs.fixed_ns;
    }
    if (wanted > epochs.cut_mark || epochs.backlog >= BACKLOG_TO_CUT) {
        return epochs.cut_ns + FLOOR_PAUSES * epochs.pause_ns;
    }
    return epochs.cut_ns + EPOCH_CEILING_MS * SCALE_MS;
}

int64_t epochs_step(bool measure, Error **errp)
{
    if (measure) {
        epochs.backlog = spec_disk_stream_queued();
        if (!spec_explicit_is_open()) {
            epochs.backlog += ram_stream_backlog() * POOL_PAGE_SIZE;
        }
    }
    if (spec_now_ns() >= epochs_next_cut_ns()) {
        epochs_cut(errp);
    }
    spec_wait_set(SPECULATION_WAIT_REASON_REPLICA_BEHIND,
                  epochs.backlog >= BACKLOG_TO_WAIT);
    return epochs_next_cut_ns();
}

void epochs_init(void)
{
    static const SpecSource source = {
        .current = epochs_current,
        .hurry = epochs_hurry,
    };

    spec_source_register(MARK_REPLICA, &source);
}
