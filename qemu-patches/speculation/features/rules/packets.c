/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The packets of NICs, under rules and hints. */
#include "qemu/osdep.h"
#include "qapi/util.h"
#include "qemu/bswap.h"
#include "qemu/iov.h"
#include "speculation/features/hints/hints.h"
#include "speculation/features/replica/status.h"
#include "speculation/features/rules/connections.h"
#include "speculation/features/rules/packets.h"
#include "speculation/features/rules/policy.h"
#include "speculation/gate/items.h"
#include "speculation/gate/source.h"
#include "speculation/timeline/explicit.h"

/* Of input: the headers, and a DNS answer that has come in one piece. */
#define INPUT_BYTES 4608
#define MAX_UNMATCHED 16
/* Linux and Windows give clients their ports from here on. */
#define FIRST_CLIENT_PORT 32768

/* In a key's IP version, these keep other queues apart from TCP's. */
#define QUEUE_UDP 0x100
#define QUEUE_LOOKUPS 0x200
#define QUEUE_NEIGHBOURS 0x400

static GPtrArray *unmatched; /* of strings; NULL for none */
static uint64_t allowed_packets, allowed_bytes;

/* Our copy: the guest could change its own after we have looked. */
static void item_parse(Packet *packet, const SpecItem *item)
{
    packet_parse(packet, item->data + item->private,
                 item->gate.bytes - item->private);
}

bool spec_packets_are_watched(const SpecChannel *channel)
{
    return channel->by_packet || spec_output_holds_flows() ||
           !early_flows_is_empty(spec_connections()) ||
           spec_hints_learn_addresses();
}

/* Once the link is lost, the standby may be using the guest's address. */
static bool packets_may_run_ahead(void)
{
    return replica_status.state == SPECULATION_REPLICATION_STATE_OFF ||
           replica_status.state == SPECULATION_REPLICATION_STATE_SYNCING ||
           replica_status.state == SPECULATION_REPLICATION_STATE_PROTECTED;
}

static bool connection_allow(uint64_t nic, const Segment *segment,
                             uint64_t mark, bool is_input)
{
    EarlyAllowance allowance = {
        .key = { segment->flow, nic },
        .segment = segment,
        .is_input = is_input,
        .mark = mark,
        .now_ms = spec_connections_now_ms(),
    };

    /*
     * A standby can take over from any open checkpoint.  It would go on with a
     * connection that it finds there, with other bytes than the peer has had.
     */
    if (replica_status.state != SPECULATION_REPLICATION_STATE_OFF) {
        allowance.opened_since = spec_policy_newest(mark);
    }
    return early_flows_allow(spec_connections(), &allowance);
}

/* If this returns true, the packet counts as gone. */
static bool packet_bypasses(uint64_t nic, const SpecItem *item,
                            const Packet *packet, Verdict verdict,
                            uint64_t mark)
{
    if (verdict == VERDICT_ALLOW) {
        if (!packets_may_run_ahead() ||
            (packet->kind == PACKET_TCP &&
             !connection_allow(nic, &packet->segment, mark, false))) {
            return false;
        }
        allowed_packets++;
        allowed_bytes += item->gate.bytes - item->private;
    } else if (verdict != VERDICT_EXEMPT) {
        return false;
    }
    spec_policy_note_output(packet);
    return true;
}

bool spec_packets_may_bypass(SpecChannel *channel, uint64_t nic, SpecItem *item,
                             uint64_t mark)
{
    Packet packet;

    item_parse(&packet, item);
    return packet_bypasses(nic, item, &packet,
                           spec_policy_decide(channel, &packet, mark), mark);
}

static char *flow_describe_peer(const struct specvm_flow *flow,
                                const char *suffix)
{
    Address address = address_of(flow->ip_version, flow->remote);
    g_autofree char *text = address_format(&address);

    return g_strdup_printf(address.ip_version == 4 ? "%s:%d%s" : "[%s]:%d%s",
                           text, be16_to_cpu(flow->remote_port), suffix);
}

