/* SPDX-License-Identifier: GPL-2.0-or-later */
/* TCP segments and other packets in Ethernet frames, over IPv4 and IPv6. */
#include "speculation/core/net/segment.h"

#include "speculation/core/bytes.h"

#define MAC_BYTES 6
#define VLAN_TAG_BYTES 4
#define MIN_FRAME_BYTES 60
#define MAX_PADDED_BYTES (MIN_FRAME_BYTES + 2 * VLAN_TAG_BYTES)
#define IPV4_BYTES 20
#define IPV6_BYTES 40
#define TCP_BYTES 20
#define UDP_BYTES 8

#define TYPE_IPV4 0x0800
#define TYPE_ARP 0x0806
#define TYPE_IPV6 0x86dd
#define TYPE_VLAN 0x8100
#define TYPE_OUTER_VLAN 0x88a8
#define PROTOCOL_TCP 6
#define PROTOCOL_UDP 17
#define PROTOCOL_ICMPV6 58
#define IPV4_DONT_FRAGMENT 0x4000
#define IPV4_FRAGMENT_BITS 0x3fff
#define HOP_LIMIT 64

#define ARP_BYTES 28
#define ARP_REQUEST 1
#define ARP_REPLY 2
#define DISCOVERY_BYTES 24
#define DISCOVERY_OPTION_BYTES 8 /* the sender's MAC address */
#define DISCOVERY_HOP_LIMIT 255
#define SOLICITATION_TYPE 135
#define ADVERTISEMENT_TYPE 136
#define ADVERTISEMENT_SOLICITED 0x40

typedef enum Neighbour {
    NEIGHBOUR_NONE,
    NEIGHBOUR_REQUEST,
    NEIGHBOUR_REPLY,
} Neighbour;

static uint16_t get16(const uint8_t *at)
{
    return GUINT16_SWAP_LE_BE(bytes_peek(at, 2));
}

static uint32_t get32(const uint8_t *at)
{
    return GUINT32_SWAP_LE_BE(bytes_peek(at, 4));
}

static void put16(uint8_t *at, uint16_t value)
{
    bytes_put(at, GUINT16_SWAP_LE_BE(value), 2);
}

static void put32(uint8_t *at, uint32_t value)
{
    bytes_put(at, GUINT32_SWAP_LE_BE(value), 4);
}

/* Returns the EtherType, or 0. */
static uint16_t parse_link(Segment *segment, ByteReader *reader)
{
    for (size_t bytes = SEGMENT_MIN_LINK_BYTES;
         bytes <= MIN(reader->left, SEGMENT_MAX_LINK_BYTES);
         bytes += VLAN_TAG_BYTES) {
        uint16_t type = get16(reader->at + bytes - 2);

        if (type != TYPE_VLAN && type != TYPE_OUTER_VLAN) {
            segment->link_bytes = bytes;
            memcpy(segment->link, bytes_take(reader, bytes), bytes);
            return type;
        }
    }
    return 0;
}

/* Leaves out the frame's padding.  An offloaded segment may claim 0 bytes. */
static void trim(ByteReader *reader, size_t length)
{
    if (length) {
        reader->left = MIN(reader->left, length);
    }
}

/* Returns the protocol, or 0. */
static uint8_t parse_ipv4(Packet *packet, ByteReader *reader)
{
    struct specvm_flow *flow = &packet->segment.flow;
    const uint8_t *ip = reader->at;

    if (reader->left < IPV4_BYTES || ip[0] >> 4 != 4 ||
        (ip[0] & 0xf) * 4 < IPV4_BYTES || get16(ip + 6) & IPV4_FRAGMENT_BITS) {
        return 0;
    }
    flow->ip_version = 4;
    memcpy(flow->local, ip + 12, 4);
    memcpy(flow->remote, ip + 16, 4);
    packet->has_extras = (ip[0] & 0xf) * 4 > IPV4_BYTES;
    trim(reader, get16(ip + 2));
    return bytes_take(reader, (ip[0] & 0xf) * 4) ? ip[9] : 0;
}

static uint8_t parse_ipv6(Packet *packet, ByteReader *reader)
{
    struct specvm_flow *flow = &packet->segment.flow;
    const uint8_t *ip = bytes_take(reader, IPV6_BYTES);

    if (!ip || ip[0] >> 4 != 6) {
        return 0;
    }
    flow->ip_version = 6;
    memcpy(flow->local, ip + 8, 16);
    memcpy(flow->remote, ip + 24, 16);
    trim(reader, get16(ip + 4));
    return ip[6];
}

