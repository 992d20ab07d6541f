/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Connections that may run ahead, and their resets. */
#include "speculation/core/net/early-flows.h"

#include "speculation/core/bytes.h"

#define TICK_MS 1000
#define CLOSED_IDLE_MS 1000
/* A switch needs time after a takeover, and Linux answers 2 probes a second. */
#define FIRST_PROBE_GAP_MS 300
#define PROBES 5
#define MAX_PROBE_DOUBLINGS 8
/* What a peer can have sent before the guest's first segment after the SYN. */
#define FIRST_WINDOW 65536

typedef enum FlowState {
    FLOW_OPEN,
    FLOW_CLOSED,
    FLOW_DOOMED,
} FlowState;

typedef struct EarlyFlow {
    FlowKey key;
    FlowState state;
    Segment last;       /* as from the guest, with the next numbers it uses */
    uint32_t first_ack; /* tells it from a later one between its ports */
    int64_t used_ms;

    uint64_t known_at; /* a standby has it from this replica mark; 0: never */
    uint64_t ahead_of; /* it is doomed if this explicit mark fails */

    /* Once a rule has allowed it */
    bool allowed;
    bool peer_has_closed;
    uint64_t opened_in; /* the explicit mark of the guest's SYN; 0: unknown */

    /* While doomed */
    bool guest_is_reset;
    unsigned probes;
    int64_t probe_ms;
    Segment to_guest, to_peer; /* owed, if they have flags */
} EarlyFlow;

void early_flows_init(EarlyFlows *early, const EarlyFlowsOps *ops)
{
    *early = (EarlyFlows){ .ops = ops, .flows = flow_table_new(g_free) };
}

void early_flows_destroy(EarlyFlows *early)
{
    g_hash_table_destroy(early->flows);
}

bool early_flows_is_empty(const EarlyFlows *early)
{
    return !g_hash_table_size(early->flows);
}

static EarlyFlow *flow_add(EarlyFlows *early, const FlowKey *key,
                           const Segment *segment)
{
    EarlyFlow *flow;

    if (g_hash_table_size(early->flows) == EARLY_FLOWS_MAX) {
        return NULL;
    }
    if (early_flows_is_empty(early)) {
        early->ops->wake();
    }
    flow = g_new0(EarlyFlow, 1);
    flow->key = *key;
    flow->last = *segment;
    flow->first_ack = segment->ack;
    g_hash_table_insert(early->flows, &flow->key, flow);
    return flow;
}

static void flow_set_state(EarlyFlows *early, EarlyFlow *flow, FlowState state)
{
    early->doomed += (state == FLOW_DOOMED) - (flow->state == FLOW_DOOMED);
    flow->state = state;
}

static void flow_doom(EarlyFlows *early, EarlyFlow *flow)
{
    early->resets += flow->state != FLOW_DOOMED;
    flow_set_state(early, flow, FLOW_DOOMED);
    flow->guest_is_reset = false;
    flow->probes = 0;
    flow->probe_ms = 0;
    early->ops->doomed(&flow->key);
    early->ops->wake();
}

/* Whether @ack acknowledges the SYN of this very connection. */
static bool is_own_handshake(const EarlyFlow *flow, uint32_t ack)
{
    return flow->first_ack - ack <= FIRST_WINDOW;
}

static bool begins_another(const EarlyFlow *flow, const Segment *segment)
{
    return segment->flags & SEGMENT_SYN &&
           !(segment->flags & SEGMENT_ACK &&
             is_own_handshake(flow, segment->ack));
}

static void flow_note(EarlyFlows *early, EarlyFlow *flow,
                      const Segment *segment, int64_t now_ms)
{
    uint32_t next = segment->seq + segment->length;

    if (segment->flags & SEGMENT_SYN) {
        flow->first_ack = segment->ack;
    } else if ((int32_t)(next - flow->last.seq) < 0) {
        next = flow->last.seq;
    }
    flow->last = *segment;
    flow->last.seq = next;
    flow->used_ms = now_ms;
    if (segment->flags & (SEGMENT_FIN | SEGMENT_RST)) {
        /* An epoch without it has all that the connection ever said. */
        flow_set_state(early, flow, FLOW_CLOSED);
        flow->known_at = 0;
    }
}

