/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Brings a standby up to the first whole epoch of a link, with only what it
 * lacks.
 *
 *   compare the disks -> a pass over RAM -> passes over the disks
 *     -> the last of those -> passes over RAM -> hold output -> cut
 *
 * Until the last pass over the disks, the guest's writes are only noted, so the
 * link does not slow it.  Speculations may come and go throughout, and nothing
 * of an open one is sent.  The cut must not be older than any output that was
 * not held, so it waits for the speculations that were open when the holding
 * began.
 */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/base/clock.h"
#include "speculation/base/wait.h"
#include "speculation/features/replica/primary/courtesy.h"
#include "speculation/features/replica/primary/epochs.h"
#include "speculation/features/replica/primary/first-sync.h"
#include "speculation/features/replica/primary/primary.h"
#include "speculation/features/replica/primary/sender.h"
#include "speculation/features/replica/session/baseline.h"
#include "speculation/features/replica/session/status.h"
#include "speculation/state/disk/copy/changes.h"
#include "speculation/state/disk/stream.h"
#include "speculation/state/pause.h"
#include "speculation/state/ram/ram.h"
#include "speculation/timeline/explicit.h"

#define PART_BYTES (4 * MiB)
/* With a limit on the bandwidth, so that it comes in no bursts. */
#define PARTS_PER_SECOND 16
/* What is little enough for the last pass, of RAM and of the disks. */
#define LAST_BYTES (16 * MiB)
/* After as many passes, the guest may have to wait for one more. */
#define FREE_PASSES 4

static struct {
    bool compares; /* the standby can */
    uint64_t seed;
    bool kept_ram;
    int disk_passes, ram_passes;
    int disk_error; /* a negative errno */
    bool queueing;  /* the last pass over the disks has begun */
    bool ending;    /* all that is left goes into the whole epoch */

    uint64_t bandwidth;
    int64_t part_ns;       /* when the last part was submitted */
    uint64_t part_bytes;   /* its size before compression */
    uint64_t part_traffic; /* the link's, before it */
} first_sync;

/* Returns whether it has the RAM that we last sent it. */
static bool first_sync_take_offer(void)
{
    ByteReader offer = sender_offer();
    unsigned flags = bytes_get(&offer, 1);
    const QemuUUID *id = (void *)bytes_take(&offer, sizeof(QemuUUID));
    bool shared = baseline_accept(&offer, id);
    uint8_t keeps_ram =
        shared && flags & ACCEPT_HAS_RAM && ram_stream_is_resting();

    /* An older release offers nothing, and knows none of these frames. */
    if (id) {
        first_sync.compares = true;
        first_sync.seed = bytes_peek(id->data, 8);
        sender_send(STREAM_BEGIN, &keeps_ram, 1);
    }
    if (!keeps_ram || !(flags & ACCEPT_SYNCED)) {
        replica_status.state = SPECULATION_REPLICATION_STATE_SYNCING;
    }
    return keeps_ram;
}

static bool first_sync_start_ram(Error **errp)
{
    bool started;

    ram_stream_stop();
    if (!checkpoint_any_has_ram() && !spec_ram()->settle(errp)) {
        return false;
    }
    spec_pause_begin();
    /* A write under way is logged when it ends, so this need not succeed. */
    spec_pause_try_drain();
    started = ram_stream_start(errp);
    spec_pause_end();
    if (started) {
        ram_stream_skip_holes();
    }
    return started;
}

bool first_sync_start(uint64_t bandwidth, Error **errp)
{
    memset(&first_sync, 0, sizeof(first_sync));
    first_sync.bandwidth = bandwidth;
    courtesy_start();
    first_sync.kept_ram = first_sync_take_offer();
    if (!first_sync.kept_ram) {
        return first_sync_start_ram(errp);
    }
    spec_pause_begin();
    ram_stream_resume();
    spec_pause_end();
    return true;
}

void first_sync_stop_streams(void)
{
    spec_disk_stream_stop();
    /* Otherwise it may not have cleared its RAM, as we assume. */
    if (first_sync.kept_ram || sender_report().acknowledged) {
        ram_stream_rest();
    } else {
        ram_stream_stop();
    }
}

/* The bandwidth */

static size_t first_sync_part_bytes(void)
{
    return first_sync.bandwidth
               ? MIN(first_sync.bandwidth / PARTS_PER_SECOND, PART_BYTES)
               : PART_BYTES;
}

/* The guest's own writes count no further than the part's size. */
static int64_t first_sync_next_part_ns(void)
{
    uint64_t sent = link_traffic(sender_link()) - first_sync.part_traffic;

    if (!first_sync.bandwidth ||
        spec_wait_is_set(SPECULATION_WAIT_REASON_REPLICA_BEHIND)) {
        return 0;
    }
    if (sender_is_encoding()) {
        sent = first_sync.part_bytes;
    }
    return first_sync.part_ns + (double)MIN(sent, first_sync.part_bytes) /
                                    first_sync.bandwidth *
                                    NANOSECONDS_PER_SECOND;
}

