/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What a primary does with one link.  The link's threads decide nothing: they
 * only encode, and note what they hear.
 */
#include "qemu/osdep.h"
#include "block/aio-wait.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "speculation/base/clock.h"
#include "speculation/core/bytes.h"
#include "speculation/state/identity/same-vm.h"
#include "speculation/features/replica/primary/sender.h"
#include "speculation/features/replica/session/baseline.h"
#include "speculation/features/replica/session/status.h"
#include "speculation/gate/output.h"
#include "speculation/gate/source.h"

#define MAX_EPOCHS_IN_FLIGHT 8
#define MAX_BYTES_IN_FLIGHT (64 * MiB)

static struct {
    Link *link;
    QEMUBH *on_change;
    int timeout_ms;

    GQueue in_flight; /* of Epoch, until acknowledged */
    uint64_t bytes_in_flight;
    uint64_t submitted; /* the number of the last epoch */
    uint64_t reaped_mark;

    /* Set before the job that needs them, and then the writer's */
    GByteArray *hello_bytes;
    EpochEncoder *encoder;
    uint8_t goodbye;

    GAsyncQueue *messages; /* of GByteArray: a frame's type, and its payload */
    GAsyncQueue *answers;  /* of GBytes */
    GBytes *offer;         /* set before @accepted */

    /* To the link's threads; atomic */
    bool abandoning;
    bool leaving;
    uint64_t consent; /* the last request that was answered */
    unsigned unanswered;

    /* From the link's threads; atomic */
    uint64_t encoded;
    uint64_t acknowledged;
    uint64_t request; /* for consent to a takeover; 0 if none or withdrawn */
    bool accepted;
    bool refused;
    bool no_rollback;
    bool goodbye_confirmed;
    bool deposed;
} sender;

/* The writer's jobs are epochs, and these. */
static char hello_job, goodbye_job, consent_job, message_job;

static void sender_emit(const void *payload, size_t length, bool last,
                        void *opaque)
{
    if (!qatomic_read(&sender.abandoning)) {
        link_send(sender.link, last ? STREAM_EPOCH_END : STREAM_EPOCH_PART,
                  payload, length);
    }
}

static void sender_work(Link *link, void *job)
{
    Epoch *epoch = job;
    EpochEnd end;

    if (job == &hello_job) {
        link_send(sender.link, STREAM_HELLO, sender.hello_bytes->data,
                  sender.hello_bytes->len);
        return;
    }
    if (job == &goodbye_job) {
        link_send(sender.link, STREAM_BYE, &sender.goodbye,
                  sender.goodbye != GOODBYE_GOES_ON);
        return;
    }
    if (job == &consent_job) {
        link_send_number(sender.link, STREAM_PING,
                         qatomic_read(&sender.consent));
        return;
    }
    if (job == &message_job) {
        g_autoptr(GByteArray) message = g_async_queue_pop(sender.messages);

        link_send(link, message->data[0], message->data + 1, message->len - 1);
        return;
    }
    capture_encode(epoch, sender.encoder);

    /* From here on it may be acknowledged, and freed. */
    end = epoch->end;
    qatomic_store_release(&sender.encoded, end.number);
    epoch_put_end(sender.encoder, &end);
}