/* Returns false if the segment must be dropped. */
static bool flow_follow(EarlyFlows *early, EarlyFlow *flow,
                        const EarlyRequest *request)
{
    const Segment *segment = request->segment;
    bool another = begins_another(flow, segment);

    if (flow->state == FLOW_DOOMED) {
        if (!another && !(segment->flags & SEGMENT_RST)) {
            flow->to_guest = segment_reset_for(segment);
            flow->guest_is_reset = false;
            early->ops->wake();
            return false;
        }
        /* The socket is gone, unless a rollback brings it back. */
        flow->guest_is_reset = true;
        flow->ahead_of = MAX(flow->ahead_of, request->vm.of[MARK_EXPLICIT]);
    }
    if (another && flow->state != FLOW_OPEN) {
        flow_set_state(early, flow, FLOW_OPEN);
        flow->peer_has_closed = false;
    }
    if (flow->state == FLOW_OPEN) {
        flow_note(early, flow, segment, request->now_ms);
    }
    return true;
}

static bool is_pending(const EarlyRequest *request, Marks marks,
                       MarkSource source)
{
    return marks.of[source] > request->committed.of[source];
}

static bool wants_past_replica(const EarlyRequest *request)
{
    return request->past_replica &&
           is_pending(request, request->vm, MARK_REPLICA) &&
           request->hinted.of[MARK_REPLICA] < request->vm.of[MARK_REPLICA];
}

/* A rollback discards by this mark, so it is the VM's or none. */
static bool wants_past_explicit(const EarlyRequest *request)
{
    return request->past_explicit &&
           is_pending(request, request->vm, MARK_EXPLICIT) &&
           !is_pending(request, request->hinted, MARK_EXPLICIT);
}

static void flow_run_ahead(EarlyFlow *flow, const EarlyRequest *request,
                           Marks *marks)
{
    if (wants_past_replica(request)) {
        flow->known_at = flow->known_at ?: request->vm.of[MARK_REPLICA];
        marks->of[MARK_REPLICA] =
            MAX(flow->known_at, request->hinted.of[MARK_REPLICA]);
    }
    /* No epoch ends during a speculation: the reset would be for nothing. */
    if (wants_past_explicit(request) &&
        !is_pending(request, *marks, MARK_REPLICA)) {
        flow->ahead_of = MAX(flow->ahead_of, request->vm.of[MARK_EXPLICIT]);
        marks->of[MARK_EXPLICIT] = 0;
    }
}

bool early_flows_outgoing(EarlyFlows *early, const EarlyRequest *request,
                          Marks *marks)
{
    EarlyFlow *flow = g_hash_table_lookup(early->flows, &request->key);

    *marks = request->hinted;
    marks->of[MARK_EXPLICIT] = request->vm.of[MARK_EXPLICIT];
    marks->of[MARK_REPLICA] = request->vm.of[MARK_REPLICA];

    if (!flow &&
        (wants_past_replica(request) || wants_past_explicit(request))) {
        flow = flow_add(early, &request->key, request->segment);
    }
    if (flow && !flow_follow(early, flow, request)) {
        return false;
    }
    if (flow && flow->state == FLOW_OPEN) {
        flow_run_ahead(flow, request, marks);
    }
    return true;
}

/* As the guest's last segment would have been, had it answered nothing yet. */
static EarlyFlow *flow_add_for_input(EarlyFlows *early, const FlowKey *key,
                                     const Segment *input)
{
    Segment last = *input;

    last.seq = input->ack;
    last.ack = input->seq + !!(input->flags & SEGMENT_SYN);
    return flow_add(early, key, &last);
}

