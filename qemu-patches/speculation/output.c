/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's one gate, with its sources and channels. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "qemu/stats64.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "config.h"
#include "hints.h"
#include "input-log.h"
#include "items.h"
#include "mounts.h"
#include "output.h"
#include "source.h"
#include "wait.h"

/* How long an exit waits for a receiver that takes nothing. */
#define SHUTDOWN_PATIENCE_MS 1000
/* How far past the limit a guest gets that must run to empty the gate. */
#define PUSH_BACK_SLACK (64 * MiB)

QEMU_BUILD_BUG_ON((int)MARK_EXPLICIT != SPECULATION_SOURCE_EXPLICIT ||
                  (int)MARK_DISK != SPECULATION_SOURCE_DISK ||
                  (int)MARK_REPLICA != SPECULATION_SOURCE_REPLICA ||
                  (int)MARK_MOUNT != SPECULATION_SOURCE_MOUNT);

static Gate output_gate;
static FlowGate flows; /* further channels of output_gate */
static const SpecSource *sources[MARK_SOURCES];
static Stat64 committed[MARK_SOURCES]; /* any thread; the gates follow */
static QEMUBH *release_bh;
static QTAILQ_HEAD(, SpecChannel) channels = QTAILQ_HEAD_INITIALIZER(channels);
static GHashTable *allowed_names_seen;
static bool full;
static bool shut_down;

void spec_source_register(MarkSource id, const SpecSource *source)
{
    sources[id] = source;
}

void spec_source_committed(MarkSource id, uint64_t mark)
{
    stat64_max(&committed[id], mark);
    qemu_bh_schedule(release_bh);
}

uint64_t spec_source_current(MarkSource id)
{
    return sources[id] ? sources[id]->current() : 0;
}

Marks spec_output_marks(void)
{
    Marks marks;

    for (int id = 0; id < MARK_SOURCES; id++) {
        marks.of[id] = spec_source_current(id);
    }
    return marks;
}

Marks spec_output_committed(void)
{
    return output_gate.committed;
}

static bool channel_bypasses(const SpecChannel *channel)
{
    return channel->allow && spec_source_current(MARK_EXPLICIT);
}

static void sources_note_output(void)
{
    for (int id = 0; id < MARK_SOURCES; id++) {
        if (sources[id] && sources[id]->note_output) {
            sources[id]->note_output();
        }
    }
}

