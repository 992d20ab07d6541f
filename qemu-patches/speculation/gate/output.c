/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's one gate. */
#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/base/wait.h"
#include "speculation/features/hints/hints.h"
#include "speculation/features/mounts/mounts.h"
#include "speculation/features/rules/policy.h"
#include "speculation/features/verify/epochs.h"
#include "speculation/gate/input-log.h"
#include "speculation/gate/items.h"
#include "speculation/gate/output-internal.h"
#include "speculation/gate/source.h"

/* How long an exit waits for a receiver that takes nothing. */
#define SHUTDOWN_PATIENCE_MS 1000
/* How far past the limit a guest gets that must run to empty the gate. */
#define PUSH_BACK_SLACK (64 * MiB)

static Gate output_gate;
static FlowGate flows; /* further channels of output_gate */
static QEMUBH *release_bh;
static bool full;
static bool shut_down;

Marks spec_output_committed(void)
{
    return output_gate.committed;
}

static Marks channel_marks(const SpecChannel *channel)
{
    Marks marks = spec_output_take_marks(spec_channel_bypasses(channel));

    /* A held power event stops the vCPUs, and so the agent that would sync. */
    if (channel->kind == SPECULATION_CHANNEL_KIND_EVENT) {
        marks.of[MARK_MOUNT] = 0;
    }
    return marks;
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

static void output_check_limit(void)
{
    uint64_t limit = spec_config->held_limit;
    uint64_t memory =
        spec_items_memory(&output_gate) + flow_gate_memory(&flows);

    /* The gap keeps a slow receiver from stopping the VM for every packet. */
    full = memory >= (full ? limit - limit / 4 : limit);
    spec_wait_set(SPECULATION_WAIT_REASON_HELD_LIMIT,
                  full && (!spec_mounts_need_guest() ||
                           memory >= limit + PUSH_BACK_SLACK));
}

static bool channel_release(SpecChannel *channel, GateItem *item)
{
    if (!spec_mounts_is_lost(item->depends_on.of[MARK_MOUNT]) &&
        !channel->ops->send(channel, spec_item_of(item))) {
        return false;
    }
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
    return !spec_source_current(MARK_EXPLICIT) &&
           gate_is_open(&output_gate, &channel->output, channel_marks(channel));
}

/* A packet's private member is the length of its virtio-net header. */
static void item_show_verifiers(SpecChannel *channel, SpecItem *item,
                                Marks marks)
{
    size_t skip =
        channel->kind == SPECULATION_CHANNEL_KIND_NET ? item->private : 0;

    spec_epochs_note_output(channel, marks, item->data + skip,
                            item->gate.bytes - skip);
}

static void item_await(SpecItem *item, Marks marks)
{
    spec_output_hurry(marks);
    item->gate.depends_on = marks;
    item->since_ms = spec_now_ms();
}

static void output_hold(SpecChannel *channel, SpecItem *item, Marks marks)
{
    item_await(item, marks);
    gate_hold(&output_gate, &channel->output, &item->gate);
}

void spec_output_hold_marked(SpecChannel *channel, SpecItem *item, Marks marks)
{
    item_show_verifiers(channel, item, marks);
    output_hold(channel, item, marks);
    output_check_limit();
}

void spec_output_hold(SpecChannel *channel, SpecItem *item)
{
    spec_output_hold_marked(channel, item, channel_marks(channel));
}

void spec_output_hold_bytes(SpecChannel *channel, const void *buf, size_t len)
{
    Marks marks = channel_marks(channel);
    SpecItem *item =
        spec_items_append(&output_gate, &channel->output, marks, buf, len);

    spec_epochs_note_output(channel, marks, buf, len);
    if (item) {
        output_hold(channel, item, marks);
    }
    output_check_limit();
}

bool spec_output_hold_flow(SpecChannel *channel, const FlowKey *key,
                           SpecItem *item, Marks marks)
{
    SpecChannel *owner = flow_gate_owner(&flows, key) ?: channel;
    bool has_left;

    item_show_verifiers(channel, item, marks);
    item_await(item, marks);
    owner->flow_items++;
    has_left = flow_gate_hold(&flows, key, owner, &item->gate);
    output_check_limit();
    return has_left;
}

bool spec_output_holds_flows(void)
{
    return !flow_gate_is_empty(&flows);
}

SpecItem *spec_output_newest_of_flow(const FlowKey *key)
{
    GateItem *newest = flow_gate_newest(&flows, key);

    return newest ? spec_item_of(newest) : NULL;
}

void spec_output_discard_flow(const FlowKey *key)
{
    flow_gate_discard_flow(&flows, key);
}

void spec_output_retry(void)
{
    qemu_bh_schedule(release_bh);
}

static bool item_may_bypass(SpecChannel *channel, GateItem *item, uint64_t mark)
{
    return channel->ops->may_bypass
               ? channel->ops->may_bypass(channel, spec_item_of(item), mark)
               : spec_policy_decide(channel, NULL, mark) <= VERDICT_ALLOW;
}

/* Frees the items that all the speculations which they depend on now allow. */
static void queue_review(GateChannel *queue, void *channel)
{
    uint64_t now = spec_source_current(MARK_EXPLICIT);

    for (GList *link = queue->items.head; link; link = link->next) {
        GateItem *item = link->data;
        Marks *marks = &item->depends_on;

        if (spec_policy_newest(marks->of[MARK_EXPLICIT])) {
            if (!item_may_bypass(channel, item, marks->of[MARK_EXPLICIT])) {
                return;
            }
            *marks = (Marks){};
        } else if (marks->of[MARK_MOUNT] >
                   output_gate.committed.of[MARK_MOUNT]) {
            /*
             * It is older than the speculations, but no sync counts before they
             * end, and it would hold up what they allow behind it.
             */
            if (!item_may_bypass(channel, item, now)) {
                return;
            }
            marks->of[MARK_MOUNT] = 0;
        }
    }
}

static void output_review(void)
{
    SpecChannel *channel;

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        if (spec_policy_can_allow(channel)) {
            output_foreach_queue(channel, queue_review, channel);
        }
    }
}

