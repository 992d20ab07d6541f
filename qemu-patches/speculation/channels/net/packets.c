/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's one classifier, with its clock, its gate and its resets. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/iov.h"
#include "qemu/timer.h"
#include "speculation/base/participants.h"
#include "speculation/channels/net/nic.h"
#include "speculation/channels/net/packets.h"
#include "speculation/gate/output.h"
#include "speculation/timeline/open.h"

/* Of input: the headers, and a DNS answer that has come in one piece. */
#define INPUT_BYTES 4608
/* Resets that are owed at about the same time share a pass over the table. */
#define WAKE_MS 1

Classifier spec_classifier;

static Standby (*ask_standby)(void);
static QEMUTimer *tick;

void spec_packets_follow_standby(Standby (*standby)(void))
{
    ask_standby = standby;
}

Standby spec_packets_standby(void)
{
    return ask_standby ? ask_standby() : STANDBY_NONE;
}

/* Our copy: the guest could change its own after we have looked. */
Frame spec_packets_frame(const SpecItem *item)
{
    return (Frame){ item->data + item->private,
                    item->gate.bytes - item->private };
}

static Frame packets_held_frame(GateItem *held)
{
    return spec_packets_frame(spec_item_of(held));
}

void spec_packets_hold(SpecChannel *channel, const Nic *nic, SpecItem *item)
{
    Route route;
    bool has_left;

    classify_output(&spec_classifier, nic, spec_packets_frame(item),
                    spec_output_marks(), spec_open_has_undecided(), &route);
    if (route.queue == ROUTE_DROP) {
        g_free(item);
        return;
    }
    has_left = spec_output_hold_routed(
        channel, route.queue == ROUTE_FLOW ? &route.key : NULL, item,
        route.marks);
    classify_note_held(&spec_classifier, &route, has_left);
}

/* Not inlined: QEMU's build zeroes a function's buffers on entry. */
static bool __attribute__((noinline))
packets_classify_input(const Nic *nic, const struct iovec *iov, int iovcnt,
                       size_t offset)
{
    uint8_t bytes[INPUT_BYTES];
    size_t size = iov_to_buf(iov, iovcnt, offset, bytes, sizeof(bytes));

    return classify_input(&spec_classifier, nic, (Frame){ bytes, size });
}

bool spec_packets_received(const Nic *nic, const struct iovec *iov, int iovcnt,
                           size_t offset)
{
    return !classify_needs_input(&spec_classifier, nic) ||
           packets_classify_input(nic, iov, iovcnt, offset);
}

static int64_t packets_now_ms(void)
{
    return qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL);
}

static void packets_tick(void *opaque)
{
    int64_t next_ms;

    /* The resets would be dropped, and there are only so many. */
    if (spec_packets_standby() == STANDBY_MAY_RUN) {
        return;
    }
    next_ms = early_flows_tick(&spec_classifier.early, spec_output_committed(),
                               packets_now_ms());
    if (next_ms != INT64_MAX) {
        timer_mod_anticipate(tick, next_ms);
    }
}

static void packets_wake(void)
{
    timer_mod_anticipate(tick, packets_now_ms() + WAKE_MS);
}

void spec_packets_resume(void)
{
    spec_output_retry();
    packets_wake();
}

static void packets_send(const FlowKey *key, const Segment *segment,
                         bool to_guest)
{
    spec_net_give(key->nic, segment, to_guest);
}

static void packets_learnt(void)
{
    spec_classifier.policy->has_changed = true;
    spec_output_retry();
}

/* Only the state of the device that gives hints has room for the table. */
bool spec_packets_can_migrate(Error **errp)
{
    if (!spec_classifier.hints &&
        early_flows_owe_resets(&spec_classifier.early)) {
        error_setg(errp, "Cannot migrate, save or load the VM: a rollback has "
                         "left connections to reset. Let it run for a moment");
        return false;
    }
    return true;
}

/* Before the gate hands back input, of which doomed connections get none. */
static void packets_roll_back(const SpecRollback *rollback)
{
    early_flows_roll_back(&spec_classifier.early, rollback->id);
}

void spec_packets_init(void)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_BEFORE_GATE,
        .roll_back = packets_roll_back,
    };
    static const ClassifierOps ops = {
        .now_ms = packets_now_ms,
        .standby = spec_packets_standby,
        .frame_of = packets_held_frame,
        .learnt = packets_learnt,
    };
    static const EarlyFlowsOps early_ops = {
        .send = packets_send,
        .doomed = spec_output_discard_flow,
        .wake = packets_wake,
    };

    spec_classifier.ops = &ops;
    spec_classifier.held = spec_output_flows();
    early_flows_init(&spec_classifier.early, &early_ops);
    tick = timer_new_ms(QEMU_CLOCK_VIRTUAL, packets_tick, NULL);
    spec_participant_add(&participant);
}
