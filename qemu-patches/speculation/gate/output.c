/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The queues of the VM's one gate. */
#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/base/wait.h"
#include "speculation/gate/internal.h"

/* How far past the limit a guest gets that must run to empty the gate. */
#define PUSH_BACK_SLACK (64 * MiB)
/* A channel sends so many items at once, and then the VM has a turn. */
#define SLICE_ITEMS 1024
#define SLICE_GAP_US 200

static Gate output_gate;
static FlowGate flows; /* further channels of output_gate */
static QEMUBH *release_bh;
static QEMUTimer slice_timer;
static bool advancing;
static bool full;

Marks spec_output_committed(void)
{
    return output_gate.committed;
}

static Marks channel_marks(const SpecChannel *channel)
{
    Marks marks = spec_output_marks();

    /* A held power event stops the vCPUs, so it cannot wait for the guest. */
    if (channel->kind == SPECULATION_CHANNEL_KIND_EVENT) {
        return sources_without_guest(marks);
    }
    return spec_channel_bypasses(channel) ? (Marks){} : marks;
}

bool spec_output_is_empty(void)
{
    return !output_gate.items;
}

size_t output_held_bytes(void)
{
    return output_gate.bytes;
}

bool spec_output_is_full(void)
{
    return full;
}

bool spec_output_pushes_back(void)
{
    return full && sources_need_guest();
}

static void output_check_limit(void)
{
    uint64_t limit = spec_config->held_limit;
    uint64_t memory =
        spec_items_memory(&output_gate) + flow_gate_memory(&flows);

    /* The gap keeps a slow receiver from stopping the VM for every packet. */
    full = memory >= (full ? limit - limit / 4 : limit);
    spec_wait_set(
        SPECULATION_WAIT_REASON_HELD_LIMIT,
        full && (!sources_need_guest() || memory >= limit + PUSH_BACK_SLACK));
}

static bool channel_release(SpecChannel *channel, GateItem *item)
{
    if (channel->sent_in_slice == SLICE_ITEMS) {
        return false;
    }
    if (!sources_have_lost(item->depends_on) &&
        !channel->ops->send(channel, spec_item_of(item))) {
        return false;
    }
    channel->sent_in_slice += advancing;
    spec_item_free(channel, item);
    return true;
}

static bool output_release(GateChannel *output, GateItem *item)
{
    return channel_release(container_of(output, SpecChannel, output), item);
}

static void output_discard(GateChannel *output, GateItem *item)
{
    spec_item_free(container_of(output, SpecChannel, output), item);
}

static const GateChannelOps output_ops = {
    .release = output_release,
    .discard = output_discard,
};

static bool flow_release(GateChannel *queue, GateItem *item)
{
    SpecChannel *channel = container_of(queue, FlowQueue, channel)->owner;
    bool released = channel_release(channel, item);

    channel->flow_items -= released;
    return released;
}

static void flow_discard(GateChannel *queue, GateItem *item)
{
    SpecChannel *channel = container_of(queue, FlowQueue, channel)->owner;

    channel->flow_items--;
    spec_item_free(channel, item);
}

static const GateChannelOps flow_ops = {
    .release = flow_release,
    .discard = flow_discard,
};

void output_add_channel(SpecChannel *channel)
{
    gate_channel_init(&channel->output, &output_ops);
}

void output_remove_channel(SpecChannel *channel)
{
    gate_channel_remove(&output_gate, &channel->output);
    flow_gate_discard_owner(&flows, channel);
}

void output_foreach_queue(SpecChannel *channel,
                          void (*visit)(GateChannel *queue, void *opaque),
                          void *opaque)
{
    visit(&channel->output, opaque);
    if (channel->flow_items) {
        flow_gate_foreach(&flows, channel, visit, opaque);
    }
}

bool spec_output_is_open(SpecChannel *channel)
{
    /* A direct write may be cut short, and a rollback cannot resume it. */
    if (spec_source_current(MARK_EXPLICIT) ||
        !gate_is_open(&output_gate, &channel->output, channel_marks(channel))) {
        return false;
    }
    sources_note_output();
    return true;
}

