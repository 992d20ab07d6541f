/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Sorts the packets of NICs into flows, and gives each the marks that rules and
 * hints leave it.  @nic is as in FlowKey.  An item's frame begins at its
 * private member.  Call with the BQL.
 */
#ifndef SPECULATION_FEATURES_RULES_PACKETS_H
#define SPECULATION_FEATURES_RULES_PACKETS_H

#include "speculation/gate/output.h"

/* Whether no packet may go around spec_packets_hold(), even at an open gate. */
bool spec_packets_are_watched(const SpecChannel *channel);

/* Takes @item. */
void spec_packets_hold(SpecChannel *channel, uint64_t nic, SpecItem *item);

/* As SpecChannelOps.may_bypass. */
bool spec_packets_may_bypass(SpecChannel *channel, uint64_t nic, SpecItem *item,
                             uint64_t mark);

/* The guest has received a frame.  Returns whether it may be replayed. */
bool spec_packets_received(SpecChannel *channel, uint64_t nic,
                           const struct iovec *iov, int iovcnt, size_t offset);

/* Whether recorded input belongs to a connection that is being reset. */
bool spec_packets_is_doomed(uint64_t nic, SpecItem *item);

void spec_packets_forget_unmatched(void);

/* Fills in all but the rules. */
void spec_packets_query(SpeculationPolicyInfo *info);

#endif
