/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Frames over a connection. */
#include "qemu/osdep.h"
#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include "block/aio-wait.h"
#include "qapi/error.h"
#include "qemu/iov.h"
#include "qemu/lockable.h"
#include "qemu/stats64.h"
#include "qemu/timer.h"
#include "speculation/base/clock.h"
#include "speculation/core/bytes.h"
#include "speculation/features/replica/link/link.h"

#define HANDSHAKE_TIMEOUT_MS 5000
#define HEARTBEATS_PER_TIMEOUT 4
/* A reader that is this long over one frame no longer counts as alive. */
#define STUCK_MS 10000
#define LAST_WORD_MS 200
/* How often a blocked write looks whether it should give up. */
#define WRITE_POLL_MS 20

struct Link {
    QIOChannel *channel;
    int fd;
    const LinkOps *ops;
    QEMUBH *on_end;
    QemuThread reader, writer;
    GAsyncQueue *jobs; /* the link itself is a job that only wakes the writer */
    Stat64 traffic;
    Stat64 sent;
    Stat64 work_ends; /* what @sent was after the last bytes of no heartbeat */
    uint64_t work_delivered; /* the main loop's */
    int64_t handshake_ends_ms;

    /* GnuTLS is not safe from two threads when it changes keys. */
    QemuMutex channel_lock;

    /* Atomic */
    int timeout_ms; /* 0 during the handshake */
    bool closing;
    bool ended;
    int64_t busy_since_ms; /* while the reader handles a frame, else 0 */
    int64_t give_up_ms;    /* for blocked writes; 0 is never */
    int64_t spoke_ms;      /* when the last frame was sent */
    bool was_silent;       /* for so long that the peer may have given up */

    QemuMutex send_lock;
    uint64_t frames_sent;
    bool broken; /* part of a frame is missing */

    /* The reader's, until it has ended */
    Error *error;
    int64_t heard_ms;
    bool hung_up;
};

static bool link_poll(Link *link, GIOCondition condition, int timeout_ms)
{
    GPollFD fd = { .fd = link->fd, .events = condition };

    return g_poll(&fd, 1, timeout_ms) != 0;
}

/* These never block. */
static ssize_t link_try_write(Link *link, struct iovec *iov, unsigned count)
{
    QEMU_LOCK_GUARD(&link->channel_lock);
    return qio_channel_writev(link->channel, iov, count, NULL);
}

static ssize_t link_try_read(Link *link, void *buffer, size_t length,
                             Error **errp)
{
    QEMU_LOCK_GUARD(&link->channel_lock);
    return qio_channel_read(link->channel, buffer, length, errp);
}

static bool link_write(Link *link, struct iovec *iov, unsigned count,
                       bool is_work)
{
    while (iov_size(iov, count)) {
        ssize_t written = link_try_write(link, iov, count);
        int64_t give_up_ms = qatomic_read(&link->give_up_ms);

        if (written == QIO_CHANNEL_ERR_BLOCK) {
            if (give_up_ms && spec_now_ms() > give_up_ms) {
                return false;
            }
            link_poll(link, G_IO_OUT, WRITE_POLL_MS);
        } else if (written < 0) {
            return false;
        } else {
            stat64_add(&link->traffic, written);
            stat64_add(&link->sent, written);
            stat64_max(&link->work_ends, is_work ? stat64_get(&link->sent) : 0);
            iov_discard_front(&iov, &count, written);
        }
    }
    return true;
}

static bool link_is_overdue(Link *link)
{
    int timeout_ms = qatomic_read(&link->timeout_ms);

    return timeout_ms &&
           spec_now_ms() - qatomic_load_acquire(&link->spoke_ms) >= timeout_ms;
}

static void link_send_frame(Link *link, StreamFrameType type,
                            const void *payload, size_t length)
{
    uint8_t head[STREAM_GREETING_BYTES + STREAM_HEAD_BYTES];
    struct iovec iov[] = { { head, 0 }, { (void *)payload, length } };

    QEMU_LOCK_GUARD(&link->send_lock);
    if (!link->frames_sent) {
        stream_greeting_encode(head);
        iov[0].iov_len = STREAM_GREETING_BYTES;
    }
    stream_head_encode(head + iov[0].iov_len, link->frames_sent++, type,
                       payload, length);
    iov[0].iov_len += STREAM_HEAD_BYTES;
    link->broken = link->broken ||
                   !link_write(link, iov, length ? 2 : 1, type != STREAM_PING);
    if (link_is_overdue(link)) {
        qatomic_set(&link->was_silent, true);
    }
    qatomic_store_release(&link->spoke_ms, spec_now_ms());
}

