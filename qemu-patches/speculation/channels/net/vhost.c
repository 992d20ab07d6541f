/* SPDX-License-Identifier: GPL-2.0-or-later */
/* vhost-net runs while the shortcut around the gate is open. */
#include "qemu/osdep.h"
#include "hw/virtio/virtio-net.h"
#include "monitor/monitor.h"
#include "net/vhost_net.h"
#include "qemu/error-report.h"
#include "speculation/base/config.h"
#include "speculation/channels/net/nic.h"
#include "speculation/gate/shortcut.h"
#include "speculation/hooks.h"

#define VHOST_DEVICE "/dev/vhost-net"

/* A kick or an interrupt may have been on its way to or from the kernel. */
static void vhost_hand_back(VirtIONet *net)
{
    VirtIODevice *vdev = VIRTIO_DEVICE(net);
    int queues = net->multiqueue ? net->max_queue_pairs : 1;

    for (int i = 0; i < queues; i++) {
        net->vqs[i].tx_waiting = 1;
    }
    VIRTIO_DEVICE_GET_CLASS(vdev)->set_status(vdev, vdev->status);
    for (int i = 0; i < queues; i++) {
        virtio_notify(vdev, net->vqs[i].rx_vq);
        virtio_notify(vdev, net->vqs[i].tx_vq);
    }
}

static int vhost_follow_device(Object *obj, void *opaque)
{
    VirtIODevice *vdev = (void *)object_dynamic_cast(obj, TYPE_VIRTIO_NET);

    if (!vdev || !DEVICE(vdev)->realized) {
        return 0;
    }
    if (spec_shortcut_is_open()) {
        VIRTIO_DEVICE_GET_CLASS(vdev)->set_status(vdev, vdev->status);
    } else if (vdev->vhost_started) {
        vhost_hand_back(VIRTIO_NET(vdev));
    }
    return 0;
}

static void vhost_follow(void)
{
    object_child_foreach_recursive(qdev_get_machine(), vhost_follow_device,
                                   NULL);
}

/*
 * The guest is offered all that QEMU can do, so that its state loads on a host
 * without vhost and the other way round.
 */
static bool vhost_can_serve(VirtIONet *net, VHostNetState *vhost)
{
    VirtIODevice *vdev = VIRTIO_DEVICE(net);
    /* QEMU sees to these two, whether or not the kernel offers them. */
    uint64_t needed = vdev->guest_features & ~BIT_ULL(VIRTIO_F_RING_RESET) &
                      ~BIT_ULL(VIRTIO_NET_F_MTU);

    return vhost_net_get_features(vhost, needed) == needed &&
           (!virtio_vdev_has_feature(vdev, VIRTIO_NET_F_RSS) ||
            ebpf_rss_is_loaded(&net->ebpf_rss));
}

bool speculation_allows_vhost(NetClientState *nc)
{
    return !nc->gate ||
           (spec_shortcut_is_open() &&
            vhost_can_serve(qemu_get_nic_opaque(nc), get_vhost_net(nc->peer)));
}

bool speculation_replaces_vhost(const char *netdev, const char *vhostfd)
{
    static const SpecShortcutUser user = {
        .is_ready = spec_net_is_idle,
        .follow = vhost_follow,
    };
    int fd;

    if (!spec_config) {
        return false;
    }
    /* These need to see every packet, always. */
    if (spec_config->xsync || spec_config->early_explicit) {
        fd = vhostfd ? monitor_fd_param(monitor_cur(), vhostfd, NULL) : -1;
        if (fd >= 0) {
            close(fd);
        }
        return true;
    }
    if (!vhostfd && access(VHOST_DEVICE, R_OK | W_OK)) {
        warn_report_once(
            "speculation: netdev '%s' runs without vhost: " VHOST_DEVICE ": %s",
            netdev, strerror(errno));
        return true;
    }
    spec_shortcut_use(&user);
    return false;
}
