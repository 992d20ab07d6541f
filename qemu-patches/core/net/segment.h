/* SPDX-License-Identifier: GPL-2.0-or-later */
/* TCP segments and other packets in Ethernet frames, over IPv4 and IPv6. */
#ifndef SPECULATION_CORE_NET_SEGMENT_H
#define SPECULATION_CORE_NET_SEGMENT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "speculation/core/specvm-abi.h"

#define SEGMENT_FIN 0x01
#define SEGMENT_SYN 0x02
#define SEGMENT_RST 0x04
#define SEGMENT_ACK 0x10

/* An Ethernet header with up to two VLAN tags. */
#define SEGMENT_MIN_LINK_BYTES 14
#define SEGMENT_MAX_LINK_BYTES 22
#define SEGMENT_MAX_BUILT_BYTES (SEGMENT_MAX_LINK_BYTES + 40 + 20)

typedef struct Segment {
    struct specvm_flow flow; /* "local" is the sender */
    uint32_t seq;
    uint32_t ack;
    uint32_t length; /* in sequence numbers: SYN and FIN count */
    uint8_t flags;
    uint8_t link_bytes;
    uint8_t link[SEGMENT_MAX_LINK_BYTES];
} Segment;

typedef enum PacketKind {
    PACKET_OTHER,
    PACKET_TCP,
    PACKET_UDP,
    /* Asks for a MAC address or answers: not a probe or an announcement. */
    PACKET_NEIGHBOUR,
} PacketKind;

typedef struct Packet {
    PacketKind kind;
    bool is_reply; /* of a neighbour */

    /*
     * UDP has only the link header and the flow.  So has a neighbour, whose
     * flow is a reply's own address, or the one that a request seeks.
     */
    Segment segment;
    bool has_extras;     /* IP options, or more than padding after its end */
    const uint8_t *data; /* in the frame */
    size_t data_bytes;
} Packet;

/*
 * @frame is untrusted.  TCP and UDP need their whole header right after an IP
 * header, so fragments and IPv6 extension headers are PACKET_OTHER.  Checksums
 * are not looked at, since the NIC may have yet to fill them in.
 */
void packet_parse(Packet *packet, const uint8_t *frame, size_t size);

/* Whether @segment says nothing that its flow has not said up to @earlier. */
bool segment_repeats(const Segment *segment, const Segment *earlier);

/* The sender's IP address, MAC address and VLAN, as a flow without ports. */
struct specvm_flow segment_sender(const Segment *segment);

/* Swaps the addresses and ports of sender and receiver. */
void segment_turn(Segment *segment);

/* What TCP answers to a segment of a connection that it does not know. */
Segment segment_reset_for(const Segment *segment);

/* Makes a frame without data, with its checksums.  Returns its size. */
size_t segment_build(const Segment *segment,
                     uint8_t frame[SEGMENT_MAX_BUILT_BYTES]);

#endif
