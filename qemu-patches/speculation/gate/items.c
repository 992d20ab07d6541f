/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The pieces of output and input that gates hold. */
#include "qemu/osdep.h"
#include "speculation/gate/internal.h"

/* What an item costs besides its bytes, so that tiny ones meet the limit. */
#define ITEM_OVERHEAD (sizeof(SpecItem) + 16)
/* A UART writes byte by byte; such writes share an item. */
#define STREAM_ITEM_CAPACITY 256

uint64_t spec_items_memory(const Gate *gate)
{
    return gate->bytes + gate->items * ITEM_OVERHEAD;
}

static SpecItem *item_alloc(size_t bytes, size_t capacity)
{
    SpecItem *item = g_malloc(sizeof(*item) + capacity);

    *item = (SpecItem){ .gate.bytes = bytes, .capacity = capacity };
    return item;
}

SpecItem *spec_item_new(size_t bytes)
{
    return item_alloc(bytes, bytes);
}

void spec_item_free(SpecChannel *channel, GateItem *gate_item)
{
    if (channel->ops->clear) {
        channel->ops->clear(spec_item_of(gate_item));
    }
    g_free(spec_item_of(gate_item));
}

SpecItem *spec_items_append(Gate *gate, GateChannel *channel, Marks marks,
                            const void *buf, size_t len)
{
    GateItem *newest = gate_newest(channel);
    SpecItem *item;

    if (newest && marks_equal(newest->depends_on, marks) &&
        spec_item_of(newest)->capacity - newest->bytes >= len) {
        memcpy(spec_item_of(newest)->data + newest->bytes, buf, len);
        gate_grow(gate, channel, newest, len);
        return NULL;
    }
    item = item_alloc(len, MAX(len, STREAM_ITEM_CAPACITY));
    memcpy(item->data, buf, len);
    return item;
}
