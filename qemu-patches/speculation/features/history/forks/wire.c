/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Frames the messages.  A QIOChannel could not time out. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/features/history/forks/wire.h"
#include "speculation/features/history/keep/head.h"

#define VERSION 1

typedef union Control {
    struct cmsghdr align;
    char bytes[CMSG_SPACE(sizeof(int))];
} Control;

void wire_message_free(WireMessage *message)
{
    g_clear_pointer(&message->data, g_bytes_unref);
    if (message->fd >= 0) {
        close(message->fd);
    }
    g_free(message);
}

void wire_set_timeout(int socket, unsigned seconds)
{
    struct timeval timeout = { .tv_sec = seconds };

    g_unix_set_fd_nonblocking(socket, false, NULL);
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout));
    setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout));
}

static bool wire_fail_io(ssize_t result, Error **errp)
{
    error_setg(errp, "the other QEMU %s. See its log",
               result < 0 && errno == EAGAIN ? "does not answer" : "has gone");
    return false;
}

bool wire_fail(Error **errp)
{
    error_setg(errp, "the other QEMU has sent nonsense");
    return false;
}

static bool wire_write(int socket, const void *data, size_t length, int fd,
                       Error **errp)
{
    struct iovec iov = { (void *)data, length };
    struct msghdr message = { .msg_iov = &iov, .msg_iovlen = 1 };
    Control control = { .align = { .cmsg_len = CMSG_LEN(sizeof(fd)),
                                   .cmsg_level = SOL_SOCKET,
                                   .cmsg_type = SCM_RIGHTS } };

    if (fd >= 0) {
        memcpy(CMSG_DATA(&control.align), &fd, sizeof(fd));
        message.msg_control = &control;
        message.msg_controllen = sizeof(control);
    }
    while (iov.iov_len) {
        ssize_t sent = RETRY_ON_EINTR(sendmsg(socket, &message, MSG_NOSIGNAL));

        if (sent <= 0) {
            return wire_fail_io(sent, errp);
        }
        iov = (struct iovec){ iov.iov_base + sent, iov.iov_len - sent };
        message.msg_controllen = 0;
    }
    return true;
}

bool wire_send(int socket, WireHeader header, const void *data, int fd,
               Error **errp)
{
    header.version = VERSION;
    return wire_write(socket, &header, sizeof(header), fd, errp) &&
           wire_write(socket, data, header.length, -1, errp);
}

bool wire_send_bytes(int socket, WireHeader header, GBytes *bytes, Error **errp)
{
    header.length = g_bytes_get_size(bytes);
    return wire_send(socket, header, g_bytes_get_data(bytes, NULL), -1, errp);
}

bool wire_send_chunk(int socket, const Chunk *chunk, Error **errp)
{
    return wire_send(socket,
                     (WireHeader){ WIRE_CHUNK, .length = chunk_size(chunk) },
                     chunk, -1, errp);
}

/* Takes a descriptor only while *@fd is -1. */
static bool wire_read(int socket, void *data, size_t length, int *fd,
                      Error **errp)
{
    struct iovec iov = { data, length };

    while (iov.iov_len) {
        Control control = {};
        struct msghdr message = {
            .msg_iov = &iov,
            .msg_iovlen = 1,
            .msg_control = &control,
            .msg_controllen = *fd < 0 ? CMSG_LEN(sizeof(*fd)) : 0,
        };
        ssize_t got =
            RETRY_ON_EINTR(recvmsg(socket, &message, MSG_CMSG_CLOEXEC));

        if (got <= 0) {
            return wire_fail_io(got, errp);
        }
        if (message.msg_controllen && control.align.cmsg_type == SCM_RIGHTS) {
            memcpy(fd, CMSG_DATA(&control.align), sizeof(*fd));
        }
        iov = (struct iovec){ iov.iov_base + got, iov.iov_len - got };
    }
    return true;
}

WireMessage *wire_receive(int socket, Error **errp)
{
    g_autoptr(WireMessage) message = g_new0(WireMessage, 1);
    WireHeader *header = &message->header;
    void *data;

    message->fd = -1;
    if (!wire_read(socket, header, sizeof(*header), &message->fd, errp)) {
        return NULL;
    }
    if (header->version != VERSION || header->length > HEAD_MAX_BYTES) {
        error_setg(errp, "the other QEMU is of another release. Start the "
                         "parent again");
        return NULL;
    }
    data = g_malloc(header->length);
    message->data = g_bytes_new_take(data, header->length);
    return wire_read(socket, data, header->length, &message->fd, errp)
               ? g_steal_pointer(&message)
               : NULL;
}

const Chunk *wire_chunk(const WireMessage *message, Error **errp)
{
    const Chunk *chunk = g_bytes_get_data(message->data, NULL);

    if (message->header.type != WIRE_CHUNK ||
        message->header.length < offsetof(Chunk, data) ||
        chunk->count > CHUNK_BLOCKS ||
        message->header.length != chunk_size(chunk)) {
        wire_fail(errp);
        return NULL;
    }
    return chunk;
}
