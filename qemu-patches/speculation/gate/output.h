/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's one gate: it holds the output of the channels.  BQL. */
#ifndef SPECULATION_GATE_OUTPUT_H
#define SPECULATION_GATE_OUTPUT_H

#include "speculation/core/gate/flow-gate.h"
#include "speculation/gate/channels.h"

void spec_output_init(void);

/* What the whole VM depends on now, and how far the gate has opened. */
Marks spec_output_marks(void);
Marks spec_output_committed(void);

/* Asks the sources to commit @marks without batching any longer. */
void spec_output_hurry(Marks marks);

/* Whether output may go straight to the receiver now.  If so, it counts. */
bool spec_output_is_open(SpecChannel *channel);

/* Takes @item, which depends on all that the VM depends on now. */
void spec_output_hold(SpecChannel *channel, SpecItem *item);

/* The same for a stream, in which the boundaries of items mean nothing. */
void spec_output_hold_bytes(SpecChannel *channel, const void *buf, size_t len);

/*
 * Takes @item, which waits only for @marks and the earlier items of its queue:
 * that of @flow, or with NULL the channel's own.  Returns whether it has left a
 * flow's queue at once.
 */
bool spec_output_hold_routed(SpecChannel *channel, const FlowKey *flow,
                             SpecItem *item, Marks marks);

const FlowGate *spec_output_flows(void);
void spec_output_discard_flow(const FlowKey *key);

/* Whether the open speculations up to explicit @mark let @item out. */
typedef bool SpecMayBypass(SpecChannel *channel, SpecItem *item, uint64_t mark);

/* Takes the marks off the oldest held items, as long as they may bypass. */
void spec_output_review(SpecChannel *channel, SpecMayBypass *may_bypass);

bool spec_output_is_empty(void);
bool spec_output_is_full(void);

/*
 * Whether devices must keep or drop their output: the gate is full, and cannot
 * stop the vCPUs, since only the guest's own work will empty it.
 */
bool spec_output_pushes_back(void);

/* Has the main loop offer busy receivers their output again. */
void spec_output_retry(void);

/*
 * Releases what has committed: a slice of each channel's at once, and the rest
 * from the main loop.  Main loop only.
 */
void spec_output_release(void);

/* Releases that rest now, since its way out may be about to go. */
void spec_output_finish_release(void);

/*
 * QEMU exits: gives slow receivers a moment to take what has committed, and
 * then shuts the gate for good.
 */
void spec_output_shutdown(void);

/* Fills in the members on marks, held output and channels. */
void spec_output_query(SpeculationInfo *info);

#endif
