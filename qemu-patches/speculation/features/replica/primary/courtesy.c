/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A sync works in stints.  The guest's rate of disk requests in the rests
 * between them shows what the stints cost it, and so how long to rest next.
 */
#include "qemu/osdep.h"
#include "system/block-backend.h"
#include "speculation/base/clock.h"
#include "speculation/features/replica/primary/courtesy.h"

#define STINT_NS (200 * SCALE_MS)
/* Of its speed.  Above a half, since the standby's storage works on a while. */
#define GUEST_SHARE 0.75
/* Enough to measure by. */
#define LEAST_REST 0.1
/* With fewer in a stint, the guest is not waiting for its disks. */
#define LEAST_REQUESTS 4

static struct {
    int64_t since_ns;     /* of this stint or rest */
    uint64_t requests;    /* by then */
    int64_t rest_ends_ns; /* 0 in a stint */
    double rested_rate;   /* of requests, a nanosecond; 0 until known */
} courtesy;

static uint64_t courtesy_count_requests(void)
{
    uint64_t count = 0;

    for (BlockBackend *blk = NULL; (blk = blk_all_next(blk));) {
        BlockAcctStats *stats = blk_get_stats(blk);

        for (int type = 0; type < BLOCK_MAX_IOTYPE; type++) {
            count += qatomic_read(&stats->nr_ops[type]);
        }
    }
    return count;
}

/* Ends a stint or a rest, and returns the guest's rate in it. */
static double courtesy_turn(int64_t now_ns)
{
    uint64_t requests = courtesy_count_requests();
    double rate =
        (double)(requests - courtesy.requests) / (now_ns - courtesy.since_ns);

    courtesy.since_ns = now_ns;
    courtesy.requests = requests;
    return rate;
}

void courtesy_start(void)
{
    memset(&courtesy, 0, sizeof(courtesy));
    courtesy.since_ns = spec_now_ns();
    courtesy.requests = courtesy_count_requests();
}

static void courtesy_rest(int64_t now_ns)
{
    int64_t stint_ns = now_ns - courtesy.since_ns;
    double rate = courtesy_turn(now_ns);
    double kept = courtesy.rested_rate ? rate / courtesy.rested_rate : 0;
    /* The first rest only measures, and a slow link makes stints long. */
    int64_t most_ns = courtesy.rested_rate ? 5 * STINT_NS : STINT_NS;

    courtesy.rest_ends_ns =
        now_ns + MIN(stint_ns, most_ns) *
                     MAX((GUEST_SHARE - kept) / (1 - GUEST_SHARE), LEAST_REST);
}

int64_t courtesy_due_ns(bool is_done)
{
    int64_t now_ns = spec_now_ns();

    if (courtesy.rest_ends_ns && now_ns >= courtesy.rest_ends_ns) {
        double rate = courtesy_turn(now_ns);

        /* A short rest shows less than the guest could do. */
        courtesy.rested_rate = MAX(rate, (rate + 3 * courtesy.rested_rate) / 4);
        courtesy.rest_ends_ns = 0;
    } else if (!courtesy.rest_ends_ns &&
               now_ns - courtesy.since_ns > STINT_NS) {
        if (courtesy_count_requests() - courtesy.requests < LEAST_REQUESTS) {
            courtesy_turn(now_ns);
        } else if (is_done) {
            courtesy_rest(now_ns);
        } else {
            return INT64_MAX;
        }
    }
    return courtesy.rest_ends_ns;
}
