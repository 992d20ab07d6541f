/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Reads the guest's flow table. */
#include "speculation/core/net/hint-table.h"

#include <glib.h>
#include <string.h>

G_STATIC_ASSERT(G_BYTE_ORDER == G_LITTLE_ENDIAN);
G_STATIC_ASSERT((int)MARK_EXPLICIT == SPECVM_SOURCE_EXPLICIT &&
                (int)MARK_DISK == SPECVM_SOURCE_DISK &&
                (int)MARK_REPLICA == SPECVM_SOURCE_REPLICA &&
                (int)MARK_MOUNT == SPECVM_SOURCE_MOUNT &&
                MARK_SOURCES >= SPECVM_SOURCES);

bool hint_table_is_valid(uint64_t address, uint64_t count)
{
    return count && count <= SPECVM_MAX_BUCKETS && !(count & (count - 1)) &&
           !(address % SPECVM_TABLE_ALIGN) &&
           address <= UINT64_MAX - count * sizeof(struct specvm_bucket);
}

/* There is no second try: a guest could make it spin, and a miss is safe. */
static bool hint_read(const struct specvm_hint *hint,
                      const struct specvm_flow *flow, Marks *marks)
{
    uint64_t sequence = __atomic_load_n(&hint->sequence, __ATOMIC_ACQUIRE);

    if (sequence & 1 || memcmp(&hint->flow, flow, sizeof(*flow))) {
        return false;
    }
    for (int source = 0; source < SPECVM_SOURCES; source++) {
        marks->of[source] =
            __atomic_load_n(&hint->marks.of[source], __ATOMIC_RELAXED);
    }
    __atomic_thread_fence(__ATOMIC_ACQUIRE);
    return __atomic_load_n(&hint->sequence, __ATOMIC_RELAXED) == sequence;
}

static bool hint_find(const HintTable *table, const struct specvm_flow *flow,
                      Marks *marks)
{
    const struct specvm_bucket *bucket =
        &table->buckets[specvm_flow_hash(flow) & (table->count - 1)];

    for (int i = 0; i < SPECVM_BUCKET_HINTS; i++) {
        if (hint_read(&bucket->hints[i], flow, marks)) {
            return true;
        }
    }
    return false;
}

Marks hint_table_marks(const HintTable *table, const Segment *segment, Marks vm,
                       Marks committed)
{
    Marks marks = vm;

    /* A close says something, and the tracker hears of it too late. */
    if (!table->buckets || segment->flags & (SEGMENT_FIN | SEGMENT_RST) ||
        !hint_find(table, &segment->flow, &marks)) {
        return vm;
    }
    for (int source = 0; source < SPECVM_SOURCES; source++) {
        uint64_t mark = marks.of[source];

        mark -= MIN(mark, table->base.of[source]);
        marks.of[source] =
            mark <= committed.of[source] ? 0 : MIN(mark, vm.of[source]);
    }
    return marks;
}
