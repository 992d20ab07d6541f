/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The TCP connections that a guest has brought back from a restore point.
 *
 * If a peer has seen one go on since, the guest would send other bytes in the
 * place of those, and the peer might take their tail.  So the guest says
 * nothing on a connection that it has not opened since, until a probe has shown
 * that the peer is no further than the guest.  Otherwise both ends are reset.
 */
#ifndef SPECULATION_CORE_NET_STALE_FLOWS_H
#define SPECULATION_CORE_NET_STALE_FLOWS_H

#include "speculation/core/gate/flow-gate.h"
#include "speculation/core/net/segment.h"

/* Beyond twice as many, the least used are probed again. */
#define STALE_FLOWS_GENERATION 131072

typedef struct StaleFlows StaleFlows;

/* Sends a segment without data, which need not be at once. */
typedef void StaleFlowsSend(const FlowKey *key, const Segment *segment,
                            bool to_guest);

StaleFlows *stale_flows_new(StaleFlowsSend *send);
void stale_flows_free(StaleFlows *stale);

typedef enum StaleVerdict {
    STALE_PASS,
    STALE_DROP,
    STALE_PROBE, /* send @segment, as it is now, in its place */
} StaleVerdict;

StaleVerdict stale_flows_outgoing(StaleFlows *stale, uint64_t nic,
                                  Segment *segment);
void stale_flows_incoming(StaleFlows *stale, uint64_t nic,
                          const Segment *segment);

#endif
