/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Between output.c, sources.c, channels.c and output-query.c. */
#ifndef SPECULATION_GATE_OUTPUT_INTERNAL_H
#define SPECULATION_GATE_OUTPUT_INTERNAL_H

#include "speculation/gate/output.h"

/* How far the sources have come.  The gate follows from the main loop. */
Marks sources_committed(void);

void output_add_channel(SpecChannel *channel);
void output_remove_channel(SpecChannel *channel);

/* Discards the output of explicit speculation @id and later. */
void output_discard_since(uint64_t id);

size_t output_held_bytes(void);

/* Visits the channel's own queue, and those of its flows. */
void output_foreach_queue(SpecChannel *channel,
                          void (*visit)(GateChannel *queue, void *opaque),
                          void *opaque);

/* The gate is about to open, up to explicit @mark. */
void output_note_release(uint64_t mark);

/* Bytes in the queues whose oldest item waits only for its receiver. */
size_t output_backlog(void);

#endif
