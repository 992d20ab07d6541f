/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Holds items until the speculations that they depend on have committed.
 * Not thread-safe.  The operations of a channel may call back into the gate,
 * but must not advance it or remove a channel.
 */
#ifndef SPECULATION_CORE_GATE_GATE_H
#define SPECULATION_CORE_GATE_GATE_H

#include <glib.h>

#include "speculation/core/gate/marks.h"

/* Embedded in what is held.  The owner sets @bytes and @depends_on. */
typedef struct GateItem {
    GList link;
    Marks depends_on;
    size_t bytes;
} GateItem;

typedef struct GateChannel GateChannel;

typedef struct GateChannelOps {
    /*
     * Lets @item out and frees it.  Returns false and keeps it if the
     * receiver is busy; it is offered again by gate_advance().
     */
    bool (*release)(GateChannel *channel, GateItem *item);

    /* Takes an item that will never leave.  The newest comes first. */
    void (*discard)(GateChannel *channel, GateItem *item);
} GateChannelOps;

/* Items of one channel leave in the order in which they came. */
struct GateChannel {
    const GateChannelOps *ops;
    GQueue items;
    size_t bytes;
    bool releasing;
    GList active_link; /* in Gate.active while @active */
    bool active;
};

/* All zero is an empty gate at which nothing has committed. */
typedef struct Gate {
    Marks committed;
    GQueue active; /* every channel with items, and some without */
    size_t items;
    size_t bytes;
} Gate;

void gate_channel_init(GateChannel *channel, const GateChannelOps *ops);

/* Discards the channel's items; it may then be freed. */
void gate_channel_remove(Gate *gate, GateChannel *channel);

/* Whether output that depends on @marks may go around the gate now. */
bool gate_is_open(const Gate *gate, const GateChannel *channel, Marks marks);

/*
 * Takes ownership of @item, and releases it at once if it need not wait.  One
 * without an explicit mark shares the fate of the item before it.
 */
void gate_hold(Gate *gate, GateChannel *channel, GateItem *item);

/* NULL if the channel is empty. */
GateItem *gate_oldest(GateChannel *channel);
GateItem *gate_newest(GateChannel *channel);

/* Accounts for @bytes that the owner has added to a held item. */
void gate_grow(Gate *gate, GateChannel *channel, GateItem *item, size_t bytes);

/* Releases what @committed covers.  Marks never move back. */
void gate_advance(Gate *gate, Marks committed);

/*
 * Discards what came since speculation @mark of @source began, which must
 * still be open: every item since then depends on it, and none before does.
 */
void gate_discard(Gate *gate, MarkSource source, uint64_t mark);

#endif