static void item_await(SpecItem *item, Marks marks)
{
    spec_output_hurry(marks);
    item->gate.depends_on = marks;
    item->since_ms = spec_now_ms();
}

bool spec_output_hold_routed(SpecChannel *channel, const FlowKey *flow,
                             SpecItem *item, Marks marks)
{
    size_t skip =
        channel->kind == SPECULATION_CHANNEL_KIND_NET ? item->private : 0;
    bool has_left = false;

    sources_note_output();
    GATE_NOTIFY(output, channel, marks, item->data + skip,
                item->gate.bytes - skip);
    item_await(item, marks);
    if (flow) {
        SpecChannel *owner = flow_gate_owner(&flows, flow) ?: channel;

        owner->flow_items++;
        has_left = flow_gate_hold(&flows, flow, owner, &item->gate);
    } else {
        gate_hold(&output_gate, &channel->output, &item->gate);
    }
    output_check_limit();
    return has_left;
}

void spec_output_hold(SpecChannel *channel, SpecItem *item)
{
    spec_output_hold_routed(channel, NULL, item, channel_marks(channel));
}

void spec_output_hold_bytes(SpecChannel *channel, const void *buf, size_t len)
{
    Marks marks = channel_marks(channel);
    SpecItem *item =
        spec_items_append(&output_gate, &channel->output, marks, buf, len);

    sources_note_output();
    GATE_NOTIFY(output, channel, marks, buf, len);
    if (item) {
        item_await(item, marks);
        gate_hold(&output_gate, &channel->output, &item->gate);
    }
    output_check_limit();
}

const FlowGate *spec_output_flows(void)
{
    return &flows;
}

void spec_output_discard_flow(const FlowKey *key)
{
    flow_gate_discard_flow(&flows, key);
}

void spec_output_retry(void)
{
    qemu_bh_schedule(release_bh);
}

typedef struct Review {
    SpecChannel *channel;
    SpecMayBypass *may_bypass;
} Review;

static void queue_review(GateChannel *queue, void *opaque)
{
    uint64_t now = spec_source_current(MARK_EXPLICIT);
    uint64_t closed = sources_committed(MARK_EXPLICIT);
    Review *review = opaque;

    for (GList *link = queue->items.head; link; link = link->next) {
        SpecItem *item = spec_item_of(link->data);
        Marks *marks = &item->gate.depends_on;
        uint64_t mark = marks->of[MARK_EXPLICIT];

        if (mark > closed) {
            if (!review->may_bypass(review->channel, item, mark)) {
                return;
            }
            *marks = (Marks){};
        } else if (sources_wait_for_guest(*marks)) {
            /*
             * It is older than the speculations, but cannot leave before they
             * end, and would hold up what they allow behind it.
             */
            if (!review->may_bypass(review->channel, item, now)) {
                return;
            }
            *marks = sources_without_guest(*marks);
        }
    }
}

void spec_output_review(SpecChannel *channel, SpecMayBypass *may_bypass)
{
    output_foreach_queue(channel, queue_review,
                         &(Review){ channel, may_bypass });
}

void output_advance(Marks committed)
{
    SpecChannel *channel;

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        channel->sent_in_slice = 0;
    }
    advancing = true;
    gate_advance(&output_gate, committed);
    advancing = false;
    if (output_was_cut_short()) {
        timer_mod(&slice_timer,
                  qemu_clock_get_us(QEMU_CLOCK_REALTIME) + SLICE_GAP_US);
    }
    flow_gate_sweep(&flows);
    output_check_limit();
}

bool output_was_cut_short(void)
{
    SpecChannel *channel;

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        if (channel->sent_in_slice == SLICE_ITEMS) {
            return true;
        }
    }
    return false;
}

void output_discard_since(uint64_t id)
{
    gate_discard(&output_gate, MARK_EXPLICIT, id);
    output_check_limit();
}

static void output_next_slice(void *opaque)
{
    spec_output_retry();
}

void output_init(QEMUBH *release)
{
    release_bh = release;
    timer_init_us(&slice_timer, QEMU_CLOCK_REALTIME, output_next_slice, NULL);
    flow_gate_init(&flows, &output_gate, &flow_ops);
}