static bool sender_received(Link *link, StreamFrameType type,
                            const uint8_t *payload, size_t length, Error **errp)
{
    ByteReader reader = { .at = payload, .left = length };
    bool accepted = qatomic_read(&sender.accepted);

    if (type == STREAM_REFUSE) {
        g_autofree char *reason =
            g_utf8_make_valid((const char *)payload, MIN(length, 1024));

        qatomic_set(&sender.refused, true);
        error_setg(errp, "%s", reason);
        return false;
    } else if (!accepted && type == STREAM_ACCEPT) {
        link_establish(link, sender.timeout_ms);
        qatomic_set(&sender.no_rollback,
                    length && *payload & ACCEPT_NO_ROLLBACK);
        sender.offer = g_bytes_new(payload, length);
        qatomic_store_release(&sender.accepted, true);
    } else if (type == STREAM_ANSWER && qatomic_read(&sender.unanswered)) {
        qatomic_dec(&sender.unanswered);
        g_async_queue_push(sender.answers, g_bytes_new(payload, length));
        aio_wait_kick();
    } else if (accepted && type == STREAM_ACK &&
               bytes_get(&reader, 8) == sender.acknowledged + 1 &&
               sender.acknowledged < qatomic_load_acquire(&sender.encoded)) {
        qatomic_inc(&sender.acknowledged);
    } else if (accepted && type == STREAM_BYE &&
               qatomic_read(&sender.leaving)) {
        qatomic_set(&sender.goodbye_confirmed, true);
        return false;
    } else if (accepted && type == STREAM_PING) {
        qatomic_set(&sender.request, bytes_get(&reader, 8));
    } else if (accepted && type == STREAM_TAKEOVER) {
        qatomic_set(&sender.deposed, true);
        error_setg(errp, "the standby has taken over");
        return false;
    } else {
        error_setg(errp, "the peer sent an unexpected frame of type %d", type);
        return false;
    }
    qemu_bh_schedule(sender.on_change);
    return true;
}

static const LinkOps sender_link_ops = {
    .received = sender_received,
    .work = sender_work,
};

void sender_reset(void)
{
    assert(!sender.link);
    memset(&sender, 0, sizeof(sender));
}

void sender_open(QIOChannel *channel, int fd, const Hello *hello,
                 QEMUBH *on_change)
{
    g_autoptr(Description) description = same_vm_describe(SUCCESSOR_STANDBY);

    sender.on_change = on_change;
    sender.timeout_ms = hello->timeout_ms;
    sender.hello_bytes = hello_encode(hello, description);
    sender.messages =
        g_async_queue_new_full((GDestroyNotify)g_byte_array_unref);
    sender.answers = g_async_queue_new_full((GDestroyNotify)g_bytes_unref);
    sender.link = link_new(channel, fd, &sender_link_ops, on_change);
    link_submit(sender.link, &hello_job);
}

Link *sender_link(void)
{
    return sender.link;
}

SenderReport sender_report(void)
{
    return (SenderReport){
        .accepted = qatomic_load_acquire(&sender.accepted),
        .refused = qatomic_read(&sender.refused),
        .no_rollback = qatomic_read(&sender.no_rollback),
        .acknowledged = qatomic_read(&sender.acknowledged),
        .goodbye_confirmed = qatomic_read(&sender.goodbye_confirmed),
        .deposed = qatomic_read(&sender.deposed),
        .consented =
            sender.consent && sender.consent == qatomic_read(&sender.request),
        .mark = sender.reaped_mark,
    };
}

uint64_t sender_progress(void)
{
    return link_work_progress(sender.link) + qatomic_read(&sender.acknowledged);
}

ByteReader sender_offer(void)
{
    return (ByteReader){ g_bytes_get_data(sender.offer, NULL),
                         g_bytes_get_size(sender.offer) };
}

void sender_send(StreamFrameType type, const void *payload, size_t length)
{
    GByteArray *message = g_byte_array_new();

    bytes_append(message, type, 1);
    g_async_queue_push(sender.messages,
                       g_byte_array_append(message, payload, length));
    link_submit(sender.link, &message_job);
}

void sender_ask(StreamFrameType type, const void *payload, size_t length)
{
    qatomic_inc(&sender.unanswered);
    sender_send(type, payload, length);
}

GBytes *sender_next_answer(void)
{
    return g_async_queue_try_pop(sender.answers);
}

GBytes *sender_await_answer(void)
{
    GBytes *answer;

    AIO_WAIT_WHILE(NULL, !(answer = sender_next_answer()) &&
                             !link_has_ended(sender.link));
    return answer;
}

