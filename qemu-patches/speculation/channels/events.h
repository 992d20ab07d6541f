/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The gate for QMP events, and for what the guest does to its machine. */
#ifndef SPECULATION_CHANNELS_EVENTS_H
#define SPECULATION_CHANNELS_EVENTS_H

#include "qapi/qapi-types-run-state.h"

void spec_events_init(void);

/* Why the guest has ended, if that is still held or QEMU has stayed. */
ShutdownCause spec_events_guest_end(void);

#endif
