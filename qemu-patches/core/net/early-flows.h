/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Connections that may run ahead of an explicit speculation or a standby, by a
 * hint or by a rule.
 *
 * When the VM goes back, the peer of such a connection has bytes that the guest
 * never sent, and the guest would send others in their place.  So the
 * connection is doomed: none of the guest's segments gets out any more, and
 * both ends are reset.  An end accepts only a reset with the very number that
 * it expects next, which we may not know.  Every segment that it sends names
 * that number, and a probe with an old one makes it send a segment.
 *
 * A connection runs ahead of a standby only once the standby knows of it, so no
 * peer is left waiting after a takeover.
 *
 *   open ---- FIN or RST ----> closed ---- idle ----> forgotten
 *     \---- rollback, takeover ----> doomed ---- the guest's RST ----/
 */
#ifndef SPECULATION_CORE_NET_EARLY_FLOWS_H
#define SPECULATION_CORE_NET_EARLY_FLOWS_H

#include "speculation/core/gate/flow-gate.h"
#include "speculation/core/net/segment.h"

/* Further connections wait as if they had no hint or rule. */
#define EARLY_FLOWS_MAX 16384
/* A standby forgets a connection that has been silent for so long. */
#define EARLY_FLOWS_IDLE_MS 10000
#define EARLY_FLOWS_MAX_SAVED_BYTES (EARLY_FLOWS_MAX * 128)

typedef struct EarlyFlowsOps {
    /* Only early_flows_tick() sends. */
    void (*send)(const FlowKey *key, const Segment *segment, bool to_guest);

    /* What is held of this flow must never leave. */
    void (*doomed)(const FlowKey *key);

    /* Call early_flows_tick() soon. */
    void (*wake)(void);
} EarlyFlowsOps;

typedef struct EarlyFlows {
    const EarlyFlowsOps *ops;
    GHashTable *flows;
    uint64_t resets; /* connections that were doomed */
    size_t doomed;   /* of those, the ones not yet forgotten */
} EarlyFlows;

/* An outgoing segment. */
typedef struct EarlyRequest {
    FlowKey key;
    const Segment *segment;
    bool past_explicit; /* its service may run ahead of that source */
    bool past_replica;
    Marks vm;
    Marks hinted;
    Marks committed;
    int64_t now_ms;
} EarlyRequest;

/* A segment, either way, of a connection that a rule allows. */
typedef struct EarlyAllowance {
    FlowKey key;
    const Segment *segment; /* input is turned */
    bool is_input;
    uint64_t mark;         /* explicit; that of the segment */
    uint64_t opened_since; /* the guest's SYN must have had this mark or more */
    int64_t now_ms;
} EarlyAllowance;

void early_flows_init(EarlyFlows *early, const EarlyFlowsOps *ops);
void early_flows_destroy(EarlyFlows *early);

/* If so, the two functions below need not see segments at an open gate. */
bool early_flows_is_empty(const EarlyFlows *early);

/* Sets what the segment waits for, or returns false if it must be dropped. */
bool early_flows_outgoing(EarlyFlows *early, const EarlyRequest *request,
                          Marks *marks);

/* Returns whether it may run ahead.  If so, a rollback dooms the connection. */
bool early_flows_allow(EarlyFlows *early, const EarlyAllowance *allowance);

bool early_flows_is_doomed(const EarlyFlows *early, const FlowKey *key);

/* Whether there is a doomed connection of which neither end has been told. */
bool early_flows_owe_resets(const EarlyFlows *early);

/* The guest has received @segment. */
void early_flows_incoming(EarlyFlows *early, uint64_t nic,
                          const Segment *segment);

/* Explicit speculation @id has failed. */
void early_flows_roll_back(EarlyFlows *early, uint64_t id);

/* Sends resets and probes, and forgets.  Returns when it wants to run again. */
int64_t early_flows_tick(EarlyFlows *early, Marks committed, int64_t now_ms);

/* The connections that are doomed, and those that a takeover would doom. */
GByteArray *early_flows_save(const EarlyFlows *early, bool for_standby);

/* Dooms those connections.  @bytes are untrusted; returns false if invalid. */
bool early_flows_take_over(EarlyFlows *early, const uint8_t *bytes,
                           size_t size);

#endif
