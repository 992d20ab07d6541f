/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What a pause needs of the gate for QMP events. */
#ifndef SPECULATION_CHANNELS_EVENTS_H
#define SPECULATION_CHANNELS_EVENTS_H

/*
 * Passes the gate the events that iothreads have raised, before the marks
 * change.  BQL.
 */
void spec_events_take_arrivals(void);

#endif
