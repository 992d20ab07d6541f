/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The pieces of output and input that gates hold. */
#ifndef SPECULATION_GATE_ITEMS_H
#define SPECULATION_GATE_ITEMS_H

#include "speculation/gate/output.h"

static inline SpecItem *spec_item_of(GateItem *gate_item)
{
    return container_of(gate_item, SpecItem, gate);
}

void spec_item_free(SpecChannel *channel, GateItem *gate_item);

/* Returns a new item, or NULL if the bytes have found room in the newest. */
SpecItem *spec_items_append(Gate *gate, GateChannel *channel, Marks marks,
                            const void *buf, size_t len);

/* What counts towards the limit. */
uint64_t spec_items_memory(const Gate *gate);

#endif
