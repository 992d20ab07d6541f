/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The guest's hints, and how far the host trusts them. */
#include "speculation/core/net/hints.h"

void ports_add(Ports *ports, uint16_t port)
{
    ports->any = true;
    ports->bits[port / 8] |= 1 << port % 8;
}

bool ports_have(const Ports *ports, const Segment *outgoing)
{
    uint16_t port = GUINT16_FROM_BE(outgoing->flow.local_port);

    return ports->bits[port / 8] & 1 << port % 8;
}

void hints_init(Hints *hints, const HintTable *table)
{
    hints->table = table;
    hints->senders = flow_table_new(g_free);
}

void hints_destroy(Hints *hints)
{
    g_hash_table_destroy(hints->senders);
}

void hints_raise_floor(Hints *hints, MarkSource source, uint64_t mark)
{
    uint64_t *floor = &hints->floor.of[source];
    uint64_t old = __atomic_load_n(floor, __ATOMIC_RELAXED);

    while (old < mark &&
           !__atomic_compare_exchange_n(floor, &old, mark, true,
                                        __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)) {
    }
}

Marks hints_marks(const Hints *hints, const Segment *segment, Marks vm,
                  Marks committed)
{
    Marks marks;

    if (!hints->enabled) {
        return vm;
    }
    marks = hint_table_marks(hints->table, segment, vm, committed);
    for (int source = 0; source < SPECVM_SOURCES; source++) {
        uint64_t floor =
            __atomic_load_n(&hints->floor.of[source], __ATOMIC_RELAXED);

        if (floor > committed.of[source]) {
            marks.of[source] = MAX(marks.of[source], MIN(floor, vm.of[source]));
        }
    }
    return marks;
}

bool hints_learn_senders(const Hints *hints)
{
    return hints->past_explicit.any && hints->enabled && hints->table->buckets;
}

bool hints_know_sender(const Hints *hints, const FlowKey *sender)
{
    return g_hash_table_contains(hints->senders, sender);
}

void hints_note_sender(Hints *hints, uint64_t nic, const Segment *segment)
{
    FlowKey key = { segment_sender(segment), nic };

    if (!hints_learn_senders(hints) || hints_know_sender(hints, &key)) {
        return;
    }
    if (g_hash_table_size(hints->senders) == HINTS_MAX_SENDERS) {
        g_hash_table_remove_all(hints->senders);
    }
    g_hash_table_add(hints->senders, g_memdup2(&key, sizeof(key)));
}
