/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What the guest has tried to reach without a rule. */
#include "speculation/core/net/unmatched.h"

/* Linux and Windows give clients their ports from here on. */
#define FIRST_CLIENT_PORT 32768

static char *flow_describe_peer(const struct specvm_flow *flow,
                                const char *suffix)
{
    Address address = address_of(flow->ip_version, flow->remote);
    g_autofree char *text = address_format(&address);

    return g_strdup_printf(address.ip_version == 4 ? "%s:%d%s" : "[%s]:%d%s",
                           text, GUINT16_FROM_BE(flow->remote_port), suffix);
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
        GUINT16_FROM_BE(flow->local_port) >= FIRST_CLIENT_PORT &&
        GUINT16_FROM_BE(flow->remote_port) < FIRST_CLIENT_PORT) {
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

void unmatched_note(Unmatched *unmatched, const Packet *packet)
{
    g_autofree char *text = packet_describe_attempt(packet);
    GPtrArray *peers =
        unmatched->peers ?: g_ptr_array_new_with_free_func(g_free);

    unmatched->peers = peers;
    if (text &&
        !g_ptr_array_find_with_equal_func(peers, text, g_str_equal, NULL)) {
        if (peers->len == UNMATCHED_MAX) {
            g_ptr_array_remove_index(peers, 0);
        }
        g_ptr_array_add(peers, g_steal_pointer(&text));
    }
}

void unmatched_clear(Unmatched *unmatched)
{
    g_clear_pointer(&unmatched->peers, g_ptr_array_unref);
}