static void first_sync_send_part(size_t max_pages)
{
    Epoch *part = capture_part(spec_open_oldest_checkpoint(), max_pages);

    first_sync.part_ns = spec_now_ns();
    first_sync.part_bytes = epoch_kept_bytes(part);
    first_sync.part_traffic = link_traffic(sender_link());
    if (first_sync.queueing) {
        first_sync.part_bytes =
            MIN(first_sync.part_bytes, first_sync_part_bytes());
    }
    sender_submit(part);
}

/* The disks */

static void first_sync_stepped(int ret)
{
    first_sync.disk_error = first_sync.disk_error ?: ret;
    primary_schedule_step();
}

static void first_sync_ask(const GByteArray *question)
{
    sender_ask(STREAM_COMPARE, question->data, question->len);
}

static bool first_sync_take_answers(Error **errp)
{
    GBytes *answer;

    /* One at a time, so that parts keep their size. */
    while (!spec_disk_stream_queued() && (answer = sender_next_answer())) {
        int64_t compared = pass_answer(g_bytes_get_data(answer, NULL),
                                       g_bytes_get_size(answer));

        g_bytes_unref(answer);
        if (compared < 0) {
            error_setg(errp, "the peer sent an invalid answer");
            return false;
        }
        replica_status.counters.compared_bytes += compared;
    }
    return true;
}

static void first_sync_begin_disk_pass(bool last)
{
    PassOptions options = { .stepped = first_sync_stepped };

    /* Later passes have what the guest has written since. */
    if (first_sync.compares && !first_sync.disk_passes) {
        options.ask = first_sync_ask;
        options.seed = first_sync.seed;
    }
    spec_pause_begin();
    if (spec_pause_try_drain()) {
        spec_disk_stream_begin_pass(&options, last);
        first_sync.disk_passes++;
        first_sync.queueing = last;
        primary_schedule_step();
    }
    spec_pause_end();
}

static void first_sync_copy_disks(void)
{
    if (spec_disk_stream_queued()) {
        first_sync_send_part(0);
        primary_schedule_step();
    }
    pass_step(first_sync_part_bytes());
}

/* RAM */

static bool first_sync_guest_waits(void)
{
    /* A speculation that the cut waits for may need the vCPUs to end. */
    return (first_sync.ram_passes == FREE_PASSES && !first_sync.ending) ||
           (first_sync.queueing &&
            spec_disk_stream_queued() >= BACKLOG_TO_WAIT);
}

static void first_sync_end_ram_pass(void)
{
    bool is_async = replica_status.terms.is_async;

    /* A far standby is too far to wait for, so its epoch takes all the rest. */
    if (first_sync.ram_passes + is_async == FREE_PASSES ||
        ram_stream_backlog() * POOL_PAGE_SIZE <= LAST_BYTES) {
        first_sync.ending = true;
        if (!is_async) {
            epochs_start_holding();
        }
        return;
    }
    spec_pause_begin();
    ram_stream_collect();
    spec_pause_end();
    ram_stream_begin_pass();
    first_sync.ram_passes++;
}

static void first_sync_advance(void)
{
    if (!first_sync.disk_passes) {
        first_sync_begin_disk_pass(false);
    } else if (pass_remaining()) {
        first_sync_copy_disks();
    } else if (!ram_stream_pass_is_over() ||
               spec_disk_stream_queued() >
                   (first_sync.queueing ? BACKLOG_TO_CUT : 0)) {
        first_sync_send_part(first_sync_part_bytes() / POOL_PAGE_SIZE);
        primary_schedule_step();
    } else if (!first_sync.queueing) {
        first_sync_begin_disk_pass(first_sync.disk_passes == FREE_PASSES ||
                                   changes_bytes() <= LAST_BYTES);
    } else if (!first_sync.ending) {
        first_sync_end_ram_pass();
        primary_schedule_step();
    } else if (spec_disk_stream_queued()) {
        first_sync_send_part(0);
    }
}

bool first_sync_step(int64_t *next_ns, Error **errp)
{
    int64_t due_ns = first_sync_next_part_ns();

    if (first_sync.disk_error) {
        error_setg_errno(errp, -first_sync.disk_error, "cannot read a disk");
        return false;
    }
    if (!first_sync_take_answers(errp)) {
        return false;
    }
    /* From the last pass on, a rest would only pile up the guest's writes. */
    if (!first_sync.queueing) {
        due_ns = MAX(due_ns, courtesy_due_ns(sender_is_idle()));
    }
    if (spec_now_ns() < due_ns) {
        *next_ns = due_ns;
    } else if (sender_has_room()) {
        first_sync_advance();
    }
    spec_wait_set(SPECULATION_WAIT_REASON_REPLICA_BEHIND,
                  first_sync_guest_waits());
    return first_sync.ending && epochs_have_news() && epochs_cut(errp);
}

uint64_t first_sync_remaining(void)
{
    return pass_remaining() + (first_sync.queueing ? 0 : changes_bytes()) +
           sender_bytes_in_flight() + ram_stream_unsent() * POOL_PAGE_SIZE;
}