Marks spec_channel_marks(const SpecChannel *channel)
{
    Marks marks = channel_bypasses(channel) ? (Marks){} : spec_output_marks();

    sources_note_output();
    /* A held power event stops the vCPUs, and so the agent that would sync. */
    if (channel->kind == SPECULATION_CHANNEL_KIND_EVENT) {
        marks.of[MARK_MOUNT] = 0;
    }
    return marks;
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

static bool name_is_allowed(const char *name)
{
    for (strList *allow = spec_config->allow; allow; allow = allow->next) {
        if (!g_strcmp0(allow->value, name)) {
            g_hash_table_add(allowed_names_seen, allow->value);
            return true;
        }
    }
    return false;
}

void spec_channel_add(SpecChannel *channel, const SpecChannelOps *ops,
                      SpeculationChannelKind kind, const char *name,
                      const char *alias)
{
    channel->ops = ops;
    channel->kind = kind;
    channel->name = g_strdup(name);
    if (kind != SPECULATION_CHANNEL_KIND_EVENT) {
        channel->allow = name_is_allowed(name);
        channel->allow |= name_is_allowed(alias);
    }
    gate_channel_init(&channel->output, &output_ops);
    spec_input_log_add(channel);
    QTAILQ_INSERT_TAIL(&channels, channel, next);
}

void spec_channel_remove(SpecChannel *channel)
{
    QTAILQ_REMOVE(&channels, channel, next);
    gate_channel_remove(&output_gate, &channel->output);
    flow_gate_discard_owner(&flows, channel);
    spec_input_log_remove(channel);
    g_free(channel->name);
    spec_output_retry();
}

bool spec_channels_check_allowed(Error **errp)
{
    for (strList *allow = spec_config->allow; allow; allow = allow->next) {
        if (!g_hash_table_contains(allowed_names_seen, allow->value)) {
            error_setg(errp,
                       "speculation: allow=%s names no channel of the guest. "
                       "Give the id of a chardev or netdev that a device uses, "
                       "'display' or 'sound'",
                       allow->value);
            return false;
        }
    }
    return true;
}

bool spec_output_is_open(SpecChannel *channel)
{
    /* A direct write may be cut short, and a rollback cannot resume it. */
    return !spec_source_current(MARK_EXPLICIT) &&
           gate_is_open(&output_gate, &channel->output,
                        spec_channel_marks(channel));
}

void spec_output_hurry(Marks marks)
{
    for (int id = 0; id < MARK_SOURCES; id++) {
        if (marks.of[id] > output_gate.committed.of[id] && sources[id]->hurry) {
            sources[id]->hurry(marks.of[id]);
        }
    }
}

static void item_await(SpecItem *item, Marks marks)
{
    spec_output_hurry(marks);
    item->gate.depends_on = marks;
    item->since_ms = qemu_clock_get_ms(QEMU_CLOCK_REALTIME);
}

static void output_hold(SpecChannel *channel, SpecItem *item, Marks marks)
{
    item_await(item, marks);
    gate_hold(&output_gate, &channel->output, &item->gate);
}

void spec_output_hold(SpecChannel *channel, SpecItem *item)
{
    output_hold(channel, item, spec_channel_marks(channel));
    output_check_limit();
}

void spec_output_hold_bytes(SpecChannel *channel, const void *buf, size_t len)
{
    Marks marks = spec_channel_marks(channel);
    SpecItem *item =
        spec_items_append(&output_gate, &channel->output, marks, buf, len);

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

bool spec_output_holds_flow(const FlowKey *key)
{
    return flow_gate_owner(&flows, key);
}

void spec_output_discard_flow(const FlowKey *key)
{
    flow_gate_discard_flow(&flows, key);
}

void spec_output_retry(void)
{
    qemu_bh_schedule(release_bh);
}

void spec_output_release(void)
{
    SpecChannel *channel;
    Marks marks;

    if (shut_down) {
        return;
    }
    for (int id = 0; id < MARK_SOURCES; id++) {
        marks.of[id] = stat64_get(&committed[id]);
    }
    spec_mounts_advance(marks);
    marks.of[MARK_MOUNT] = stat64_get(&committed[MARK_MOUNT]);
    spec_input_log_advance(marks);
    gate_advance(&output_gate, marks);
    flow_gate_sweep(&flows);
    spec_hints_publish();
    output_check_limit();

    QTAILQ_FOREACH(channel, &channels, next) {
        if (channel->ops->resume) {
            channel->ops->resume(channel);
        }
    }
}

static void output_release_bh(void *opaque)
{
    spec_output_release();
}

void spec_channels_settle(void)
{
    SpecChannel *channel;

    QTAILQ_FOREACH(channel, &channels, next) {
        if (channel->ops->settle) {
            channel->ops->settle(channel);
        }
    }
}

void spec_channels_roll_back(uint64_t id, SpeculationInput input)
{
    SpecChannel *channel;

    spec_hints_roll_back(id);
    spec_mounts_roll_back(id);
    gate_discard(&output_gate, MARK_EXPLICIT, id);
    output_check_limit();
    spec_input_log_roll_back(id, input == SPECULATION_INPUT_REPLAY);

    QTAILQ_FOREACH(channel, &channels, next) {
        if (channel->ops->rolled_back) {
            channel->ops->rolled_back(
                channel, input == SPECULATION_INPUT_DROP && !channel->allow);
        }
    }
}

typedef struct Held {
    size_t items;
    size_t bytes;
    size_t backlog; /* in queues whose oldest waits only for its receiver */
    SpecItem *oldest;
} Held;

static void held_add(GateChannel *queue, void *opaque)
{
    GateItem *oldest = gate_oldest(queue);
    Held *held = opaque;

    if (!oldest) {
        return;
    }
    held->items += queue->items.length;
    held->bytes += queue->bytes;
    if (marks_cover(output_gate.committed, oldest->depends_on)) {
        held->backlog += queue->bytes;
    }
    if (!held->oldest ||
        spec_item_of(oldest)->since_ms < held->oldest->since_ms) {
        held->oldest = spec_item_of(oldest);
    }
}

static Held channel_held(SpecChannel *channel)
{
    Held held = {};

    held_add(&channel->output, &held);
    flow_gate_foreach(&flows, channel, held_add, &held);
    return held;
}

static size_t output_backlog(void)
{
    SpecChannel *channel;
    size_t bytes = 0;

    QTAILQ_FOREACH(channel, &channels, next) {
        bytes += channel_held(channel).backlog;
    }
    return bytes;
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

static SpeculationChannelInfo *channel_query(SpecChannel *channel)
{
    SpeculationChannelInfo *info = g_new0(SpeculationChannelInfo, 1);
    Held held = channel_held(channel);
    SpecItem *oldest = held.oldest;

    info->name = g_strdup(channel->name);
    info->kind = channel->kind;
    info->allow = channel->allow;
    info->held_items = held.items;
    info->held_bytes = held.bytes;
    if (oldest) {
        SpeculationSourceList **tail = &info->waits_for;

        info->held_ms =
            qemu_clock_get_ms(QEMU_CLOCK_REALTIME) - oldest->since_ms;
        for (int id = 0; id < MARK_SOURCES; id++) {
            if (oldest->gate.depends_on.of[id] > output_gate.committed.of[id]) {
                QAPI_LIST_APPEND(tail, (SpeculationSource)id);
            }
        }
    }
    return info;
}

void spec_output_query(SpeculationInfo *info)
{
    SpeculationChannelInfoList **channel_tail = &info->channels;
    SpeculationMarkInfoList **mark_tail = &info->marks;
    SpecChannel *channel;

    info->held_bytes = output_gate.bytes;
    info->input_bytes = spec_input_log_bytes();
    info->hints = spec_hints_query();
    info->mounts = spec_mounts_query();
    QTAILQ_FOREACH(channel, &channels, next) {
        if (channel->ops->send) {
            QAPI_LIST_APPEND(channel_tail, channel_query(channel));
        }
    }
    for (int id = 0; id < MARK_SOURCES; id++) {
        SpeculationMarkInfo *mark = g_new(SpeculationMarkInfo, 1);

        mark->source = (SpeculationSource)id;
        mark->current = spec_source_current(id);
        mark->committed = output_gate.committed.of[id];
        QAPI_LIST_APPEND(mark_tail, mark);
    }
}

void spec_output_init(void)
{
    /* Unlike the main context, this one never runs inside a drain. */
    release_bh =
        aio_bh_new(iohandler_get_aio_context(), output_release_bh, NULL);
    flow_gate_init(&flows, &output_gate, &flow_ops);
    allowed_names_seen = g_hash_table_new(g_str_hash, g_str_equal);
}
