/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The gate for QMP events, and for what the guest does to its machine. */
#ifndef SPECULATION_CHANNELS_EVENTS_H
#define SPECULATION_CHANNELS_EVENTS_H

#include "qapi/qapi-types-run-state.h"

void spec_events_init(void);

/*
 * Passes the gate the events that iothreads have raised, before the marks
 * change.  BQL.
 */
void spec_events_take_arrivals(void);

/* Why the guest has ended, if that is still held or QEMU has stayed. */
ShutdownCause spec_events_guest_end(void);

/* For a guest that has been loaded in such a state. */
void spec_events_end_guest(ShutdownCause cause);

/* Fails while the guest waits for something to be done to its machine. */
bool spec_events_can_begin(Error **errp);

#endif
