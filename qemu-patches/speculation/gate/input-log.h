/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The input that is kept for a rollback to replay.  BQL. */
#ifndef SPECULATION_GATE_INPUT_LOG_H
#define SPECULATION_GATE_INPUT_LOG_H

#include "speculation/gate/channels.h"

/* Whether input that the guest gets now must be recorded. */
bool spec_input_is_recorded(SpecChannel *channel);

/* Whether input must wait, because there is no room to record it. */
bool spec_input_is_full(SpecChannel *channel);

void spec_input_record(SpecChannel *channel, SpecItem *item);
void spec_input_record_bytes(SpecChannel *channel, const void *buf, size_t len);

/*
 * While @shut, every channel is full.  Follow its end with spec_output_retry().
 */
void spec_input_shut(bool shut);

#endif
