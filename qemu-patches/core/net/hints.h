/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The guest's hints, and how far the host trusts them.  Not thread-safe. */
#ifndef SPECULATION_CORE_NET_HINTS_H
#define SPECULATION_CORE_NET_HINTS_H

#include "speculation/core/gate/flow-gate.h"
#include "speculation/core/net/hint-table.h"

/* At this many, all are forgotten. */
#define HINTS_MAX_SENDERS 4096

/* The guest's TCP ports.  All zero is none. */
typedef struct Ports {
    bool any;
    uint8_t bits[65536 / 8];
} Ports;

void ports_add(Ports *ports, uint16_t port);
bool ports_have(const Ports *ports, const Segment *outgoing);

typedef struct Hints {
    const HintTable *table;
    bool enabled; /* if not, the table counts for nothing */

    /* The services that may run ahead of these sources */
    Ports past_explicit;
    Ports past_replica;

    Marks floor;         /* atomic */
    GHashTable *senders; /* the guest's addresses that the network has seen */

    /* Segments sent while the VM had something to commit */
    uint64_t early_packets;
    uint64_t early_bytes;
    uint64_t waited_packets;
} Hints;

/* @hints is all zero but for what hints_raise_floor() has done. */
void hints_init(Hints *hints, const HintTable *table);
void hints_destroy(Hints *hints);

/* The guest does not know of @mark, so no hint goes below it.  Any thread. */
void hints_raise_floor(Hints *hints, MarkSource source, uint64_t mark);

/* As hint_table_marks(), but no lower than the floor. */
Marks hints_marks(const Hints *hints, const Segment *segment, Marks vm,
                  Marks committed);

/* Whether the two functions below are of use now. */
bool hints_learn_senders(const Hints *hints);

/* @segment has left for good.  Its sender is no secret any more. */
void hints_note_sender(Hints *hints, uint64_t nic, const Segment *segment);

/* @sender has a flow from segment_sender(). */
bool hints_know_sender(const Hints *hints, const FlowKey *sender);

#endif
