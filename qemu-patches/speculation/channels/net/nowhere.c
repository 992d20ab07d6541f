/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The backend of each NIC of an isolated VM.  It drops every frame, but has the
 * queues and offloads of the one that it stands for, as the guest expects.
 */
#include "qemu/osdep.h"
#include "net/net.h"
#include "qapi/qapi-types-net.h"
#include "qemu/iov.h"
#include "speculation/base/config.h"
#include "speculation/hooks.h"

static ssize_t nowhere_receive(NetClientState *nc, const struct iovec *iov,
                               int iovcnt)
{
    return iov_size(iov, iovcnt);
}

static bool nowhere_has(NetClientState *nc)
{
    return true;
}

static bool nowhere_has_length(NetClientState *nc, int length)
{
    return true;
}

static void nowhere_set_length(NetClientState *nc, int length)
{
}

static NetClientInfo plain_info = {
    .type = NET_CLIENT_DRIVER_NONE,
    .size = sizeof(NetClientState),
    .receive_iov = nowhere_receive,
};

static NetClientInfo tap_info = {
    .type = NET_CLIENT_DRIVER_NONE,
    .size = sizeof(NetClientState),
    .receive_iov = nowhere_receive,
    .has_ufo = nowhere_has,
    .has_uso = nowhere_has,
    .has_vnet_hdr = nowhere_has,
    .has_vnet_hdr_len = nowhere_has_length,
    .set_vnet_hdr_len = nowhere_set_length,
};

static unsigned tap_queues(const NetdevTapOptions *tap)
{
    g_auto(GStrv) fds = g_strsplit(tap->fds ?: "", ":", -1);

    return MIN(MAX(tap->has_queues ? tap->queues : g_strv_length(fds), 1),
               MAX_QUEUE_NUM);
}

bool speculation_replace_netdev(const Netdev *netdev, NetClientState *peer)
{
    const NetdevTapOptions *tap =
        netdev->type == NET_CLIENT_DRIVER_TAP ? &netdev->u.tap : NULL;
    bool has_header = tap ? !tap->has_vnet_hdr || tap->vnet_hdr
                          : netdev->type == NET_CLIENT_DRIVER_BRIDGE;

    if (!spec_config || !spec_config->isolate ||
        netdev->type == NET_CLIENT_DRIVER_NIC ||
        netdev->type == NET_CLIENT_DRIVER_HUBPORT) {
        return false;
    }
    for (unsigned i = 0; i < (tap && !peer ? tap_queues(tap) : 1); i++) {
        qemu_new_net_client(has_header ? &tap_info : &plain_info, peer,
                            "nowhere", netdev->id);
    }
    return true;
}
