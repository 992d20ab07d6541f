/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Reads the guest's flow table, which may hold anything and change any time. */
#ifndef SPECULATION_CORE_NET_HINT_TABLE_H
#define SPECULATION_CORE_NET_HINT_TABLE_H

#include "speculation/core/gate/marks.h"
#include "speculation/core/net/segment.h"

typedef struct HintTable {
    const struct specvm_bucket *buckets; /* NULL: there is no table */
    uint32_t count;

    /*
     * The guest's marks are ours plus this.  When the VM has come from another
     * QEMU, it is above all that the guest remembers.
     */
    Marks base;
} HintTable;

/* Whether the guest may ask for a table of this size at this address. */
bool hint_table_is_valid(uint64_t address, uint64_t count);

/*
 * What an outgoing segment depends on: @vm, the marks of the whole VM, unless
 * its flow has a hint.  No mark is higher than @vm's, and one that @committed
 * covers may have become 0.  Sources that the guest does not know keep @vm's.
 */
Marks hint_table_marks(const HintTable *table, const Segment *segment, Marks vm,
                       Marks committed);

#endif
