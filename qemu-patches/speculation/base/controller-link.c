/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A controller's own connection to QEMU. */
#include "qemu/osdep.h"
#include "io/channel-socket.h"
#include "monitor/monitor.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/error-report.h"
#include "qemu/iov.h"
#include "qemu/main-loop.h"
#include "speculation/base/controller-link.h"

#define HEADER_SIZE 8
#define READ_SIZE (64 * KiB)
#define MAX_UNSENT (64 * MiB)

typedef struct Outgoing {
    GArray *fds; /* ours until the first byte has gone */
    size_t size;
    size_t sent;
    uint8_t bytes[];
} Outgoing;

struct ControllerLink {
    QIOChannel *channel;
    int fd;
    const ControllerLinkOps *ops;
    void *opaque;
    GByteArray *input;
    GQueue output;
    size_t unsent;
    QEMUBH *closed_bh;
    bool awaits_room;
    bool has_ended;
    bool is_dispatching;
    bool is_abandoned; /* freed by a callback, and to go when that returns */
};

static void link_readable(void *opaque);
static void link_writable(void *opaque);

static void fd_clear(void *fd)
{
    close(*(int *)fd);
}

static void outgoing_free(void *opaque)
{
    Outgoing *message = opaque;

    g_array_unref(message->fds);
    g_free(message);
}

/* @complaint is NULL if the controller has simply gone. */
static void link_end(ControllerLink *link, const char *complaint)
{
    if (link->has_ended) {
        return;
    }
    if (complaint) {
        warn_report("speculation: dropping a controller: %s", complaint);
    }
    link->has_ended = true;
    qemu_set_fd_handler(link->fd, NULL, NULL, NULL);
    qio_channel_shutdown(link->channel, QIO_CHANNEL_SHUTDOWN_BOTH, NULL);
    g_queue_clear_full(&link->output, outgoing_free);
    qemu_bh_schedule(link->closed_bh);
}

static void link_report_closed(void *opaque)
{
    ControllerLink *link = opaque;

    link->ops->closed(link->opaque);
}

static void link_writable(void *opaque)
{
    ControllerLink *link = opaque;
    Outgoing *message;

    while ((message = g_queue_peek_head(&link->output))) {
        struct iovec rest = { message->bytes + message->sent,
                              message->size - message->sent };
        int *fds = message->fds->len ? (int *)message->fds->data : NULL;
        ssize_t sent = qio_channel_writev_full(link->channel, &rest, 1, fds,
                                               message->fds->len, 0, NULL);

        if (sent == QIO_CHANNEL_ERR_BLOCK) {
            break;
        }
        if (sent < 0) {
            link_end(link, NULL);
            return;
        }
        g_array_set_size(message->fds, 0);
        message->sent += sent;
        link->unsent -= sent;
        if (message->sent == message->size) {
            outgoing_free(g_queue_pop_head(&link->output));
        }
    }
    if (link->awaits_room != !!message) {
        link->awaits_room = message;
        qemu_set_fd_handler(link->fd, link_readable,
                            message ? link_writable : NULL, link);
    }
}

void controller_link_send(ControllerLink *link, uint16_t type,
                          const struct iovec *iov, int iovcnt, const int *fds,
                          int fd_count)
{
    size_t length = iov_size(iov, iovcnt);
    Outgoing *message;

    assert(length <= CONTROLLER_LINK_MAX_PAYLOAD);
    assert(fd_count <= CONTROLLER_LINK_MAX_FDS);
    if (link->unsent > MAX_UNSENT) {
        link_end(link, "it does not read its messages");
    }
    if (link->has_ended) {
        return;
    }

    message = g_malloc(sizeof(*message) + HEADER_SIZE + length);
    message->fds = g_array_new(false, false, sizeof(int));
    g_array_set_clear_func(message->fds, fd_clear);
    message->size = HEADER_SIZE + length;
    message->sent = 0;
    stw_le_p(message->bytes, type);
    stw_le_p(message->bytes + 2, fd_count);
    stl_le_p(message->bytes + 4, length);
    iov_to_buf(iov, iovcnt, 0, message->bytes + HEADER_SIZE, length);
    g_queue_push_tail(&link->output, message);
    link->unsent += message->size;

    for (int i = 0; i < fd_count; i++) {
        int copy = qemu_dup(fds[i]);

        if (copy < 0) {
            link_end(link, strerror(errno));
            return;
        }
        g_array_append_val(message->fds, copy);
    }
    if (!link->awaits_room) {
        link_writable(link);
    }
}