bool early_flows_allow(EarlyFlows *early, const EarlyAllowance *allowance)
{
    EarlyFlow *flow = g_hash_table_lookup(early->flows, &allowance->key);
    const Segment *segment = allowance->segment;
    bool opens = segment->flags & SEGMENT_SYN && !allowance->is_input;
    uint64_t opened_in = opens ? allowance->mark : flow ? flow->opened_in : 0;

    if (opened_in < allowance->opened_since) {
        return false;
    }
    if (!flow) {
        flow = (allowance->is_input ? flow_add_for_input : flow_add)(
            early, &allowance->key, segment);
    }
    if (!flow || flow->state == FLOW_DOOMED) {
        return false;
    }
    if (allowance->is_input) {
        flow->peer_has_closed |= !!(segment->flags & SEGMENT_FIN);
    } else if (flow->state == FLOW_OPEN) {
        flow_note(early, flow, segment, allowance->now_ms);
    }
    if (segment->flags & SEGMENT_RST) {
        flow->peer_has_closed = true;
        /* What answers the guest's SYN so is all that will ever come. */
        if (flow->last.flags & SEGMENT_SYN && !flow->known_at) {
            flow_set_state(early, flow, FLOW_CLOSED);
        }
    }
    flow->allowed = true;
    flow->opened_in = opened_in;
    flow->used_ms = allowance->now_ms;
    flow->ahead_of = MAX(flow->ahead_of, allowance->mark);
    return true;
}

bool early_flows_is_doomed(const EarlyFlows *early, const FlowKey *key)
{
    EarlyFlow *flow = g_hash_table_lookup(early->flows, key);

    return flow && flow->state == FLOW_DOOMED;
}

static gboolean flow_is_untold(gpointer key, gpointer value, gpointer unused)
{
    EarlyFlow *flow = value;

    return flow->state == FLOW_DOOMED && !flow->probes;
}

bool early_flows_owe_resets(const EarlyFlows *early)
{
    return g_hash_table_find(early->flows, flow_is_untold, NULL);
}

void early_flows_incoming(EarlyFlows *early, uint64_t nic,
                          const Segment *segment)
{
    Segment reset = segment_reset_for(segment);
    FlowKey key = { reset.flow, nic };
    EarlyFlow *flow = g_hash_table_lookup(early->flows, &key);

    if (flow && flow->state == FLOW_DOOMED && !(segment->flags & SEGMENT_RST) &&
        (segment->flags & SEGMENT_ACK || is_own_handshake(flow, reset.ack))) {
        flow->to_peer = reset;
        early->ops->wake();
    }
}

void early_flows_roll_back(EarlyFlows *early, uint64_t id)
{
    GHashTableIter iter;
    gpointer value;

    g_hash_table_iter_init(&iter, early->flows);
    while (g_hash_table_iter_next(&iter, NULL, &value)) {
        EarlyFlow *flow = value;

        if (flow->ahead_of >= id) {
            flow_doom(early, flow);
            /* The guest has gone back to before it had the socket. */
            flow->guest_is_reset = flow->opened_in >= id;
            flow->opened_in = 0;
        } else if (flow->state == FLOW_CLOSED) {
            flow_set_state(early, flow, FLOW_OPEN);
        }
    }
}

/* One of the two gets an answer, whichever number the end expects. */
static void flow_probe(EarlyFlows *early, EarlyFlow *flow, bool to_guest)
{
    Segment segment = flow->last;

    if (to_guest) {
        segment_turn(&segment);
        segment.seq = flow->last.ack;
        segment.ack = flow->last.seq;
    }
    segment.flags = SEGMENT_RST | SEGMENT_ACK;
    early->ops->send(&flow->key, &segment, to_guest);
    segment.flags = SEGMENT_ACK;
    segment.seq--;
    early->ops->send(&flow->key, &segment, to_guest);
}

static void flow_pay(EarlyFlows *early, EarlyFlow *flow, Segment *owed)
{
    Segment segment = *owed;

    owed->flags = 0;
    if (segment.flags) {
        early->ops->send(&flow->key, &segment, owed == &flow->to_guest);
    }
}

static int64_t flow_reset(EarlyFlows *early, EarlyFlow *flow, int64_t now_ms)
{
    flow_pay(early, flow, &flow->to_guest);
    flow_pay(early, flow, &flow->to_peer);
    if (now_ms >= flow->probe_ms) {
        if (!flow->guest_is_reset) {
            flow_probe(early, flow, true);
        }
        if (flow->probes < PROBES) {
            flow_probe(early, flow, false);
        }
        flow->probe_ms = now_ms + (FIRST_PROBE_GAP_MS
                                   << MIN(flow->probes, MAX_PROBE_DOUBLINGS));
        flow->probes++;
    }
    return flow->probe_ms;
}