void link_send(Link *link, StreamFrameType type, const void *payload,
               size_t length)
{
    if (!qatomic_read(&link->closing)) {
        link_send_frame(link, type, payload, length);
    }
}

static bool link_reader_is_stuck(Link *link)
{
    int64_t since_ms = qatomic_read(&link->busy_since_ms);

    return since_ms && spec_now_ms() - since_ms > STUCK_MS;
}

static void *link_writer(void *opaque)
{
    Link *link = opaque;

    while (!qatomic_read(&link->closing)) {
        int64_t timeout_ms = qatomic_read(&link->timeout_ms);
        void *job = timeout_ms ? g_async_queue_timeout_pop(
                                     link->jobs,
                                     timeout_ms * 1000 / HEARTBEATS_PER_TIMEOUT)
                               : g_async_queue_pop(link->jobs);

        if (job && job != link) {
            link->ops->work(link, job);
        } else if (!job && !link_reader_is_stuck(link)) {
            link_send(link, STREAM_PING, NULL, 0);
        }
    }
    return NULL;
}

/*
 * A peer that has timed out in a partition resets the connection once that
 * heals, and its last word is lost.  It was unheard for most of the timeout.
 */
static bool link_may_have_timed_out(Link *link)
{
    return link_is_overdue(link) || qatomic_read(&link->was_silent) ||
           spec_now_ms() - link->heard_ms > qatomic_read(&link->timeout_ms) / 2;
}

static bool link_read(Link *link, void *buffer, size_t length, Error **errp)
{
    while (length) {
        int timeout_ms = qatomic_read(&link->timeout_ms);
        int64_t handshake_ms = link->handshake_ends_ms - spec_now_ms();
        ssize_t got;

        if (!timeout_ms && handshake_ms <= 0) {
            error_setg(
                errp,
                "the peer was silent, or did not finish the handshake within %d s",
                HANDSHAKE_TIMEOUT_MS / 1000);
            return false;
        }
        got = link_try_read(link, buffer, length, errp);
        if (got == QIO_CHANNEL_ERR_BLOCK) {
            if (!link_poll(link, G_IO_IN, timeout_ms ?: handshake_ms) &&
                timeout_ms) {
                error_setg(errp, "the peer was silent for %d ms", timeout_ms);
                return false;
            }
        } else if (got <= 0) {
            if (!got) {
                error_setg(errp, "the peer closed the connection");
            }
            link->hung_up = !link_may_have_timed_out(link);
            return false;
        } else {
            link->heard_ms = spec_now_ms();
            stat64_add(&link->traffic, got);
            buffer += got;
            length -= got;
        }
    }
    return true;
}

bool link_blame_peer(GError *error, Error **errp)
{
    error_setg(errp, "the peer %s", error->message);
    g_error_free(error);
    return false;
}

static bool link_read_greeting(Link *link, Error **errp)
{
    uint8_t greeting[STREAM_GREETING_BYTES];
    GError *error = NULL;

    if (!link_read(link, greeting, sizeof(greeting), errp)) {
        return false;
    }
    if (!stream_greeting_check(greeting, &error)) {
        /* Our own greeting tells the peer what is wrong. */
        link_send(link, STREAM_PING, NULL, 0);
        return link_blame_peer(error, errp);
    }
    return true;
}

static bool link_read_frame(Link *link, uint64_t index, uint8_t *payload,
                            Error **errp)
{
    uint8_t bytes[STREAM_HEAD_BYTES];
    GError *error = NULL;
    StreamHead head;
    bool going;

    if (!link_read(link, bytes, sizeof(bytes), errp)) {
        return false;
    }
    if (!stream_head_decode(bytes, index, &head, &error)) {
        return link_blame_peer(error, errp);
    }
    if (!link_read(link, payload, head.length, errp)) {
        return false;
    }
    if (!stream_payload_check(&head, payload, &error)) {
        return link_blame_peer(error, errp);
    }
    qatomic_set(&link->busy_since_ms, spec_now_ms());
    going = (head.type == STREAM_PING && !head.length) ||
            link->ops->received(link, head.type, payload, head.length, errp);
    qatomic_set(&link->busy_since_ms, 0);
    return going;
}