static bool parse_tcp(Segment *segment, ByteReader *reader)
{
    const uint8_t *tcp = reader->at;

    if (reader->left < TCP_BYTES || (tcp[12] >> 4) * 4 < TCP_BYTES ||
        !bytes_take(reader, (tcp[12] >> 4) * 4)) {
        return false;
    }
    memcpy(&segment->flow.local_port, tcp, 2);
    memcpy(&segment->flow.remote_port, tcp + 2, 2);
    segment->seq = get32(tcp + 4);
    segment->ack = get32(tcp + 8);
    segment->flags = tcp[13];
    segment->length =
        reader->left + !!(tcp[13] & SEGMENT_SYN) + !!(tcp[13] & SEGMENT_FIN);
    return true;
}

static bool parse_udp(Segment *segment, ByteReader *reader)
{
    const uint8_t *udp = bytes_take(reader, UDP_BYTES);

    if (udp) {
        memcpy(&segment->flow.local_port, udp, 2);
        memcpy(&segment->flow.remote_port, udp + 2, 2);
    }
    return udp;
}

static bool is_zero(const uint8_t *bytes, size_t size)
{
    return !bytes[0] && !memcmp(bytes, bytes + 1, size - 1);
}

static Neighbour parse_arp(struct specvm_flow *flow, ByteReader reader)
{
    /* Ethernet, IPv4, the sizes of their addresses, and half the operation */
    static const uint8_t head[] = { 0, 1, 8, 0, MAC_BYTES, 4, 0 };
    const uint8_t *arp = reader.at, *sender, *target;

    if (reader.left < ARP_BYTES ||
        reader.left > MIN_FRAME_BYTES - SEGMENT_MIN_LINK_BYTES ||
        memcmp(arp, head, sizeof(head))) {
        return NEIGHBOUR_NONE;
    }
    sender = arp + sizeof(head) + 1 + MAC_BYTES;
    target = sender + 4 + MAC_BYTES;
    if (is_zero(sender, 4) || !memcmp(sender, target, 4)) {
        return NEIGHBOUR_NONE;
    }
    flow->ip_version = 4;
    memcpy(flow->local, sender, 4);
    if (arp[sizeof(head)] == ARP_REQUEST) {
        memcpy(flow->remote, target, 4);
    }
    return arp[sizeof(head)] == ARP_REQUEST ? NEIGHBOUR_REQUEST
           : arp[sizeof(head)] == ARP_REPLY ? NEIGHBOUR_REPLY
                                            : NEIGHBOUR_NONE;
}

static Neighbour parse_discovery(struct specvm_flow *flow, ByteReader reader)
{
    const uint8_t *ip = bytes_take(&reader, IPV6_BYTES);
    const uint8_t *icmp = bytes_take(&reader, DISCOVERY_BYTES);

    /* No router forwards one with this hop limit unchanged. */
    if (!icmp || reader.left > DISCOVERY_OPTION_BYTES ||
        ip[6] != PROTOCOL_ICMPV6 || ip[7] != DISCOVERY_HOP_LIMIT) {
        return NEIGHBOUR_NONE;
    }
    if (icmp[0] == ADVERTISEMENT_TYPE && icmp[4] & ADVERTISEMENT_SOLICITED) {
        flow->ip_version = 6;
        memcpy(flow->local, icmp + 8, 16);
        return NEIGHBOUR_REPLY;
    }
    if (icmp[0] == SOLICITATION_TYPE && !is_zero(ip + 8, 16)) {
        flow->ip_version = 6;
        memcpy(flow->remote, icmp + 8, 16);
        return NEIGHBOUR_REQUEST;
    }
    return NEIGHBOUR_NONE;
}

/* Fills in the address that it is about: as local for a reply, else remote. */
static Neighbour parse_neighbour(struct specvm_flow *flow, uint16_t type,
                                 ByteReader reader)
{
    return type == TYPE_ARP    ? parse_arp(flow, reader)
           : type == TYPE_IPV6 ? parse_discovery(flow, reader)
                               : NEIGHBOUR_NONE;
}

void packet_parse(Packet *packet, const uint8_t *frame, size_t size)
{
    ByteReader reader = { .at = frame, .left = size };
    Segment *segment = &packet->segment;
    Neighbour neighbour;
    uint8_t protocol;
    uint16_t type;

    memset(packet, 0, sizeof(*packet));
    type = parse_link(segment, &reader);
    neighbour = parse_neighbour(&segment->flow, type, reader);
    if (neighbour) {
        packet->kind = PACKET_NEIGHBOUR;
        packet->is_reply = neighbour == NEIGHBOUR_REPLY;
        return;
    }
    protocol = type == TYPE_IPV4   ? parse_ipv4(packet, &reader)
               : type == TYPE_IPV6 ? parse_ipv6(packet, &reader)
                                   : 0;
    if (protocol == PROTOCOL_TCP && parse_tcp(segment, &reader)) {
        packet->kind = PACKET_TCP;
    } else if (protocol == PROTOCOL_UDP && parse_udp(segment, &reader)) {
        packet->kind = PACKET_UDP;
    }
    packet->data = reader.at;
    packet->data_bytes = reader.left;
    if (packet->kind && size > MAX_PADDED_BYTES) {
        packet->has_extras |= reader.at + reader.left < frame + size;
    }
}

