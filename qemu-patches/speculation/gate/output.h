/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The VM's one gate, as the channels see it: it holds their output, and keeps
 * their input for replay.  Call with the BQL.
 */
#ifndef SPECULATION_GATE_OUTPUT_H
#define SPECULATION_GATE_OUTPUT_H

#include "qapi/qapi-types-run-state.h"
#include "qapi/qapi-types-speculation.h"
#include "qemu/queue.h"
#include "speculation/core/gate/flow-gate.h"
#include "speculation/core/net/rules.h"

/* A piece of output or input.  Free it with g_free(). */
typedef struct SpecItem {
    GateItem gate; /* gate.bytes of @data are in use */
    int64_t since_ms;
    size_t capacity;
    size_t private; /* the channel's */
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
     * speculations up to @mark let this one out.  If so, it counts as gone.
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

    /* What the open speculations' rules mean for it now */
    Verdict verdict;
    bool blocked;       /* its device is to wait */
    bool by_packet;     /* a NIC whose packets have verdicts of their own */
    bool forgets_input; /* as with @allow */

    GateChannel output;
    size_t flow_items; /* held beside @output, in the queues of flows */
    GateChannel input;
    QTAILQ_ENTRY(SpecChannel) next;
};

typedef QTAILQ_HEAD(, SpecChannel) SpecChannelList;
extern SpecChannelList spec_channels;

/* Whether what it produces now leaves without marks. */
static inline bool spec_channel_bypasses(const SpecChannel *channel)
{
    return channel->verdict <= VERDICT_ALLOW;
}

void spec_output_init(void);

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

/* What the whole VM depends on now, and how far the gate has opened. */
Marks spec_output_marks(void);
Marks spec_output_committed(void);

/* For output that the VM has produced: its marks without a hint. */
Marks spec_output_take_marks(bool bypasses);

/* Asks the sources to commit @marks without batching any longer. */
void spec_output_hurry(Marks marks);

/* Whether output may go straight to the receiver now. */
bool spec_output_is_open(SpecChannel *channel);

/* Takes @item, which depends on all that the VM depends on now. */
void spec_output_hold(SpecChannel *channel, SpecItem *item);

/* The same with other marks.  Order holds all the same. */
void spec_output_hold_marked(SpecChannel *channel, SpecItem *item, Marks marks);

/* The same for a stream, in which the boundaries of items mean nothing. */
void spec_output_hold_bytes(SpecChannel *channel, const void *buf, size_t len);

/*
 * Takes @item, which waits only for @marks and the earlier items of its flow.
 * Returns whether it has left at once.
 */
bool spec_output_hold_flow(SpecChannel *channel, const FlowKey *key,
                           SpecItem *item, Marks marks);
bool spec_output_holds_flows(void);
SpecItem *spec_output_newest_of_flow(const FlowKey *key); /* or NULL */
void spec_output_discard_flow(const FlowKey *key);

bool spec_output_is_empty(void);
bool spec_output_is_full(void);

/* Has the main loop offer busy receivers their output again. */
void spec_output_retry(void);

/* Releases what has committed, at once.  Main loop only. */
void spec_output_release(void);

/* Whether input that the guest gets now must be recorded. */
bool spec_input_is_recorded(SpecChannel *channel);

/* Whether input must wait, because there is no room to record it. */
bool spec_input_is_full(SpecChannel *channel);

void spec_input_record(SpecChannel *channel, SpecItem *item);
void spec_input_record_bytes(SpecChannel *channel, const void *buf, size_t len);

/* For a pause.  The vCPUs have stopped. */
void spec_channels_settle(void);

/* Discards the output of speculation @id and later, and sees to their input. */
void spec_channels_roll_back(uint64_t id, SpeculationInput input);

/*
 * QEMU exits: gives slow receivers a moment to take what has committed, and
 * then shuts the gate for good.
 */
void spec_output_shutdown(void);
bool spec_output_is_shut_down(void);

/* Fills in the members on marks, held output and channels. */
void spec_output_query(SpeculationInfo *info);

/* Frames of our own for the guest of a NIC, or its peer.  They may get lost. */
void spec_net_give_guest(uint64_t nic, const void *frame, size_t size);
void spec_net_give_peer(uint64_t nic, const void *frame, size_t size);

struct SpecCharChannel;
bool spec_char_is_blocked(const struct SpecCharChannel *chr);

/* The kinds of channel that need setting up. */
void spec_char_init(void);
void spec_events_init(void);
void spec_input_init(void);

/* Why the guest has ended, if that is still held or QEMU has stayed. */
ShutdownCause spec_events_guest_end(void);

/* For a guest that has been loaded in such a state. */
void spec_events_end_guest(ShutdownCause cause);

/* Fails while the guest waits for something to be done to its machine. */
bool spec_events_can_begin(Error **errp);

#endif
