/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Between the files of this folder. */
#ifndef SPECULATION_GATE_INTERNAL_H
#define SPECULATION_GATE_INTERNAL_H

#include "speculation/gate/observers.h"
#include "speculation/gate/output.h"
#include "speculation/gate/source.h"

/* observers.c */

typedef QSLIST_HEAD(, SpecGateObserver) GateObservers;
extern GateObservers gate_observers;

#define GATE_NOTIFY(event, ...)                        \
    do {                                               \
        SpecGateObserver *each_;                       \
        QSLIST_FOREACH(each_, &gate_observers, next) { \
            if (each_->event) {                        \
                each_->event(__VA_ARGS__);             \
            }                                          \
        }                                              \
    } while (0)

/* items.c */

void spec_item_free(SpecChannel *channel, GateItem *gate_item);

/* Returns a new item, or NULL if the bytes have found room in the newest. */
SpecItem *spec_items_append(Gate *gate, GateChannel *channel, Marks marks,
                            const void *buf, size_t len);

/* What counts towards the limit. */
uint64_t spec_items_memory(const Gate *gate);

/* sources.c */

/* Once for each item, held or not. */
void sources_note_output(void);

/* How far a source has come.  The gate follows from the main loop. */
uint64_t sources_committed(MarkSource id);

/* The same for all, once those that wait for others have caught up. */
Marks sources_advance(void);

/* Whether output with these committed marks must be dropped. */
bool sources_have_lost(Marks marks);

/* Whether an explicit speculation waits for its owner. */
bool sources_are_undecided(void);

/* Whether no source objects to the shortcut. */
bool sources_are_quiet(void);

/* These three are about the sources that have @needs_guest. */
bool sources_need_guest(void);
bool sources_wait_for_guest(Marks marks);
Marks sources_without_guest(Marks marks);

/* output.c */

/* spec_output_retry() schedules @release. */
void output_init(QEMUBH *release);

void output_add_channel(SpecChannel *channel);
void output_remove_channel(SpecChannel *channel);
void output_advance(Marks committed);

/* Whether the last advance may have left some for a further slice. */
bool output_was_cut_short(void);

/* Discards the output of explicit speculation @id and later. */
void output_discard_since(uint64_t id);

size_t output_held_bytes(void);

/* Visits the channel's own queue, and those of its flows. */
void output_foreach_queue(SpecChannel *channel,
                          void (*visit)(GateChannel *queue, void *opaque),
                          void *opaque);

/* input-log.c */

void input_log_add_channel(SpecChannel *channel);
void input_log_remove_channel(SpecChannel *channel);

/* Forgets the input of what has committed. */
void input_log_advance(Marks committed);

/* Hands back, or drops, the input since speculation @id began. */
void input_log_roll_back(uint64_t id, bool replay);

size_t input_log_bytes(void);

/* query.c */

/* The gate is about to open, up to explicit @mark. */
void output_note_release(uint64_t mark);

/* Bytes in the queues whose oldest item waits only for its receiver. */
size_t output_backlog(void);

#endif