static void *link_reader(void *opaque)
{
    Link *link = opaque;
    g_autofree uint8_t *payload = g_malloc(STREAM_MAX_PAYLOAD);
    bool going = link_read_greeting(link, &link->error);

    for (uint64_t index = 0; going && !qatomic_read(&link->closing); index++) {
        going = link_read_frame(link, index, payload, &link->error);
    }
    if (qatomic_read(&link->closing)) {
        g_clear_pointer(&link->error, error_free);
    }
    if (link->ops->ending) {
        link->ops->ending();
    }
    qatomic_store_release(&link->ended, true);
    qemu_bh_schedule(link->on_end);
    aio_wait_kick();
    return NULL;
}

Link *link_new(QIOChannel *channel, int fd, const LinkOps *ops, QEMUBH *on_end)
{
    Link *link = g_new0(Link, 1);

    link->channel = channel;
    link->fd = fd;
    link->ops = ops;
    link->on_end = on_end;
    link->jobs = g_async_queue_new();
    link->handshake_ends_ms = spec_now_ms() + HANDSHAKE_TIMEOUT_MS;
    qemu_mutex_init(&link->channel_lock);
    qemu_mutex_init(&link->send_lock);
    qemu_thread_create(&link->reader, "spec-link-read", link_reader, link,
                       QEMU_THREAD_JOINABLE);
    qemu_thread_create(&link->writer, "spec-link-write", link_writer, link,
                       QEMU_THREAD_JOINABLE);
    return link;
}

void link_establish(Link *link, int timeout_ms)
{
    qatomic_set(&link->timeout_ms, timeout_ms);
    link_submit(link, link);
}

void link_submit(Link *link, void *job)
{
    g_async_queue_push(link->jobs, job);
}

void link_send_number(Link *link, StreamFrameType type, uint64_t number)
{
    uint8_t bytes[8];

    bytes_put(bytes, number, sizeof(bytes));
    link_send(link, type, bytes, sizeof(bytes));
}

bool link_has_ended(Link *link)
{
    return qatomic_load_acquire(&link->ended);
}

bool link_peer_has_hung_up(Link *link)
{
    return link_has_ended(link) && link->hung_up;
}

bool link_is_ending(Link *link)
{
    struct pollfd fd = { .fd = link->fd, .events = POLLRDHUP };

    return link_has_ended(link) || poll(&fd, 1, 0) > 0;
}

uint64_t link_traffic(Link *link)
{
    return stat64_get(&link->traffic);
}

uint64_t link_work_progress(Link *link)
{
    uint64_t work_ends = stat64_get(&link->work_ends);
    uint64_t delivered = stat64_get(&link->sent);
    int queued = 0;

    /* The socket's buffer can hold many seconds of a slow link. */
    ioctl(link->fd, SIOCOUTQ, &queued);
    delivered -= MIN(queued, delivered);
    link->work_delivered = MAX(link->work_delivered, MIN(delivered, work_ends));
    return work_ends + link->work_delivered;
}

Error *link_close(Link *link, StreamFrameType last_word)
{
    Error *error;

    qatomic_set(&link->give_up_ms,
                spec_now_ms() + (last_word ? LAST_WORD_MS : 0));
    qatomic_set(&link->closing, true);
    link_submit(link, link);
    if (last_word) {
        link_send_frame(link, last_word, NULL, 0);
    }
    shutdown(link->fd, SHUT_RDWR);

    /* The reader may need the main context to finish with the disks. */
    AIO_WAIT_WHILE(NULL, !link_has_ended(link));
    qemu_thread_join(&link->reader);
    qemu_thread_join(&link->writer);

    error = link->error;
    g_async_queue_unref(link->jobs);
    qemu_mutex_destroy(&link->channel_lock);
    qemu_mutex_destroy(&link->send_lock);
    object_unref(link->channel);
    g_free(link);
    return error;
}
