/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The addresses from which the guest has lately sent. */
#include "qemu/osdep.h"
#include "migration/misc.h"
#include "net/announce.h"
#include "net/eth.h"
#include "qemu/iov.h"
#include "speculation/base/clock.h"
#include "speculation/channels/net/nic.h"
#include "speculation/features/replica/contents/addresses.h"

#define MAX_ADDRESSES 256
/* By then a switch has forgotten it, and looks for it on every port. */
#define AGEING_MS (300 * 1000)
#define TAG_BYTES 4

typedef struct Source {
    uint64_t nic;
    uint8_t source[ETH_ALEN + TAG_BYTES]; /* the tag is zero without a VLAN */
    int64_t seen_ms;
} Source;

static Source addresses[MAX_ADDRESSES];
static int count;
static AnnounceTimer own_timer, others_timer;

static void addresses_add(uint64_t nic, const uint8_t *source)
{
    Source *place = addresses;

    for (Source *each = addresses; each < addresses + count; each++) {
        if (each->nic == nic &&
            !memcmp(each->source, source, sizeof(each->source))) {
            each->seen_ms = spec_now_ms();
            return;
        }
        place = each->seen_ms < place->seen_ms ? each : place;
    }
    place = count < MAX_ADDRESSES ? &addresses[count++] : place;
    *place = (Source){ .nic = nic, .seen_ms = spec_now_ms() };
    memcpy(place->source, source, sizeof(place->source));
}

static void addresses_note(Notifier *notifier, void *data)
{
    const SpecFrameLeaving *frame = data;
    uint8_t source[ETH_ALEN + TAG_BYTES];
    uint8_t *tag = source + ETH_ALEN;

    if (iov_to_buf(frame->iov, frame->iovcnt, frame->offset + ETH_ALEN, source,
                   sizeof(source)) < sizeof(source)) {
        return;
    }
    if (lduw_be_p(tag) == ETH_P_VLAN || lduw_be_p(tag) == ETH_P_DVLAN) {
        stw_be_p(tag + 2, lduw_be_p(tag + 2) & VLAN_VID_MASK);
    } else {
        memset(tag, 0, TAG_BYTES);
    }
    addresses_add(frame->nic, source);
}

void addresses_init(void)
{
    static Notifier notifier = { .notify = addresses_note };

    spec_net_add_exit_notifier(&notifier);
}

void addresses_encode(GByteArray *state)
{
    int64_t oldest_ms = spec_now_ms() - AGEING_MS;

    for (int i = count - 1; i >= 0; i--) {
        if (addresses[i].seen_ms < oldest_ms) {
            addresses[i] = addresses[--count];
        }
    }
    bytes_append(state, count, 4);
    for (Source *each = addresses; each < addresses + count; each++) {
        bytes_append(state, each->nic, 8);
        g_byte_array_append(state, each->source, sizeof(each->source));
    }
}

void addresses_decode(ByteReader *reader)
{
    uint32_t listed = bytes_get(reader, 4);

    for (uint32_t left = MIN(listed, MAX_ADDRESSES); left; left--) {
        uint64_t nic = bytes_get(reader, 8);
        const uint8_t *source = bytes_take(reader, ETH_ALEN + TAG_BYTES);

        if (source) {
            addresses_add(nic, source);
        }
    }
}

/* A reverse ARP request, as QEMU's own announcement is. */
static void address_announce(const Source *address)
{
    static const uint8_t request[] = {
        0x80, 0x35, 0, 1, 0x08, 0x00, ETH_ALEN, 4, 0, 3,
    };
    size_t source_bytes =
        address->source[ETH_ALEN] ? sizeof(address->source) : ETH_ALEN;
    uint8_t frame[ETH_ZLEN + TAG_BYTES] = {};
    uint8_t *at = frame + ETH_ALEN;

    memset(frame, 0xff, ETH_ALEN);
    at = mempcpy(at, address->source, source_bytes);
    at = mempcpy(at, request, sizeof(request));
    at = mempcpy(at, address->source, ETH_ALEN);
    memcpy(at + 4, address->source, ETH_ALEN);
    spec_net_give_peer(address->nic, frame, sizeof(frame));
}

static void addresses_announce_once(void *opaque)
{
    for (int i = 0; i < count; i++) {
        address_announce(&addresses[i]);
    }
    if (--others_timer.round > 0) {
        qemu_announce_timer_step(&others_timer);
    } else {
        qemu_announce_timer_del(&others_timer, true);
    }
}

void addresses_announce(void)
{
    qemu_announce_timer_reset(&others_timer, migrate_announce_params(),
                              QEMU_CLOCK_REALTIME, addresses_announce_once,
                              NULL);
    addresses_announce_once(NULL);
    qemu_announce_self(&own_timer, migrate_announce_params());
}
