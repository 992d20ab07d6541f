/* SPDX-License-Identifier: GPL-2.0-or-later */
/* TCP segments in Ethernet frames, over IPv4 and IPv6. */
#ifndef SPECULATION_CORE_SEGMENT_H
#define SPECULATION_CORE_SEGMENT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "specvm-abi.h"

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

/*
 * @frame is untrusted.  Returns false for all but whole TCP headers right after
 * an IP header: also for fragments and IPv6 extension headers.  Checksums are
 * not looked at, since the NIC may have yet to fill them in.
 */
bool segment_parse(Segment *segment, const uint8_t *frame, size_t size);

/*
 * The same for the answer to a request for a MAC address: ARP's or IPv6's.
 * Fills in only the link header and the sender's IP address.
 */
bool segment_parse_neighbour_reply(Segment *segment, const uint8_t *frame,
                                   size_t size);

/* The sender's IP address, MAC address and VLAN, as a flow without ports. */
struct specvm_flow segment_sender(const Segment *segment);

/* Swaps the addresses and ports of sender and receiver. */
void segment_turn(Segment *segment);

/* Makes a frame without data, with its checksums.  Returns its size. */
size_t segment_build(const Segment *segment,
                     uint8_t frame[SEGMENT_MAX_BUILT_BYTES]);

#endif
