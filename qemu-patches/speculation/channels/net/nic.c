/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The gate of each NIC queue.
 *
 * A send that a NIC still waits for is in no saved state.  So the backend
 * never gets the NIC's callback: it gets ours, and we complete the NIC's
 * sends, at the latest when a pause begins.
 */
#include "qemu/osdep.h"
#include <xxhash.h>
#include "net/net.h"
#include "net/queue.h"
#include "qemu/iov.h"
#include "standard-headers/linux/virtio_net.h"
#include "speculation/base/config.h"
#include "speculation/channels/net/nic.h"
#include "speculation/channels/net/packets.h"
#include "speculation/channels/net/stale.h"
#include "speculation/gate/input-log.h"
#include "speculation/gate/output.h"
#include "speculation/hooks.h"

/* QEMU's own bound on packets for a busy backend from a NIC that can't wait. */
#define BACKLOG_PACKETS 10000

typedef struct SpecNetChannel {
    SpecChannel channel;
    NetClientState *nc;
    Nic nic;
    bool backend_busy;      /* it has queued a packet and will call back */
    bool completing;        /* no send may be delayed now */
    NetPacketSent *delayed; /* the NIC waits for this call */
    bool input_waits;       /* the NIC's queue needs a flush */
} SpecNetChannel;

static GSList *first_queues; /* of SpecNetChannel, one for each NIC */
static NotifierList exit_notifiers;

static SpecNetChannel *net_channel(SpecChannel *channel)
{
    return container_of(channel, SpecNetChannel, channel);
}

/* An item's private member is the length of its virtio-net header. */
static SpecItem *net_item_new(const struct iovec *iov, int iovcnt,
                              size_t header_len)
{
    SpecItem *item = spec_item_new(iov_size(iov, iovcnt));

    iov_to_buf(iov, iovcnt, 0, item->data, item->gate.bytes);
    item->private = MIN(header_len, item->gate.bytes);
    return item;
}

/*
 * The header's length changes when the guest resets the device, which it may
 * have done since the packet was taken.  The longer forms only add fields
 * that may be zero.
 */
static void net_item_to_iov(SpecNetChannel *net, SpecItem *item,
                            struct iovec iov[3])
{
    static const struct virtio_net_hdr_v1_hash padding;
    size_t wanted = net->nc->peer->vnet_hdr_len;
    size_t kept = MIN(wanted, item->private);

    assert(wanted <= sizeof(padding));
    iov[0] = (struct iovec){ item->data, kept };
    iov[1] = (struct iovec){ (void *)&padding, wanted - kept };
    iov[2] = (struct iovec){ item->data + item->private,
                             item->gate.bytes - item->private };
}

static void net_backend_ready(NetClientState *nc, ssize_t len)
{
    nc->gate->backend_busy = false;
    spec_output_retry();
}

/*
 * The only way to the backend.  Returns false if it cannot take a frame now.
 *
 * Any frame draws the guest's traffic to this host, even one that needs no
 * standby.  So nothing leaves while the guest may run on another.
 */
static bool net_exit(SpecNetChannel *net, const struct iovec *iov, int iovcnt)
{
    SpecFrameLeaving frame = { net->nic.id, iov, iovcnt,
                               net->nc->peer->vnet_hdr_len };

    if (net->backend_busy || spec_packets_standby() == STANDBY_MAY_RUN) {
        return false;
    }
    notifier_list_notify(&exit_notifiers, &frame);
    net->backend_busy = true;
    if (qemu_net_forward(net->nc, iov, iovcnt, net_backend_ready)) {
        net->backend_busy = false;
    }
    return true;
}

void spec_net_add_exit_notifier(Notifier *notifier)
{
    notifier_list_add(&exit_notifiers, notifier);
}

static bool net_send(SpecChannel *channel, SpecItem *item)
{
    SpecNetChannel *net = net_channel(channel);
    NetClientState *backend = net->nc->peer;
    struct iovec iov[3] = { { item->data, item->gate.bytes } };
    int iovcnt = 1;

    if (!backend) {
        return true;
    }
    if (item->private != backend->vnet_hdr_len) {
        net_item_to_iov(net, item, iov);
        iovcnt = ARRAY_SIZE(iov);
    }
    if (!net_exit(net, iov, iovcnt)) {
        return false;
    }
    /* QEMU queues all packets of a stopped VM, but this one is overdue. */
    if (net->backend_busy && qemu_can_receive_packet(backend)) {
        qemu_flush_queued_packets(backend);
    }
    return true;
}

static bool net_must_wait(SpecNetChannel *net)
{
    return net->backend_busy || net->channel.blocked || spec_output_is_full();
}

