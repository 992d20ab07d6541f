/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Holds items until the speculations that they depend on have committed. */
#include "speculation/core/gate/gate.h"

void gate_channel_init(GateChannel *channel, const GateChannelOps *ops)
{
    *channel = (GateChannel){ .ops = ops, .active_link.data = channel };
}

GateItem *gate_oldest(GateChannel *channel)
{
    return g_queue_peek_head(&channel->items);
}

GateItem *gate_newest(GateChannel *channel)
{
    return g_queue_peek_tail(&channel->items);
}

static void gate_count(Gate *gate, GateChannel *channel, const GateItem *item)
{
    gate->items++;
    gate->bytes += item->bytes;
    channel->bytes += item->bytes;
}

static void gate_unlink(Gate *gate, GateChannel *channel, GateItem *item)
{
    g_queue_unlink(&channel->items, &item->link);
    gate->items--;
    gate->bytes -= item->bytes;
    channel->bytes -= item->bytes;
}

static void gate_deactivate(Gate *gate, GateChannel *channel)
{
    if (channel->active) {
        g_queue_unlink(&gate->active, &channel->active_link);
        channel->active = false;
    }
}

static void gate_discard_from(Gate *gate, GateChannel *channel,
                              MarkSource source, uint64_t mark)
{
    GateItem *item;

    while ((item = gate_newest(channel)) &&
           item->depends_on.of[source] >= mark) {
        gate_unlink(gate, channel, item);
        channel->ops->discard(channel, item);
    }
}

void gate_channel_remove(Gate *gate, GateChannel *channel)
{
    gate_discard_from(gate, channel, MARK_EXPLICIT, 0);
    gate_deactivate(gate, channel);
}

bool gate_is_open(const Gate *gate, const GateChannel *channel, Marks marks)
{
    return !channel->items.length && !channel->releasing &&
           marks_cover(gate->committed, marks);
}

static void gate_retry(Gate *gate, GateChannel *channel)
{
    GateItem *item;

    /* A receiver's callback may produce more; the loop below gets to it. */
    if (channel->releasing) {
        return;
    }
    channel->releasing = true;
    while ((item = gate_oldest(channel)) &&
           marks_cover(gate->committed, item->depends_on)) {
        gate_unlink(gate, channel, item);
        if (!channel->ops->release(channel, item)) {
            g_queue_push_head_link(&channel->items, &item->link);
            gate_count(gate, channel, item);
            break;
        }
    }
    channel->releasing = false;
}

void gate_hold(Gate *gate, GateChannel *channel, GateItem *item)
{
    GateItem *before = gate_newest(channel);

    /* gate_discard() would not get past an item without this mark. */
    if (before && !item->depends_on.of[MARK_EXPLICIT] &&
        before->depends_on.of[MARK_EXPLICIT] >
            gate->committed.of[MARK_EXPLICIT]) {
        item->depends_on.of[MARK_EXPLICIT] =
            before->depends_on.of[MARK_EXPLICIT];
    }
    item->link = (GList){ .data = item };
    g_queue_push_tail_link(&channel->items, &item->link);
    gate_count(gate, channel, item);
    if (!channel->active) {
        g_queue_push_tail_link(&gate->active, &channel->active_link);
        channel->active = true;
    }
    if (!before) {
        gate_retry(gate, channel);
    }
}

void gate_grow(Gate *gate, GateChannel *channel, GateItem *item, size_t bytes)
{
    item->bytes += bytes;
    channel->bytes += bytes;
    gate->bytes += bytes;
}

void gate_advance(Gate *gate, Marks committed)
{
    GList *link, *next;

    for (int source = 0; source < MARK_SOURCES; source++) {
        gate->committed.of[source] =
            MAX(gate->committed.of[source], committed.of[source]);
    }
    for (link = gate->active.head; link; link = link->next) {
        gate_retry(gate, link->data);
    }
    for (link = gate->active.head; link; link = next) {
        GateChannel *channel = link->data;

        next = link->next;
        if (!channel->items.length && !channel->releasing) {
            gate_deactivate(gate, channel);
        }
    }
}

void gate_discard(Gate *gate, MarkSource source, uint64_t mark)
{
    g_assert(mark > gate->committed.of[source]);
    for (GList *link = gate->active.head; link; link = link->next) {
        gate_discard_from(gate, link->data, source, mark);
    }
}
