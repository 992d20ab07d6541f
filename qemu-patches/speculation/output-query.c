/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What the gate holds, and why. */
#include "qemu/osdep.h"
#include "qemu/timer.h"
#include "clock.h"
#include "hints.h"
#include "input-log.h"
#include "items.h"
#include "mounts.h"
#include "output-internal.h"
#include "policy/policy.h"
#include "policy/schema.h"
#include "source.h"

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
    if (marks_cover(spec_output_committed(), oldest->depends_on)) {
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

    output_foreach_queue(channel, held_add, &held);
    return held;
}

size_t output_backlog(void)
{
    SpecChannel *channel;
    size_t bytes = 0;

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        bytes += channel_held(channel).backlog;
    }
    return bytes;
}

static SpeculationChannelInfo *channel_query(SpecChannel *channel)
{
    SpeculationChannelInfo *info = g_new0(SpeculationChannelInfo, 1);
    Held held = channel_held(channel);
    SpecItem *oldest = held.oldest;

    info->name = g_strdup(channel->name);
    info->kind = channel->kind;
    info->allow = channel->allow;
    info->action = verdict_to_schema(channel->verdict);
    info->held_items = held.items;
    info->held_bytes = held.bytes;
    if (oldest) {
        SpeculationSourceList **tail = &info->waits_for;

        info->held_ms = spec_now_ms() - oldest->since_ms;
        for (int id = 0; id < MARK_SOURCES; id++) {
            if (oldest->gate.depends_on.of[id] >
                spec_output_committed().of[id]) {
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

    info->held_bytes = output_held_bytes();
    info->input_bytes = spec_input_log_bytes();
    info->policy = spec_policy_query();
    info->hints = spec_hints_query();
    info->mounts = spec_mounts_query();
    QTAILQ_FOREACH(channel, &spec_channels, next) {
        if (channel->ops->send) {
            QAPI_LIST_APPEND(channel_tail, channel_query(channel));
        }
    }
    for (int id = 0; id < MARK_SOURCES; id++) {
        SpeculationMarkInfo *mark = g_new(SpeculationMarkInfo, 1);

        mark->source = (SpeculationSource)id;
        mark->current = spec_source_current(id);
        mark->committed = spec_output_committed().of[id];
        QAPI_LIST_APPEND(mark_tail, mark);
    }
}