void spec_output_release(void)
{
    SpecChannel *channel;
    Marks marks;

    if (shut_down) {
        return;
    }
    if (spec_policy_take_change()) {
        output_review();
    }
    marks = sources_committed();
    spec_mounts_advance(marks);
    marks.of[MARK_MOUNT] = sources_committed().of[MARK_MOUNT];
    output_note_release(marks.of[MARK_EXPLICIT]);
    spec_input_log_advance(marks);
    gate_advance(&output_gate, marks);
    flow_gate_sweep(&flows);
    spec_hints_publish();
    output_check_limit();

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        if (channel->ops->resume) {
            channel->ops->resume(channel);
        }
    }
}

static void output_release_bh(void *opaque)
{
    spec_output_release();
}

void output_discard_since(uint64_t id)
{
    gate_discard(&output_gate, MARK_EXPLICIT, id);
    output_check_limit();
}

void spec_output_shutdown(void)
{
    size_t backlog = SIZE_MAX;

    for (int idle_ms = 0; idle_ms < SHUTDOWN_PATIENCE_MS; idle_ms++) {
        spec_output_release();
        if (output_backlog() < backlog) {
            backlog = output_backlog();
            idle_ms = 0;
        }
        if (!backlog) {
            break;
        }
        g_usleep(1000);
    }
    shut_down = true;
}

bool spec_output_is_shut_down(void)
{
    return shut_down;
}

void spec_output_init(void)
{
    /* Unlike the main context, this one never runs inside a drain. */
    release_bh =
        aio_bh_new(iohandler_get_aio_context(), output_release_bh, NULL);
    flow_gate_init(&flows, &output_gate, &flow_ops);
}
