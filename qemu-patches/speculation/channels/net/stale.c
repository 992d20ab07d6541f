/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Gives stale-flows.c the NICs' segments, for a while after a rewind. */
#include "qemu/osdep.h"
#include "qemu/iov.h"
#include "qemu/main-loop.h"
#include "speculation/base/clock.h"
#include "speculation/channels/net/nic.h"
#include "speculation/channels/net/stale.h"

/* By then TCP's default keep-alive has tried each connection that has one. */
#define WATCH_MS (135 * 60 * 1000)

/* No verdict needs more of a segment's data than that it has some. */
#define HEADER_BYTES 160

typedef struct Unsent {
    uint64_t nic;
    Segment segment;
    bool to_guest;
} Unsent;

static StaleFlows *stale;
static QEMUTimer end_timer;

static void stale_send(void *opaque)
{
    g_autofree Unsent *unsent = opaque;

    spec_net_give(unsent->nic, &unsent->segment, unsent->to_guest);
}

/* Later, since neither a NIC nor its backend expects a frame as it sends one.
 */
static void stale_send_later(const FlowKey *key, const Segment *segment,
                             bool to_guest)
{
    Unsent unsent = { key->nic, *segment, to_guest };

    aio_bh_schedule_oneshot(iohandler_get_aio_context(), stale_send,
                            g_memdup2(&unsent, sizeof(unsent)));
}

static void stale_end(void *opaque)
{
    g_clear_pointer(&stale, stale_flows_free);
}

void spec_stale_begin(void)
{
    if (!end_timer.cb) {
        spec_timer_init(&end_timer, SCALE_MS, stale_end, NULL);
    }
    stale_end(NULL);
    stale = stale_flows_new(stale_send_later);
    timer_mod(&end_timer, spec_now_ms() + WATCH_MS);
}

bool stale_is_watching(void)
{
    return stale;
}

static bool stale_parse(const struct iovec *iov, int iovcnt, size_t offset,
                        Segment *segment)
{
    uint8_t frame[HEADER_BYTES];
    Packet packet;

    packet_parse(&packet, frame,
                 iov_to_buf(iov, iovcnt, offset, frame, sizeof(frame)));
    *segment = packet.segment;
    return packet.kind == PACKET_TCP;
}

StaleVerdict stale_outgoing(uint64_t nic, const struct iovec *iov, int iovcnt,
                            size_t offset, Segment *probe)
{
    return stale && stale_parse(iov, iovcnt, offset, probe)
               ? stale_flows_outgoing(stale, nic, probe)
               : STALE_PASS;
}

void stale_incoming(uint64_t nic, const struct iovec *iov, int iovcnt,
                    size_t offset)
{
    Segment segment;

    if (stale && stale_parse(iov, iovcnt, offset, &segment)) {
        stale_flows_incoming(stale, nic, &segment);
    }
}
