/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Copies of what an NBD server has got since its last flush.  They are kept
 * below the image's format, whose metadata nobody else could write again.
 */
#include "qemu/osdep.h"

#include "qemu/lockable.h"
#include "qemu/units.h"
#include "speculation/nbd-hooks.h"

#define MAX_UNFLUSHED_BYTES (64 * MiB)
/* So that requests without data count too. */
#define REQUEST_BYTES 512
#define MAX_ERROR_BYTES (64 * KiB)

typedef enum KeptState {
    KEPT_IN_FLIGHT,
    KEPT_WRITTEN,
    KEPT_FAILED,
} KeptState;

struct NBDKeptRequest {
    NBDRequest request;
    KeptState state; /* atomic */
    uint64_t number; /* in a flush: it covers the requests below this */
    size_t size;
    char data[];
};

struct NBDUnflushed {
    QemuMutex lock;
    GQueue requests; /* as they began, with a reference each */
    uint64_t next;
    uint64_t bytes;
};

NBDUnflushed *nbd_unflushed_new(void)
{
    NBDUnflushed *unflushed = g_new0(NBDUnflushed, 1);

    qemu_mutex_init(&unflushed->lock);
    return unflushed;
}

void nbd_unflushed_free(NBDUnflushed *unflushed)
{
    g_queue_clear_full(&unflushed->requests, g_atomic_rc_box_release);
    qemu_mutex_destroy(&unflushed->lock);
    g_free(unflushed);
}

bool nbd_unflushed_is_full(NBDUnflushed *unflushed)
{
    QEMU_LOCK_GUARD(&unflushed->lock);
    return unflushed->bytes >= MAX_UNFLUSHED_BYTES;
}

static uint64_t unflushed_first_in_flight(NBDUnflushed *unflushed)
{
    for (GList *link = unflushed->requests.head; link; link = link->next) {
        NBDKeptRequest *kept = link->data;

        if (qatomic_read(&kept->state) == KEPT_IN_FLIGHT) {
            return kept->number;
        }
    }
    return unflushed->next;
}

NBDKeptRequest *nbd_unflushed_begin(NBDUnflushed *unflushed,
                                    const NBDRequest *request,
                                    QEMUIOVector *data)
{
    size_t size = data ? data->size : 0;
    NBDKeptRequest *kept = g_atomic_rc_box_alloc(sizeof(*kept) + size);

    *kept = (NBDKeptRequest){ .request = *request, .size = size };
    if (data) {
        qemu_iovec_to_buf(data, 0, kept->data, size);
    }

    QEMU_LOCK_GUARD(&unflushed->lock);
    if (request->type == NBD_CMD_FLUSH) {
        kept->number = unflushed_first_in_flight(unflushed);
    } else {
        kept->number = unflushed->next++;
        unflushed->bytes += REQUEST_BYTES + size;
        g_queue_push_tail(&unflushed->requests, g_atomic_rc_box_acquire(kept));
    }
    return kept;
}

void nbd_unflushed_end(NBDUnflushed *unflushed, NBDKeptRequest *kept,
                       int result)
{
    NBDKeptRequest *oldest;

    QEMU_LOCK_GUARD(&unflushed->lock);
    qatomic_set(&kept->state, result < 0 ? KEPT_FAILED : KEPT_WRITTEN);
    while (kept->request.type == NBD_CMD_FLUSH && result >= 0 &&
           (oldest = g_queue_peek_head(&unflushed->requests)) &&
           oldest->number < kept->number) {
        unflushed->bytes -= REQUEST_BYTES + oldest->size;
        g_atomic_rc_box_release(g_queue_pop_head(&unflushed->requests));
    }
    g_atomic_rc_box_release(kept);
}

/* Returns whether the connection still works. */
static bool coroutine_fn unflushed_co_reply(BlockDriverState *bs,
                                            QIOChannel *ioc,
                                            const NBDRequest *request,
                                            bool *refused)
{
    NBDReply reply;

    do {
        g_autofree char *message = NULL;

        if (nbd_receive_reply(bs, ioc, &reply, request->mode, NULL) <= 0 ||
            reply.cookie != request->cookie) {
            return false;
        }
        if (nbd_reply_is_simple(&reply)) {
            *refused |= reply.simple.error != 0;
            return true;
        }
        if (reply.structured.length > MAX_ERROR_BYTES) {
            return false;
        }
        *refused |= reply.structured.type != NBD_REPLY_TYPE_NONE;
        message = g_malloc(reply.structured.length);
        if (message &&
            qio_channel_read_all(ioc, message, reply.structured.length, NULL)) {
            return false;
        }
    } while (!(reply.structured.flags & NBD_REPLY_FLAG_DONE));
    return true;
}

/* One in flight may have had its reply just now.  If not, it may yet fail. */
static bool coroutine_fn unflushed_co_send(NBDKeptRequest *kept,
                                           BlockDriverState *bs,
                                           QIOChannel *ioc, NBDMode mode)
{
    NBDRequest request = kept->request;
    bool refused = false;

    request.cookie = kept->number;
    request.mode = mode;
    return nbd_send_request(ioc, &request) >= 0 &&
           (!kept->size ||
            !qio_channel_write_all(ioc, kept->data, kept->size, NULL)) &&
           unflushed_co_reply(bs, ioc, &request, &refused) &&
           (!refused || qatomic_read(&kept->state) != KEPT_WRITTEN);
}

bool coroutine_fn nbd_unflushed_co_resend(NBDUnflushed *unflushed,
                                          BlockDriverState *bs, QIOChannel *ioc,
                                          NBDMode mode)
{
    g_autoptr(GPtrArray) requests =
        g_ptr_array_new_with_free_func(g_atomic_rc_box_release);
    bool ok = true;

    WITH_QEMU_LOCK_GUARD(&unflushed->lock) {
        for (GList *link = unflushed->requests.head; link; link = link->next) {
            NBDKeptRequest *kept = link->data;

            if (qatomic_read(&kept->state) != KEPT_FAILED) {
                g_ptr_array_add(requests, g_atomic_rc_box_acquire(kept));
            }
        }
    }
    for (unsigned i = 0; ok && i < requests->len; i++) {
        ok = unflushed_co_send(requests->pdata[i], bs, ioc, mode);
    }
    return ok;
}
