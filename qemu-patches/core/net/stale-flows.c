/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Finds out which of a rewound guest's connections are still in step. */
#include "speculation/core/net/stale-flows.h"

#define FAR_BEHIND (UINT32_C(1) << 30)

typedef enum FlowState {
    FLOW_PROBED,
    FLOW_IN_STEP,
    FLOW_RESET,
} FlowState;

typedef struct StaleFlow {
    FlowKey key;
    FlowState state;
    uint32_t first_seq; /* the guest had sent at least up to here by then */
    Segment last;       /* of the guest */
} StaleFlow;

struct StaleFlows {
    StaleFlowsSend *send;
    GHashTable *young, *old;
};

StaleFlows *stale_flows_new(StaleFlowsSend *send)
{
    StaleFlows *stale = g_new(StaleFlows, 1);

    *stale =
        (StaleFlows){ send, flow_table_new(g_free), flow_table_new(g_free) };
    return stale;
}

void stale_flows_free(StaleFlows *stale)
{
    g_hash_table_destroy(stale->young);
    g_hash_table_destroy(stale->old);
    g_free(stale);
}

static void stale_add(StaleFlows *stale, StaleFlow *flow)
{
    if (g_hash_table_size(stale->young) == STALE_FLOWS_GENERATION) {
        g_hash_table_destroy(stale->old);
        stale->old = stale->young;
        stale->young = flow_table_new(g_free);
    }
    g_hash_table_insert(stale->young, &flow->key, flow);
}

static StaleFlow *stale_find(StaleFlows *stale, const FlowKey *key)
{
    StaleFlow *flow = g_hash_table_lookup(stale->young, key);

    if (!flow &&
        g_hash_table_steal_extended(stale->old, key, NULL, (void **)&flow)) {
        stale_add(stale, flow);
    }
    return flow;
}

StaleVerdict stale_flows_outgoing(StaleFlows *stale, uint64_t nic,
                                  Segment *segment)
{
    FlowKey key = { segment->flow, nic };
    StaleFlow *flow;

    if (segment->flags & SEGMENT_RST) {
        return STALE_PASS;
    }
    flow = stale_find(stale, &key);
    if (!flow) {
        flow = g_new(StaleFlow, 1);
        *flow = (StaleFlow){ .key = key, .first_seq = segment->seq };
        stale_add(stale, flow);
    }
    if (segment->flags & SEGMENT_SYN) {
        flow->state = FLOW_IN_STEP;
    }
    if (flow->state == FLOW_IN_STEP) {
        return STALE_PASS;
    }
    if (flow->state == FLOW_RESET) {
        Segment reset = segment_reset_for(segment);

        stale->send(&key, &reset, true);
        return STALE_DROP;
    }
    flow->last = *segment;
    /* As a keep-alive, which is old and so gets an answer. */
    segment->seq = flow->first_seq - 1;
    segment->flags = SEGMENT_ACK;
    segment->length = 0;
    return STALE_PROBE;
}

/*
 * Linux drops in silence what acknowledges more than it has sent, so the peer
 * would wait for minutes.  A segment that is far too old gets an answer.
 */
static void stale_ask_guest(StaleFlows *stale, const FlowKey *key,
                            Segment segment)
{
    segment.seq -= FAR_BEHIND;
    segment.flags = SEGMENT_ACK;
    segment.length = 0;
    stale->send(key, &segment, true);
}

void stale_flows_incoming(StaleFlows *stale, uint64_t nic,
                          const Segment *segment)
{
    Segment turned = *segment, reset;
    StaleFlow *flow;
    FlowKey key;

    if (segment->flags & (SEGMENT_SYN | SEGMENT_RST) ||
        !(segment->flags & SEGMENT_ACK)) {
        return;
    }
    segment_turn(&turned);
    key = (FlowKey){ turned.flow, nic };
    flow = stale_find(stale, &key);
    if (!flow && segment->length) {
        stale_ask_guest(stale, &key, *segment);
    }
    if (!flow || flow->state != FLOW_PROBED) {
        return;
    }
    if ((int32_t)(segment->ack - flow->first_seq) <= 0 &&
        (int32_t)(segment->seq - flow->last.ack) <= 0) {
        flow->state = FLOW_IN_STEP;
        return;
    }
    flow->state = FLOW_RESET;
    reset = segment_reset_for(&flow->last);
    stale->send(&flow->key, &reset, true);
    reset = segment_reset_for(segment);
    stale->send(&flow->key, &reset, false);
}