/* For a NIC that cannot wait. */
static bool net_must_drop(SpecNetChannel *net)
{
    size_t held = net->channel.output.items.length + net->channel.flow_items;

    return (net->backend_busy && held >= BACKLOG_PACKETS) ||
           spec_output_pushes_back();
}

static bool net_may_bypass(SpecChannel *channel, SpecItem *item, uint64_t mark)
{
    return classify_may_bypass(&spec_classifier, &net_channel(channel)->nic,
                               spec_packets_frame(item), mark);
}

static ssize_t net_offer(NetClientState *nc, size_t header_len,
                         const struct iovec *iov, int iovcnt,
                         NetPacketSent *sent_cb)
{
    SpecNetChannel *net = nc->gate;
    size_t size = iov_size(iov, iovcnt);
    bool may_pass = header_len == nc->peer->vnet_hdr_len &&
                    !classify_needs_all(&spec_classifier, &net->nic) &&
                    spec_output_is_open(&net->channel);

    if (!may_pass || !net_exit(net, iov, iovcnt)) {
        if (!sent_cb && net_must_drop(net)) {
            return size;
        }
        spec_packets_hold(&net->channel, &net->nic,
                          net_item_new(iov, iovcnt, header_len));
    }

    if (sent_cb && net_must_wait(net) && !net->completing &&
        !speculation_is_paused()) {
        assert(!net->delayed);
        net->delayed = sent_cb;
        return 0;
    }
    return MAX(size, 1); /* 0 would promise a call of @sent_cb */
}

ssize_t speculation_net_send(NetClientState *nc, unsigned flags,
                             const struct iovec *iov, int iovcnt,
                             NetPacketSent *sent_cb)
{
    size_t header_len =
        flags & QEMU_NET_PACKET_FLAG_RAW ? 0 : nc->peer->vnet_hdr_len;
    uint8_t frame[SEGMENT_MAX_BUILT_BYTES];
    Segment probe;

    switch (stale_outgoing(nc->gate->nic.id, iov, iovcnt, header_len, &probe)) {
    case STALE_PASS:
        return net_offer(nc, header_len, iov, iovcnt, sent_cb);
    case STALE_PROBE:
        net_offer(nc, 0, &(struct iovec){ frame, segment_build(&probe, frame) },
                  1, NULL);
        break;
    case STALE_DROP:
        break;
    }
    return iov_size(iov, iovcnt);
}

static void net_complete_delayed(SpecNetChannel *net)
{
    NetPacketSent *sent_cb = net->delayed;

    if (sent_cb) {
        net->delayed = NULL;
        sent_cb(net->nc, 0);
    }
}

void speculation_net_complete(NetClientState *nc)
{
    SpecNetChannel *net = nc->gate;

    if (net && net->delayed) {
        net->completing = true;
        net_complete_delayed(net);
        net->completing = false;
    }
}

static void net_settle(SpecChannel *channel)
{
    speculation_net_complete(net_channel(channel)->nc);
}

static void net_resume(SpecChannel *channel)
{
    SpecNetChannel *net = net_channel(channel);
    NetClientState *nc = net->nc;

    if (!net_must_wait(net)) {
        net_complete_delayed(net);
    }
    if (net->input_waits && nc->peer && !spec_input_is_full(channel)) {
        net->input_waits = false;
        nc->receive_disabled = 0;
        /* If the NIC is not ready, it flushes the queue when it is. */
        if (qemu_can_send_packet(nc->peer)) {
            qemu_flush_queued_packets(nc);
        }
    }
}

bool speculation_net_can_receive(NetClientState *nc)
{
    if (spec_input_is_full(&nc->gate->channel)) {
        nc->gate->input_waits = true;
        return false;
    }
    return true;
}

void speculation_net_received(NetClientState *nc, const struct iovec *iov,
                              int iovcnt)
{
    SpecChannel *channel = &nc->gate->channel;

    if (nc->peer) {
        stale_incoming(nc->gate->nic.id, iov, iovcnt, nc->peer->vnet_hdr_len);
    }
    if (nc->peer &&
        spec_packets_received(&nc->gate->nic, iov, iovcnt,
                              nc->peer->vnet_hdr_len) &&
        spec_input_is_recorded(channel)) {
        spec_input_record(channel,
                          net_item_new(iov, iovcnt, nc->peer->vnet_hdr_len));
    }
}

