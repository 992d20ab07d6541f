/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The input that is kept for replay, as the gate sees it.  BQL. */
#ifndef SPECULATION_GATE_INPUT_LOG_H
#define SPECULATION_GATE_INPUT_LOG_H

#include "speculation/gate/output.h"

void spec_input_log_add(SpecChannel *channel);
void spec_input_log_remove(SpecChannel *channel);

/* Forgets the input of what has committed. */
void spec_input_log_advance(Marks committed);

/* Hands back, or drops, the input since speculation @id began. */
void spec_input_log_roll_back(uint64_t id, bool replay);

size_t spec_input_log_bytes(void);

#endif