/* What the guest is trying to reach, or NULL. */
static char *packet_describe_attempt(const Packet *packet)
{
    const Segment *segment = &packet->segment;
    const struct specvm_flow *flow = &segment->flow;
    DnsQuestion question;

    if (packet->kind == PACKET_TCP) {
        return (segment->flags & (SEGMENT_SYN | SEGMENT_ACK)) == SEGMENT_SYN
                   ? flow_describe_peer(flow, "")
                   : NULL;
    }
    if (packet_is_lookup(packet, &question)) {
        return g_strdup(question.name.text);
    }
    if (packet->kind == PACKET_UDP &&
        be16_to_cpu(flow->local_port) >= FIRST_CLIENT_PORT &&
        be16_to_cpu(flow->remote_port) < FIRST_CLIENT_PORT) {
        return flow_describe_peer(flow, "/udp");
    }
    /*
     * Without the answer it sends no more.  To refresh an address that it
     * knows, it asks that neighbour alone, not a group.
     */
    if (packet->kind == PACKET_NEIGHBOUR && !packet->is_reply &&
        segment->link[0] & 1) {
        Address address = address_of(flow->ip_version, flow->remote);

        return address_format(&address);
    }
    return NULL;
}

static void packet_note_unmatched(const Packet *packet)
{
    g_autofree char *text = packet_describe_attempt(packet);

    unmatched = unmatched ?: g_ptr_array_new_with_free_func(g_free);
    if (text &&
        !g_ptr_array_find_with_equal_func(unmatched, text, g_str_equal, NULL)) {
        if (unmatched->len == MAX_UNMATCHED) {
            g_ptr_array_remove_index(unmatched, 0);
        }
        g_ptr_array_add(unmatched, g_steal_pointer(&text));
    }
}

void spec_packets_forget_unmatched(void)
{
    g_clear_pointer(&unmatched, g_ptr_array_unref);
}

static bool segment_is_held_already(const FlowKey *key, const Segment *segment)
{
    SpecItem *newest = spec_output_newest_of_flow(key);
    Packet held;

    if (!newest) {
        return false;
    }
    item_parse(&held, newest);
    return segment_repeats(segment, &held.segment);
}

static void packets_hold_segment(SpecChannel *channel, uint64_t nic,
                                 SpecItem *item, const Packet *packet,
                                 Verdict verdict, Marks vm)
{
    size_t size = item->gate.bytes - item->private;
    EarlyRequest request = {
        .key = { packet->segment.flow, nic },
        .segment = &packet->segment,
        .vm = vm,
        .hinted = vm,
        .committed = spec_output_committed(),
        .now_ms = spec_connections_now_ms(),
    };
    Marks marks;

    spec_hints_advise(&request);
    request.past_explicit &= verdict == VERDICT_UNRULED;

    /* A sender without acknowledgements waits, and only repeats itself. */
    if (!early_flows_outgoing(spec_connections(), &request, &marks) ||
        (verdict == VERDICT_BLOCK &&
         segment_is_held_already(&request.key, request.segment))) {
        g_free(item);
    } else if (packet_bypasses(nic, item, packet, verdict,
                               vm.of[MARK_EXPLICIT])) {
        spec_output_hold_flow(channel, &request.key, item, (Marks){});
    } else {
        spec_hints_note_segment(
            &request, size,
            spec_output_hold_flow(channel, &request.key, item, marks));
    }
}

/* Returns false if it has no flow. */
static bool packet_key(const Packet *packet, FlowKey *key)
{
    if (packet->kind == PACKET_UDP) {
        /* A resolver asks for all names from one port. */
        bool is_lookup = hosts_are_looked_up(spec_policy_hosts(), packet);

        key->flow = packet->segment.flow;
        key->flow.ip_version |= is_lookup ? QUEUE_LOOKUPS : QUEUE_UDP;
    } else if (packet->kind == PACKET_NEIGHBOUR) {
        /* Replies have a verdict for each address. */
        key->flow = packet->is_reply ? packet->segment.flow : key->flow;
        key->flow.ip_version |= QUEUE_NEIGHBOURS;
    }
    return key->flow.ip_version;
}

