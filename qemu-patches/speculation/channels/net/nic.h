/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The gate of each NIC queue.  @nic is as in FlowKey.  BQL. */
#ifndef SPECULATION_CHANNELS_NET_NIC_H
#define SPECULATION_CHANNELS_NET_NIC_H

#include "qemu/notify.h"
#include "speculation/core/net/segment.h"

/* A frame is about to leave.  It begins at @offset. */
typedef struct SpecFrameLeaving {
    uint64_t nic;
    const struct iovec *iov;
    int iovcnt;
    size_t offset;
} SpecFrameLeaving;

/* @notifier gets a SpecFrameLeaving for each, and must not send. */
void spec_net_add_exit_notifier(Notifier *notifier);

/* Whether no NIC has a packet on its way, or needs to see the next ones. */
bool spec_net_is_idle(void);

/* Frames of our own for the guest of a NIC, or its peer.  They may get lost. */
void spec_net_give(uint64_t nic, const Segment *segment, bool to_guest);
void spec_net_give_peer(uint64_t nic, const void *frame, size_t size);

#endif
