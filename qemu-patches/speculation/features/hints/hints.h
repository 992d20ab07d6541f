/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Hints, as the rest of the subsystem sees them.  Call with the BQL.  Every
 * function works in a VM without the specvm-pci device.
 */
#ifndef SPECULATION_FEATURES_HINTS_HINTS_H
#define SPECULATION_FEATURES_HINTS_HINTS_H

#include "qapi/qapi-types-speculation.h"
#include "speculation/core/net/early-flows.h"
#include "speculation/gate/output.h"

/* Fails if the object opts services in, and there is no device. */
bool spec_hints_check_config(Error **errp);

/* Brings the shared page up to date.  The vCPUs may run on afterwards. */
void spec_hints_publish(void);

/* The same for a flush that is about to complete early.  Any thread. */
void spec_hints_flushed(uint64_t mark);

/* No hint can cover this one: the guest has not seen a flush.  Any thread. */
void spec_hints_flushed_unseen(uint64_t mark);

/* @causes are SPECVM_IRQ_* bits. */
void spec_hints_interrupt(uint64_t causes);

/* A speculation has failed, and its output is about to be discarded. */
void spec_hints_roll_back(void);

bool spec_hints_have_device(void);

/* Whether the guest gives hints, or they need to see even packets that pass. */
bool spec_hints_have_table(void);
bool spec_hints_learn_addresses(void);

/* Fills in what the segment's hint says, and what its service may do. */
void spec_hints_advise(EarlyRequest *request);

/* That segment, of @size bytes with its headers, has come to the gate. */
void spec_hints_note_segment(const EarlyRequest *request, size_t size,
                             bool has_left);

/*
 * Takes @item, a packet with the marks @vm, if it is an answer of ARP or
 * neighbour discovery and hints care.  Returns whether it has.
 */
bool spec_hints_hold_neighbour_reply(SpecChannel *channel, uint64_t nic,
                                     SpecItem *item, Marks vm);

/* NULL without the device. */
SpeculationHintsInfo *spec_hints_query(void);

#endif