bool sender_is_encoding(void)
{
    return sender.submitted != qatomic_read(&sender.encoded);
}

bool sender_is_idle(void)
{
    return !sender.in_flight.length;
}

bool sender_has_room(void)
{
    /* An epoch that only queues behind another gains nothing by being early. */
    return sender.in_flight.length < MAX_EPOCHS_IN_FLIGHT &&
           sender.bytes_in_flight < MAX_BYTES_IN_FLIGHT &&
           sender.submitted - qatomic_read(&sender.encoded) < 2;
}

void sender_submit(Epoch *epoch)
{
    if (!sender.encoder) {
        sender.encoder = epoch_encoder_new(sender_emit, NULL);
    }
    epoch->end.number = ++sender.submitted;
    sender.bytes_in_flight += epoch_kept_bytes(epoch);
    replica_status.counters.raw_bytes += epoch->ram_bytes + epoch->disk_bytes;
    replica_status.counters.ram_bytes += epoch->ram_bytes;
    g_queue_push_tail(&sender.in_flight, epoch);
    link_submit(sender.link, epoch);
}

/* Until then, the next epoch would have to copy these pages again. */
static void sender_give_back_encoded(void)
{
    uint64_t encoded = qatomic_load_acquire(&sender.encoded);

    for (GList *link = sender.in_flight.head; link; link = link->next) {
        Epoch *epoch = link->data;

        if (epoch->end.number <= encoded) {
            g_clear_pointer(&epoch->pages, ram_stream_give_back);
        }
    }
}

void sender_reap(void)
{
    uint64_t acknowledged = qatomic_read(&sender.acknowledged);
    bool whole = false;
    Epoch *epoch;

    while ((epoch = g_queue_peek_head(&sender.in_flight)) &&
           epoch->end.number <= acknowledged) {
        if (epoch->end.flags & EPOCH_WHOLE) {
            whole = true;
            replica_status.standby_ms = epoch->taken_ms;
            sender.reaped_mark = epoch->mark;
            spec_source_committed(MARK_REPLICA, epoch->mark);
            spec_output_release();
            replica_status.counters.epochs++;
        }
        baseline_confirm();
        sender.bytes_in_flight -= epoch_kept_bytes(epoch);
        capture_free(g_queue_pop_head(&sender.in_flight));
    }
    sender_give_back_encoded();
    if (whole) {
        replica_status.last_epoch_ms = spec_now_ms();
        replica_status.is_syncing = false;
        replica_status.state = replica_status.terms.is_async
                                   ? SPECULATION_REPLICATION_STATE_TRAILING
                                   : SPECULATION_REPLICATION_STATE_PROTECTED;
    }
}

uint64_t sender_bytes_in_flight(void)
{
    return sender.bytes_in_flight;
}

void sender_consent(void)
{
    uint64_t request = qatomic_read(&sender.request);

    if (request && request != sender.consent) {
        qatomic_set(&sender.consent, request);
        link_submit(sender.link, &consent_job);
    }
}

void sender_abandon_epochs(void)
{
    qatomic_set(&sender.abandoning, true);
}

void sender_say_goodbye(Goodbye goodbye)
{
    sender.goodbye = goodbye;
    qatomic_set(&sender.leaving, true);
    link_submit(sender.link, &goodbye_job);
}

Error *sender_close(StreamFrameType last_word)
{
    Error *error = link_close(sender.link, last_word);

    sender.link = NULL;
    g_byte_array_unref(sender.hello_bytes);
    sender_reap();
    g_queue_clear_full(&sender.in_flight, (GDestroyNotify)capture_take_back);
    sender.bytes_in_flight = 0;
    g_async_queue_unref(sender.messages);
    g_async_queue_unref(sender.answers);
    g_clear_pointer(&sender.offer, g_bytes_unref);
    g_clear_pointer(&sender.encoder, epoch_encoder_free);
    return error;
}