/* Returns the size of the message at @offset, or 0 if there is none to take. */
static size_t link_dispatch(ControllerLink *link, size_t offset)
{
    const uint8_t *header = link->input->data + offset;
    size_t available = link->input->len - offset;
    size_t length;

    if (link->has_ended || available < HEADER_SIZE) {
        return 0;
    }
    length = (uint32_t)ldl_le_p(header + 4);
    if (lduw_le_p(header + 2) || length > CONTROLLER_LINK_MAX_PAYLOAD) {
        link_end(link, "it has sent a malformed header");
        return 0;
    }
    if (available < HEADER_SIZE + length) {
        return 0;
    }
    if (!link->ops->message(link->opaque, lduw_le_p(header),
                            header + HEADER_SIZE, length)) {
        link_end(link, "it has sent a malformed message");
    }
    return HEADER_SIZE + length;
}

static void link_readable(void *opaque)
{
    ControllerLink *link = opaque;
    size_t had = link->input->len, taken = 0, size;
    ssize_t got;

    g_byte_array_set_size(link->input, had + READ_SIZE);
    got = qio_channel_read(link->channel, (char *)link->input->data + had,
                           READ_SIZE, NULL);
    g_byte_array_set_size(link->input, had + MAX(got, 0));
    if (got <= 0) {
        if (got != QIO_CHANNEL_ERR_BLOCK) {
            link_end(link, NULL);
        }
        return;
    }

    link->is_dispatching = true;
    while ((size = link_dispatch(link, taken))) {
        taken += size;
    }
    link->is_dispatching = false;
    g_byte_array_remove_range(link->input, 0, taken);
    if (link->is_abandoned) {
        controller_link_free(link);
    }
}

static bool fd_is_unix_stream(int fd)
{
    int domain, type;
    socklen_t size = sizeof(int);

    return !getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size) &&
           !getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) &&
           domain == AF_UNIX && type == SOCK_STREAM;
}

int spec_take_socket(const char *fd_name, Error **errp)
{
    int fd = monitor_get_fd(monitor_cur(), fd_name, errp);

    if (fd >= 0 && !fd_is_unix_stream(fd)) {
        error_setg(errp,
                   "Descriptor '%s' is no Unix stream socket. Pass one end of "
                   "a socket pair",
                   fd_name);
        close(fd);
        return -1;
    }
    return fd;
}

ControllerLink *controller_link_open(const char *fd_name,
                                     const ControllerLinkOps *ops, void *opaque,
                                     Error **errp)
{
    int fd = spec_take_socket(fd_name, errp);
    QIOChannelSocket *socket;
    ControllerLink *link;

    if (fd < 0) {
        return NULL;
    }
    socket = qio_channel_socket_new_fd(fd, errp);
    if (!socket) {
        close(fd);
        return NULL;
    }

    link = g_new(ControllerLink, 1);
    *link = (ControllerLink){
        .channel = QIO_CHANNEL(socket),
        .fd = fd,
        .ops = ops,
        .opaque = opaque,
        .input = g_byte_array_new(),
        /* Like descriptor handlers, this context never runs inside a drain. */
        .closed_bh =
            aio_bh_new(iohandler_get_aio_context(), link_report_closed, link),
    };
    qio_channel_set_blocking(link->channel, false, &error_abort);
    qemu_set_fd_handler(fd, link_readable, NULL, link);
    return link;
}

void controller_link_free(ControllerLink *link)
{
    link_end(link, NULL);
    if (link->is_dispatching) {
        link->is_abandoned = true;
        return;
    }
    qemu_bh_delete(link->closed_bh);
    object_unref(link->channel);
    g_byte_array_unref(link->input);
    g_free(link);
}
