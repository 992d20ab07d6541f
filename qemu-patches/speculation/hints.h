/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Hints, as the rest of the subsystem sees them.  Call with the BQL.  Every
 * function works in a VM without the specvm-pci device.
 */
#ifndef SPECULATION_HINTS_H
#define SPECULATION_HINTS_H

#include "qapi/qapi-types-speculation.h"
#include "core/marks.h"
#include "output.h"

/* Fails if the object opts services in, and there is no device. */
bool spec_hints_check_config(Error **errp);

/* Brings the shared page up to date.  The vCPUs may run on afterwards. */
void spec_hints_publish(void);

/* The same for a flush that is about to complete early.  Any thread. */
void spec_hints_flushed(uint64_t mark);

/* @causes are SPECVM_IRQ_* bits. */
void spec_hints_interrupt(uint64_t causes);

/* Speculation @id has failed, and its output is about to be discarded. */
void spec_hints_roll_back(uint64_t id);

/* Whether no packet may go around spec_hints_hold(), even at an open gate. */
bool spec_hints_watch_packets(void);

/*
 * Takes a packet of @nic, whose frame begins at @offset in @item, unless it has
 * no flow.  Returns whether it has.
 */
bool spec_hints_hold(SpecChannel *channel, uint64_t nic, SpecItem *item,
                     size_t offset);

void spec_hints_received(uint64_t nic, const struct iovec *iov, int iovcnt,
                         size_t offset);

/* NULL without the device. */
SpeculationHintsInfo *spec_hints_query(void);

#endif
