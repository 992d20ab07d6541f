/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A controller's own connection to QEMU: quicker than QMP, able to hand out
 * descriptors, and closed by the kernel when the controller dies.
 *
 * It is one end of a Unix stream socket pair, which the controller has passed
 * with getfd.  A message is a little-endian header, and then its payload:
 *
 *     u16 type, u16 number of descriptors, u32 length of the payload
 *
 * Descriptors go to the controller only.  Call with the BQL.
 */
#ifndef SPECULATION_BASE_CONTROLLER_LINK_H
#define SPECULATION_BASE_CONTROLLER_LINK_H

#include "qemu/units.h"

#define CONTROLLER_LINK_MAX_PAYLOAD (16 * MiB)
#define CONTROLLER_LINK_MAX_FDS 16

typedef struct ControllerLink ControllerLink;

/*
 * Called from the main loop itself, so they may pause the VM, and never from
 * within a function of this file.  Both may free the link.
 */
typedef struct ControllerLinkOps {
    /* Returns false for a malformed message, which ends the link. */
    bool (*message)(void *opaque, uint16_t type, const uint8_t *payload,
                    size_t length);

    /*
     * The controller has gone, has sent nonsense, or has left 64 MiB unread.
     * Nothing more comes or goes; the owner still has to free the link.
     */
    void (*closed)(void *opaque);
} ControllerLinkOps;

/* Takes the socket that the current monitor knows as @fd_name.  Or -1. */
int spec_take_socket(const char *fd_name, Error **errp);

/* Makes a link of such a socket. */
ControllerLink *controller_link_open(const char *fd_name,
                                     const ControllerLinkOps *ops, void *opaque,
                                     Error **errp);

/* Drops what is still unsent.  Does not call @closed. */
void controller_link_free(ControllerLink *link);

/*
 * Sends the concatenation of @iov.  Never blocks, and a failure shows as
 * @closed.  The caller keeps @iov and @fds.
 */
void controller_link_send(ControllerLink *link, uint16_t type,
                          const struct iovec *iov, int iovcnt, const int *fds,
                          int fd_count);

#endif
