/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Gives the table of connections that run ahead its clock and its NICs. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "speculation/features/hints/hints.h"
#include "speculation/features/replica/replica.h"
#include "speculation/features/rules/connections.h"
#include "speculation/gate/output.h"

/* Resets that are owed at about the same time share a pass over the table. */
#define WAKE_MS 1

static EarlyFlows early;
static QEMUTimer *tick;

EarlyFlows *spec_connections(void)
{
    return &early;
}

int64_t spec_connections_now_ms(void)
{
    return qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL);
}

static void connections_tick(void *opaque)
{
    int64_t next_ms;

    /* The resets would be dropped, and there are only so many. */
    if (spec_replica_may_run_elsewhere()) {
        return;
    }
    next_ms = early_flows_tick(&early, spec_output_committed(),
                               spec_connections_now_ms());
    if (next_ms != INT64_MAX) {
        timer_mod_anticipate(tick, next_ms);
    }
}

void spec_connections_wake(void)
{
    timer_mod_anticipate(tick, spec_connections_now_ms() + WAKE_MS);
}

static void connections_send(const FlowKey *key, const Segment *segment,
                             bool to_guest)
{
    uint8_t frame[SEGMENT_MAX_BUILT_BYTES];
    size_t size = segment_build(segment, frame);

    if (to_guest) {
        spec_net_give_guest(key->nic, frame, size);
    } else {
        spec_net_give_peer(key->nic, frame, size);
    }
}

/* Only the hint device's state has room for the table. */
bool spec_connections_can_migrate(Error **errp)
{
    if (!spec_hints_have_device() && early_flows_owe_resets(&early)) {
        error_setg(errp, "Cannot migrate, save or load the VM: a rollback has "
                         "left connections to reset. Let it run for a moment");
        return false;
    }
    return true;
}

void spec_connections_init(void)
{
    static const EarlyFlowsOps ops = {
        .send = connections_send,
        .doomed = spec_output_discard_flow,
        .wake = spec_connections_wake,
    };

    early_flows_init(&early, &ops);
    tick = timer_new_ms(QEMU_CLOCK_VIRTUAL, connections_tick, NULL);
}