/* It has come and gone within one speculation, so there is nothing to reset. */
static bool flow_has_left_no_trace(const EarlyFlow *flow)
{
    return flow->state == FLOW_CLOSED && flow->peer_has_closed &&
           flow->opened_in >= flow->ahead_of;
}

static bool flow_is_over(const EarlyFlow *flow, Marks committed, int64_t now_ms)
{
    if (flow->ahead_of > committed.of[MARK_EXPLICIT] &&
        !flow_has_left_no_trace(flow)) {
        return false;
    }
    /* Its rule has ended, and a busy one would never become idle. */
    if (flow->allowed && flow->state == FLOW_OPEN && !flow->known_at) {
        return true;
    }
    if (flow->state == FLOW_DOOMED) {
        return flow->guest_is_reset && flow->probes > PROBES;
    }
    return now_ms - flow->used_ms >=
           (flow->state == FLOW_OPEN ? EARLY_FLOWS_IDLE_MS : CLOSED_IDLE_MS);
}

int64_t early_flows_tick(EarlyFlows *early, Marks committed, int64_t now_ms)
{
    /* Sending may make the guest's NIC send too, and so add to the table. */
    g_autoptr(GList) flows = g_hash_table_get_values(early->flows);
    int64_t next_ms = now_ms + TICK_MS;

    for (GList *link = flows; link; link = link->next) {
        EarlyFlow *flow = link->data;

        if (flow_is_over(flow, committed, now_ms)) {
            flow_set_state(early, flow, FLOW_CLOSED);
            g_hash_table_remove(early->flows, &flow->key);
        } else if (flow->state == FLOW_DOOMED) {
            int64_t probe_ms = flow_reset(early, flow, now_ms);

            next_ms = MIN(next_ms, probe_ms);
        }
    }
    return early_flows_is_empty(early) ? INT64_MAX : next_ms;
}

GByteArray *early_flows_save(const EarlyFlows *early, bool for_standby)
{
    GByteArray *bytes = g_byte_array_new();
    GHashTableIter iter;
    gpointer value;

    g_hash_table_iter_init(&iter, early->flows);
    while (g_hash_table_iter_next(&iter, NULL, &value)) {
        const EarlyFlow *flow = value;

        if ((for_standby && flow->known_at) || flow->state == FLOW_DOOMED) {
            g_byte_array_append(bytes, (const uint8_t *)&flow->key,
                                sizeof(flow->key));
            bytes_append(bytes, flow->last.seq, 4);
            bytes_append(bytes, flow->last.ack, 4);
            bytes_append(bytes, flow->first_ack, 4);
            bytes_append(bytes, flow->last.link_bytes, 1);
            g_byte_array_append(bytes, flow->last.link,
                                sizeof(flow->last.link));
        }
    }
    return bytes;
}

static bool flow_load(EarlyFlows *early, ByteReader *reader)
{
    const uint8_t *key_bytes = bytes_take(reader, sizeof(FlowKey));
    Segment last = {};
    const uint8_t *link;
    uint32_t first_ack;
    EarlyFlow *flow;
    FlowKey key;

    last.seq = bytes_get(reader, 4);
    last.ack = bytes_get(reader, 4);
    first_ack = bytes_get(reader, 4);
    last.link_bytes = bytes_get(reader, 1);
    link = bytes_take(reader, sizeof(last.link));
    if (reader->overrun || last.link_bytes < SEGMENT_MIN_LINK_BYTES ||
        last.link_bytes > SEGMENT_MAX_LINK_BYTES) {
        return false;
    }
    memcpy(&key, key_bytes, sizeof(key));
    memcpy(last.link, link, sizeof(last.link));
    last.flow = key.flow;

    flow =
        g_hash_table_lookup(early->flows, &key) ?: flow_add(early, &key, &last);
    if (!flow) {
        return false;
    }
    flow->first_ack = first_ack;
    flow_doom(early, flow);
    return true;
}

bool early_flows_take_over(EarlyFlows *early, const uint8_t *bytes, size_t size)
{
    ByteReader reader = { .at = bytes, .left = size };

    while (reader.left) {
        if (!flow_load(early, &reader)) {
            return false;
        }
    }
    return true;
}