void spec_packets_hold(SpecChannel *channel, uint64_t nic, SpecItem *item)
{
    uint64_t mark = spec_source_current(MARK_EXPLICIT);
    Verdict verdict = channel->verdict;
    FlowKey key = { .nic = nic };
    bool is_sorted =
        spec_hints_have_table() || spec_packets_are_watched(channel);
    bool is_tried = spec_open_has_undecided();
    Packet packet;
    Marks marks;

    if (is_sorted || is_tried) {
        item_parse(&packet, item);
    }
    if (channel->by_packet) {
        verdict = spec_policy_decide(channel, &packet, mark);
    }
    if (is_tried && verdict == VERDICT_UNRULED &&
        !spec_policy_has_allow(channel, &packet)) {
        packet_note_unmatched(&packet);
    }
    if (!is_sorted) {
        spec_output_hold(channel, item);
        return;
    }
    marks = spec_output_take_marks(verdict == VERDICT_EXEMPT);

    if (packet.kind == PACKET_TCP) {
        packets_hold_segment(channel, nic, item, &packet, verdict, marks);
        return;
    }
    if (packet.kind == PACKET_NEIGHBOUR && verdict == VERDICT_UNRULED &&
        spec_hints_hold_neighbour_reply(channel, nic, item, marks)) {
        return;
    }
    if (packet_bypasses(nic, item, &packet, verdict, mark)) {
        marks = (Marks){};
    }
    if (packet_key(&packet, &key) &&
        (channel->by_packet || spec_output_newest_of_flow(&key))) {
        spec_output_hold_flow(channel, &key, item, marks);
    } else {
        spec_output_hold_marked(channel, item, marks);
    }
}

/* Not inlined: QEMU's build zeroes a function's buffers on entry. */
static bool __attribute__((noinline)) packet_received(SpecChannel *channel,
                                                      uint64_t nic,
                                                      const struct iovec *iov,
                                                      int iovcnt, size_t offset)
{
    uint8_t frame[INPUT_BYTES];
    Packet packet;
    uint64_t mark;

    packet_parse(&packet, frame,
                 iov_to_buf(iov, iovcnt, offset, frame, sizeof(frame)));
    if (packet.kind == PACKET_TCP) {
        early_flows_incoming(spec_connections(), nic, &packet.segment);
    }
    if (!channel->by_packet || packet.kind == PACKET_NEIGHBOUR) {
        return true;
    }
    segment_turn(&packet.segment);
    if (packet.kind != PACKET_TCP) {
        return !spec_policy_note_input(&packet) &&
               !spec_policy_has_allow(channel, &packet);
    }
    /*
     * The peer would send it again, so input alone calls for a reset.  If only
     * a later speculation fails, which has held the ACK, that is just right.
     */
    mark = spec_policy_allows_up_to(channel, &packet);
    return !mark || !spec_policy_has_allow(channel, &packet) ||
           !packets_may_run_ahead() ||
           !connection_allow(nic, &packet.segment, mark, true);
}

bool spec_packets_received(SpecChannel *channel, uint64_t nic,
                           const struct iovec *iov, int iovcnt, size_t offset)
{
    return (!channel->by_packet && !spec_connections()->doomed) ||
           packet_received(channel, nic, iov, iovcnt, offset);
}

bool spec_packets_is_doomed(uint64_t nic, SpecItem *item)
{
    Packet packet;

    if (!spec_connections()->doomed) {
        return false;
    }
    item_parse(&packet, item);
    segment_turn(&packet.segment);
    return packet.kind == PACKET_TCP &&
           early_flows_is_doomed(spec_connections(),
                                 &(FlowKey){ packet.segment.flow, nic });
}

void spec_packets_query(SpeculationPolicyInfo *info)
{
    strList **tail = &info->unmatched;

    for (guint i = 0; unmatched && i < unmatched->len; i++) {
        QAPI_LIST_APPEND(tail, g_strdup(unmatched->pdata[i]));
    }
    info->allowed_packets = allowed_packets;
    info->allowed_bytes = allowed_bytes;
    info->reset_connections = spec_connections()->resets;
}
