/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A channel of the gate for each flow that has something held.  Order holds
 * within a flow, and flows overtake each other.
 */
#ifndef SPECULATION_CORE_GATE_FLOW_GATE_H
#define SPECULATION_CORE_GATE_FLOW_GATE_H

#include "speculation/core/gate/gate.h"
#include "speculation/core/specvm-abi.h"

/* Has no padding, so it is compared as bytes. */
typedef struct FlowKey {
    struct specvm_flow flow;
    uint64_t nic; /* the same for all queues of a NIC, and on a standby */
} FlowKey;

/* A GHashTable from FlowKey, which peers cannot crowd into one chain. */
GHashTable *flow_table_new(GDestroyNotify free_value);

typedef struct FlowQueue {
    GateChannel channel;
    FlowKey key;
    void *owner; /* of its first item, whose way out the others share */
} FlowQueue;

typedef struct FlowGate {
    Gate *gate;
    const GateChannelOps *ops; /* their channel is that of a FlowQueue */
    GHashTable *queues;
} FlowGate;

void flow_gate_init(FlowGate *flows, Gate *gate, const GateChannelOps *ops);

/* Discards what is held. */
void flow_gate_destroy(FlowGate *flows);

bool flow_gate_is_empty(const FlowGate *flows);

/* What the queues cost besides their items, about. */
size_t flow_gate_memory(const FlowGate *flows);

/* NULL if the flow has no queue. */
void *flow_gate_owner(const FlowGate *flows, const FlowKey *key);

/* NULL if the flow has nothing held. */
GateItem *flow_gate_newest(const FlowGate *flows, const FlowKey *key);

/* As gate_hold().  Returns whether @item has left at once. */
bool flow_gate_hold(FlowGate *flows, const FlowKey *key, void *owner,
                    GateItem *item);

/* None of the following may be called from a channel's operations. */

/* Forgets the flows that have nothing held.  Call after the gate has moved. */
void flow_gate_sweep(FlowGate *flows);

void flow_gate_discard_flow(FlowGate *flows, const FlowKey *key);
void flow_gate_discard_owner(FlowGate *flows, void *owner);

/* Visits the channel of each flow of @owner. */
void flow_gate_foreach(FlowGate *flows, void *owner,
                       void (*visit)(GateChannel *channel, void *opaque),
                       void *opaque);

#endif
