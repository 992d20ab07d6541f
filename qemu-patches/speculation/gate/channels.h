/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A channel is one way between the guest and the world: a queue of a NIC, a
 * serial port, a screen.  It gives its output to the gate (output.h) and
 * records its input (input-log.h), as items.  Call with the BQL.
 */
#ifndef SPECULATION_GATE_CHANNELS_H
#define SPECULATION_GATE_CHANNELS_H

#include "qapi/qapi-types-speculation.h"
#include "qemu/queue.h"
#include "speculation/core/gate/gate.h"
#include "speculation/core/net/rules.h"

/* A piece of output or input.  Free it with g_free(). */
typedef struct SpecItem {
    GateItem gate; /* gate.bytes of @data are in use */
    int64_t since_ms;
    size_t capacity;
    size_t private; /* the channel's; a NIC's frame begins there */
    uint8_t data[] QEMU_ALIGNED(8);
} SpecItem;

typedef struct SpecChannel SpecChannel;

/* Any may be NULL, but a channel that records input has @replay. */
typedef struct SpecChannelOps {
    /*
     * Lets output out.  Returns false if the receiver is busy, and then calls
     * spec_output_retry() once it no longer is.  NULL: the channel only
     * carries input.
     */
    bool (*send)(SpecChannel *channel, SpecItem *item);

    /*
     * For a channel whose items have verdicts of their own: whether the open
     * speculations up to @mark let this one out.  If so, it is noted as sent.
     */
    bool (*may_bypass)(SpecChannel *channel, SpecItem *item, uint64_t mark);

    /* Frees what item->data points to. */
    void (*clear)(SpecItem *item);

    /* Takes input that the guest must get again.  The newest comes first. */
    void (*replay)(SpecChannel *channel, SpecItem *item);

    /*
     * The VM has gone back.  With @drop_input, input that is on its way to
     * the guest must go too.
     */
    void (*rolled_back)(SpecChannel *channel, bool drop_input);

    /* A pause begins: leave no request of the device half done. */
    void (*settle)(SpecChannel *channel);

    /* Something has committed or failed: take up what had to wait. */
    void (*resume)(SpecChannel *channel);
} SpecChannelOps;

struct SpecChannel {
    const SpecChannelOps *ops;
    SpeculationChannelKind kind;
    char *name;
    char *alias; /* may be NULL */
    bool allow;  /* the object's property names it */

    /* How it is treated now.  Observers may change these at any time. */
    Origin origin;
    bool blocked;       /* its device is to wait */
    bool forgets_input; /* no rollback replays it */

    GateChannel output;
    size_t flow_items; /* held beside @output, in the queues of flows */
    size_t sent_in_slice;
    GateChannel input;
    QTAILQ_ENTRY(SpecChannel) next;
};

typedef QTAILQ_HEAD(, SpecChannel) SpecChannelList;
extern SpecChannelList spec_channels;

/* Whether what it produces now leaves without marks. */
static inline bool spec_channel_bypasses(const SpecChannel *channel)
{
    return channel->origin.verdict <= VERDICT_ALLOW;
}

static inline SpeculationAction spec_verdict_action(Verdict verdict)
{
    return verdict <= VERDICT_ALLOW   ? SPECULATION_ACTION_ALLOW
           : verdict == VERDICT_BLOCK ? SPECULATION_ACTION_BLOCK
                                      : SPECULATION_ACTION_DEFER;
}

void spec_channels_init(void);

/* Rules and the allow property may call the channel by @name or @alias. */
void spec_channel_add(SpecChannel *channel, const SpecChannelOps *ops,
                      SpeculationChannelKind kind, const char *name,
                      const char *alias);
void spec_channel_remove(SpecChannel *channel);

/* Never for the channels of events, to which no rule applies. */
bool spec_channel_is_called(const SpecChannel *channel, const char *name);

/* Fails if the allow property has named something that is no channel. */
bool spec_channels_check_allowed(Error **errp);

/* An item with room for @bytes, all in use. */
SpecItem *spec_item_new(size_t bytes);

static inline SpecItem *spec_item_of(GateItem *gate_item)
{
    return container_of(gate_item, SpecItem, gate);
}

#endif
