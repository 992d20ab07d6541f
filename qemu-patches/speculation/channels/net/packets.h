/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The VM's one classifier (core/net/classify.h), with its clock, its gate and
 * the resets that it owes.  An item's frame begins at its private member.  BQL.
 */
#ifndef SPECULATION_CHANNELS_NET_PACKETS_H
#define SPECULATION_CHANNELS_NET_PACKETS_H

#include "speculation/core/net/classify.h"
#include "speculation/gate/channels.h"

/* Whoever has rules or hints puts them here. */
extern Classifier spec_classifier;

void spec_packets_init(void);

/* @standby is asked whenever it matters.  Without it, there is none. */
void spec_packets_follow_standby(Standby (*standby)(void));

/* That function no longer returns STANDBY_MAY_RUN: the NICs may speak again. */
void spec_packets_resume(void);

/* Fails if the guest would go on elsewhere with a doomed connection. */
bool spec_packets_can_migrate(Error **errp);

/* For nic.c */

Standby spec_packets_standby(void);
Frame spec_packets_frame(const SpecItem *item);

/* Takes @item. */
void spec_packets_hold(SpecChannel *channel, const Nic *nic, SpecItem *item);

/* As classify_input(), for a frame that begins at @offset. */
bool spec_packets_received(const Nic *nic, const struct iovec *iov, int iovcnt,
                           size_t offset);

#endif