static void net_replay(SpecChannel *channel, SpecItem *item)
{
    SpecNetChannel *net = net_channel(channel);
    NetClientState *nc = net->nc;

    if (nc->peer && !classify_input_is_doomed(&spec_classifier, &net->nic,
                                              spec_packets_frame(item))) {
        struct iovec iov[3];
        g_autofree uint8_t *packet = NULL;
        size_t size;

        net_item_to_iov(net, item, iov);
        size = iov_size(iov, ARRAY_SIZE(iov));
        packet = g_malloc(size);
        iov_to_buf(iov, ARRAY_SIZE(iov), 0, packet, size);
        qemu_net_queue_prepend(nc->incoming_queue, nc->peer, packet, size);
    }
    g_free(item);
}

static void net_rolled_back(SpecChannel *channel, bool drop_input)
{
    SpecNetChannel *net = net_channel(channel);
    NetClientState *nc = net->nc;

    if (drop_input && nc->peer) {
        qemu_net_queue_purge(nc->incoming_queue, nc->peer);
    }
    /* The loaded state knows nothing of a netdev_del since. */
    if (qemu_get_nic(nc)->peer_deleted && !nc->link_down) {
        nc->link_down = true;
        if (nc->info->link_status_changed) {
            nc->info->link_status_changed(nc);
        }
    }
    /* The NIC may have had no buffers, and have some again. */
    net->input_waits = true;
    /* The event that switched this off may just have been discarded. */
    nc->rxfilter_notify_enabled = 1;
}

/* Returns NULL if the NIC is gone or has no link. */
static SpecNetChannel *net_own_frame(uint64_t nic, const void *frame,
                                     size_t size, struct iovec iov[2])
{
    static const struct virtio_net_hdr_v1_hash no_offloads;

    for (GSList *link = first_queues; link; link = link->next) {
        SpecNetChannel *net = link->data;

        if (net->nic.id == nic && net->nc->peer && !net->nc->link_down) {
            iov[0] = (struct iovec){ (void *)&no_offloads,
                                     net->nc->peer->vnet_hdr_len };
            iov[1] = (struct iovec){ (void *)frame, size };
            return net;
        }
    }
    return NULL;
}

static void net_give_guest(uint64_t nic, const void *frame, size_t size)
{
    struct iovec iov[2];
    SpecNetChannel *net = net_own_frame(nic, frame, size, iov);

    if (net) {
        qemu_net_queue_append_iov(net->nc->incoming_queue, net->nc->peer,
                                  QEMU_NET_PACKET_FLAG_NONE, iov,
                                  ARRAY_SIZE(iov), NULL);
        net->input_waits = true;
        spec_output_retry();
    }
}

void spec_net_give_peer(uint64_t nic, const void *frame, size_t size)
{
    struct iovec iov[2];
    SpecNetChannel *net = net_own_frame(nic, frame, size, iov);

    if (net) {
        net_exit(net, iov, ARRAY_SIZE(iov));
    }
}

void spec_net_give(uint64_t nic, const Segment *segment, bool to_guest)
{
    uint8_t frame[SEGMENT_MAX_BUILT_BYTES];
    size_t size = segment_build(segment, frame);

    if (to_guest) {
        net_give_guest(nic, frame, size);
    } else {
        spec_net_give_peer(nic, frame, size);
    }
}

static const SpecChannelOps net_ops = {
    .send = net_send,
    .may_bypass = net_may_bypass,
    .replay = net_replay,
    .rolled_back = net_rolled_back,
    .settle = net_settle,
    .resume = net_resume,
};

bool spec_net_is_idle(void)
{
    SpecChannel *channel;

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        SpecNetChannel *net = net_channel(channel);

        if (channel->ops == &net_ops &&
            (channel->output.items.length || net->backend_busy ||
             net->delayed || classify_needs_all(&spec_classifier, &net->nic))) {
            return false;
        }
    }
    return !stale_is_watching();
}

void speculation_net_attach(NetClientState *nc)
{
    if (spec_config) {
        nc->gate = g_new0(SpecNetChannel, 1);
        nc->gate->nc = nc;
        nc->gate->nic = (Nic){ XXH3_64bits(nc->name, strlen(nc->name)),
                               &nc->gate->channel.origin };
        if (!nc->queue_index) {
            first_queues = g_slist_append(first_queues, nc->gate);
        }
        spec_channel_add(&nc->gate->channel, &net_ops,
                         SPECULATION_CHANNEL_KIND_NET,
                         nc->peer ? nc->peer->name : nc->name, nc->name);
    }
}

void speculation_net_detach(NetClientState *nc)
{
    if (nc->gate) {
        /* The backend may have a packet with our callback. */
        qemu_purge_queued_packets(nc);
        spec_channel_remove(&nc->gate->channel);
        first_queues = g_slist_remove(first_queues, nc->gate);
        g_clear_pointer(&nc->gate, g_free);
    }
}
