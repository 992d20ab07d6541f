/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Brings a blank standby up to the primary's first whole epoch.
 *
 *   copy the disks -> passes over RAM -> hold output -> cut
 *
 * The disks come first, since what RAM has sent meanwhile would go stale.
 * Speculations may come and go throughout, and nothing of an open one is sent.
 * The cut must not be older than any output that was not held, so it waits for
 * the speculations that were open when the holding began.
 */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/base/wait.h"
#include "speculation/features/replica/primary/epochs.h"
#include "speculation/features/replica/primary/first-sync.h"
#include "speculation/features/replica/primary/primary.h"
#include "speculation/features/replica/primary/sender.h"
#include "speculation/features/replica/session/status.h"
#include "speculation/state/disk/stream.h"
#include "speculation/state/pause.h"
#include "speculation/state/ram/ram.h"
#include "speculation/timeline/explicit.h"

#define PART_PAGES 1024
#define LAST_PAGES 4096
/* After as many passes over RAM, the guest waits for one more. */
#define FREE_PASSES 4

static struct {
    int passes;
    int disk_error; /* a negative errno */
    bool holding;
} first_sync;

bool first_sync_start(Error **errp)
{
    bool started;

    memset(&first_sync, 0, sizeof(first_sync));
    if (!checkpoint_any_has_ram() && !spec_ram()->settle(errp)) {
        return false;
    }
    spec_pause_begin();
    spec_pause_drain();
    started = spec_disk_stream_start(errp);
    if (started && !ram_stream_start(errp)) {
        spec_disk_stream_stop();
        started = false;
    }
    spec_pause_end();
    if (started) {
        ram_stream_skip_holes();
        replica_status.sync.total += spec_disk_stream_uncopied();
    }
    return started;
}

void first_sync_stop_streams(void)
{
    ram_stream_stop();
    spec_disk_stream_stop();
}

static void first_sync_disks_copied(int ret)
{
    first_sync.disk_error = first_sync.disk_error ?: ret;
    primary_schedule_step();
}

static void first_sync_send_part(size_t max_pages)
{
    sender_submit(capture_part(spec_open_oldest_checkpoint(), max_pages));
}

static void first_sync_copy_disks(void)
{
    if (spec_disk_stream_queued()) {
        first_sync_send_part(0);
    }
    spec_disk_stream_copy(first_sync_disks_copied);
}

static void first_sync_copy_ram(void)
{
    if (!ram_stream_pass_is_over() ||
        spec_disk_stream_queued() > BACKLOG_TO_CUT) {
        first_sync_send_part(PART_PAGES);
    } else if (first_sync.passes == FREE_PASSES ||
               ram_stream_backlog() <= LAST_PAGES) {
        epochs_start_holding();
        first_sync.holding = true;
    } else {
        spec_pause_begin();
        ram_stream_collect();
        spec_pause_end();
        ram_stream_begin_pass();
        first_sync.passes++;
    }
    primary_schedule_step();
}

bool first_sync_step(Error **errp)
{
    if (first_sync.disk_error) {
        error_setg_errno(errp, -first_sync.disk_error, "cannot read a disk");
        return false;
    }
    if (sender_has_room() && spec_disk_stream_uncopied()) {
        first_sync_copy_disks();
    } else if (sender_has_room() && !first_sync.holding) {
        first_sync_copy_ram();
    } else if (sender_has_room() && spec_disk_stream_queued()) {
        first_sync_send_part(0);
    }
    /* A speculation that the cut waits for may need the vCPUs to end. */
    spec_wait_set(SPECULATION_WAIT_REASON_REPLICA_BEHIND,
                  (first_sync.passes == FREE_PASSES && !first_sync.holding) ||
                      spec_disk_stream_queued() >= BACKLOG_TO_WAIT);
    return first_sync.holding && epochs_have_news() && epochs_cut(errp);
}

uint64_t first_sync_remaining(void)
{
    return spec_disk_stream_uncopied() + sender_bytes_in_flight() +
           ram_stream_unsent() * POOL_PAGE_SIZE;
}
