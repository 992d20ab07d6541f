/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A channel of the gate for each flow that has something held. */
#include "speculation/core/gate/flow-gate.h"

#include <string.h>
#include <xxhash.h>

G_STATIC_ASSERT(sizeof(FlowKey) == sizeof(struct specvm_flow) + 8);

static uint64_t hash_seed;

static guint flow_hash(gconstpointer key)
{
    return XXH3_64bits_withSeed(key, sizeof(FlowKey), hash_seed);
}

static gboolean flow_equal(gconstpointer a, gconstpointer b)
{
    return !memcmp(a, b, sizeof(FlowKey));
}

GHashTable *flow_table_new(GDestroyNotify free_value)
{
    while (!hash_seed) {
        hash_seed = (uint64_t)g_random_int() << 32 | g_random_int();
    }
    return g_hash_table_new_full(flow_hash, flow_equal, NULL, free_value);
}

void flow_gate_init(FlowGate *flows, Gate *gate, const GateChannelOps *ops)
{
    *flows = (FlowGate){ gate, ops, flow_table_new(g_free) };
}

bool flow_gate_is_empty(const FlowGate *flows)
{
    return !g_hash_table_size(flows->queues);
}

size_t flow_gate_memory(const FlowGate *flows)
{
    return g_hash_table_size(flows->queues) * (sizeof(FlowQueue) + 48);
}

void *flow_gate_owner(const FlowGate *flows, const FlowKey *key)
{
    FlowQueue *queue = g_hash_table_lookup(flows->queues, key);

    return queue ? queue->owner : NULL;
}

GateItem *flow_gate_newest(const FlowGate *flows, const FlowKey *key)
{
    FlowQueue *queue = g_hash_table_lookup(flows->queues, key);

    return queue ? gate_newest(&queue->channel) : NULL;
}

static void flow_gate_remove(FlowGate *flows, FlowQueue *queue)
{
    gate_channel_remove(flows->gate, &queue->channel);
    g_hash_table_remove(flows->queues, &queue->key);
}

bool flow_gate_hold(FlowGate *flows, const FlowKey *key, void *owner,
                    GateItem *item)
{
    FlowQueue *queue = g_hash_table_lookup(flows->queues, key);
    bool is_new = !queue;
    bool has_left;

    if (is_new) {
        queue = g_new(FlowQueue, 1);
        gate_channel_init(&queue->channel, flows->ops);
        queue->key = *key;
        queue->owner = owner;
        g_hash_table_insert(flows->queues, &queue->key, queue);
    }
    gate_hold(flows->gate, &queue->channel, item);
    has_left = !queue->channel.items.length;

    /* The gate may be in the middle of releasing an older queue. */
    if (is_new && has_left) {
        flow_gate_remove(flows, queue);
    }
    return has_left;
}

static void flow_gate_remove_if(FlowGate *flows,
                                bool (*wanted)(FlowQueue *queue, void *opaque),
                                void *opaque)
{
    GHashTableIter iter;
    gpointer value;

    g_hash_table_iter_init(&iter, flows->queues);
    while (g_hash_table_iter_next(&iter, NULL, &value)) {
        FlowQueue *queue = value;

        if (!wanted || wanted(queue, opaque)) {
            gate_channel_remove(flows->gate, &queue->channel);
            g_hash_table_iter_remove(&iter);
        }
    }
}

static bool flow_is_empty(FlowQueue *queue, void *opaque)
{
    return !queue->channel.items.length;
}

static bool flow_is_owned_by(FlowQueue *queue, void *owner)
{
    return queue->owner == owner;
}

void flow_gate_destroy(FlowGate *flows)
{
    flow_gate_remove_if(flows, NULL, NULL);
    g_hash_table_destroy(flows->queues);
}

void flow_gate_sweep(FlowGate *flows)
{
    flow_gate_remove_if(flows, flow_is_empty, NULL);
}

void flow_gate_discard_owner(FlowGate *flows, void *owner)
{
    flow_gate_remove_if(flows, flow_is_owned_by, owner);
}

void flow_gate_discard_flow(FlowGate *flows, const FlowKey *key)
{
    FlowQueue *queue = g_hash_table_lookup(flows->queues, key);

    if (queue) {
        flow_gate_remove(flows, queue);
    }
}

void flow_gate_foreach(FlowGate *flows, void *owner,
                       void (*visit)(GateChannel *channel, void *opaque),
                       void *opaque)
{
    GHashTableIter iter;
    gpointer value;

    g_hash_table_iter_init(&iter, flows->queues);
    while (g_hash_table_iter_next(&iter, NULL, &value)) {
        FlowQueue *queue = value;

        if (queue->owner == owner) {
            visit(&queue->channel, opaque);
        }
    }
}