bool segment_repeats(const Segment *segment, const Segment *earlier)
{
    uint32_t end = segment->seq + segment->length;
    uint32_t earlier_end = earlier->seq + earlier->length;

    if ((segment->flags | earlier->flags) & SEGMENT_RST ||
        segment->ack != earlier->ack) {
        return false;
    }
    return segment->flags & SEGMENT_SYN ? end == earlier_end
                                        : (int32_t)(end - earlier_end) <= 0;
}

struct specvm_flow segment_sender(const Segment *segment)
{
    struct specvm_flow sender = { .ip_version = segment->flow.ip_version };

    memcpy(sender.local, segment->flow.local, sizeof(sender.local));
    memcpy(sender.remote, segment->link + MAC_BYTES,
           segment->link_bytes - MAC_BYTES - 2);
    return sender;
}

void segment_turn(Segment *segment)
{
    Segment old = *segment;

    memcpy(segment->link, old.link + MAC_BYTES, MAC_BYTES);
    memcpy(segment->link + MAC_BYTES, old.link, MAC_BYTES);
    memcpy(segment->flow.local, old.flow.remote, sizeof(old.flow.local));
    memcpy(segment->flow.remote, old.flow.local, sizeof(old.flow.local));
    segment->flow.local_port = old.flow.remote_port;
    segment->flow.remote_port = old.flow.local_port;
}

/* RFC 1071, over an even number of bytes. */
static uint16_t checksum(uint32_t sum, const uint8_t *bytes, size_t size)
{
    for (size_t i = 0; i < size; i += 2) {
        sum += get16(bytes + i);
    }
    sum = (sum & 0xffff) + (sum >> 16);
    return ~(sum + (sum >> 16));
}

/* Returns where the addresses are.  They end both kinds of header. */
static uint8_t *build_ip(const struct specvm_flow *flow, uint8_t *ip,
                         size_t address_bytes)
{
    uint8_t *addresses = ip + (flow->ip_version == 4 ? 12 : 8);

    memcpy(addresses, flow->local, address_bytes);
    memcpy(addresses + address_bytes, flow->remote, address_bytes);
    if (flow->ip_version == 4) {
        ip[0] = 4 << 4 | IPV4_BYTES / 4;
        put16(ip + 2, IPV4_BYTES + TCP_BYTES);
        put16(ip + 6, IPV4_DONT_FRAGMENT);
        ip[8] = HOP_LIMIT;
        ip[9] = PROTOCOL_TCP;
        put16(ip + 10, checksum(0, ip, IPV4_BYTES));
    } else {
        ip[0] = 6 << 4;
        put16(ip + 4, TCP_BYTES);
        ip[6] = PROTOCOL_TCP;
        ip[7] = HOP_LIMIT;
    }
    return addresses;
}

size_t segment_build(const Segment *segment,
                     uint8_t frame[SEGMENT_MAX_BUILT_BYTES])
{
    const struct specvm_flow *flow = &segment->flow;
    size_t address_bytes = flow->ip_version == 4 ? 4 : 16;
    uint8_t *addresses, *tcp;

    memset(frame, 0, SEGMENT_MAX_BUILT_BYTES);
    memcpy(frame, segment->link, segment->link_bytes);
    addresses = build_ip(flow, frame + segment->link_bytes, address_bytes);

    tcp = addresses + 2 * address_bytes;
    memcpy(tcp, &flow->local_port, 2);
    memcpy(tcp + 2, &flow->remote_port, 2);
    put32(tcp + 4, segment->seq);
    put32(tcp + 8, segment->ack);
    tcp[12] = TCP_BYTES / 4 << 4;
    tcp[13] = segment->flags;
    put16(tcp + 16, checksum(PROTOCOL_TCP + TCP_BYTES, addresses,
                             2 * address_bytes + TCP_BYTES));
    return MAX(tcp + TCP_BYTES - frame, MIN_FRAME_BYTES);
}

Segment segment_reset_for(const Segment *segment)
{
    Segment reset = *segment;
    bool has_ack = segment->flags & SEGMENT_ACK;

    segment_turn(&reset);
    reset.seq = has_ack ? segment->ack : 0;
    reset.ack = has_ack ? 0 : segment->seq + segment->length;
    reset.flags = SEGMENT_RST | (has_ack ? 0 : SEGMENT_ACK);
    return reset;
}
