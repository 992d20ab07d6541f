/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What a standby does with one link. */
#include "qemu/osdep.h"
#include "block/aio.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/lockable.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/core/bytes.h"
#include "speculation/core/stream/epoch.h"
#include "speculation/features/replica/contents/machine-state.h"
#include "speculation/features/replica/session/baseline.h"
#include "speculation/state/identity/same-vm.h"
#include "speculation/features/replica/standby/receiver.h"
#include "speculation/features/replica/standby/target.h"
#include "speculation/state/disk/stream.h"

/* The reader's own while there is a link. */
static struct {
    void (*on_change)(void);
    EpochReceiver *epochs;
    QemuUUID link_id;
    bool has_begun; /* its sync */
    bool is_whole;  /* a whole epoch has come on this link */
    EpochEnd last_whole;
} receiver;

static GMutex report_lock;
static ReceiverReport report; /* the reader alone writes, with the lock */

/* Work that the reader has the main loop do. */
typedef struct MainCall {
    bool (*function)(const void *argument, Error **errp);
    const void *argument;
    Error **errp;
    bool result;
    QemuSemaphore done;
} MainCall;

ReceiverReport receiver_report(void)
{
    g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&report_lock);

    return report;
}

static void receiver_changed_bh(void *opaque)
{
    receiver.on_change();
}

static void receiver_update(const ReceiverReport *now)
{
    g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&report_lock);

    if (now->accepted != report.accepted || now->synced != report.synced) {
        aio_bh_schedule_oneshot(qemu_get_aio_context(), receiver_changed_bh,
                                NULL);
    }
    report = *now;
}

static void main_call_bh(void *opaque)
{
    MainCall *call = opaque;

    call->result = call->function(call->argument, call->errp);
    qemu_sem_post(&call->done);
}

static bool in_main_loop(bool (*function)(const void *, Error **),
                         const void *argument, Error **errp)
{
    MainCall call = { function, argument, errp };

    qemu_sem_init(&call.done, 0);
    aio_bh_schedule_oneshot(qemu_get_aio_context(), main_call_bh, &call);
    qemu_sem_wait(&call.done);
    qemu_sem_destroy(&call.done);
    return call.result;
}

/* What we have is not what the primary takes it for. */
static bool receiver_disown(const void *unused, Error **errp)
{
    baseline_adopt(NULL);
    return true;
}

static bool receiver_disks_match(const void *expected, Error **errp)
{
    uint64_t hash;

    return spec_disk_stream_hash(&hash, errp) &&
           hash == *(const uint64_t *)expected;
}

/* Compares with the hashes of the last whole epoch, if it had any. */
static bool receiver_verify(Error **errp)
{
    const EpochEnd *end = &receiver.last_whole;
    ReceiverReport now = report;
    const char *differing = NULL;

    if (!now.synced || !receiver.is_whole || !(end->flags & EPOCH_RAM_HASH)) {
        return true;
    }
    if (target_hash_ram() != end->ram_hash) {
        differing = "RAM";
    } else if (end->flags & EPOCH_DISK_HASH &&
               !in_main_loop(receiver_disks_match, &end->disk_hash, NULL)) {
        differing = "a disk";
    }
    if (differing) {
        error_setg(errp, "%s differs from the primary's after epoch %" PRIu64,
                   differing, end->number);
        now.counters.mismatches++;
        now.synced = false;
        in_main_loop(receiver_disown, NULL, NULL);
    } else {
        now.counters.verified++;
    }
    receiver_update(&now);
    return !differing;
}

static bool receiver_become(const void *primary, Error **errp)
{
    return same_vm_become(primary, SUCCESSOR_STANDBY, errp);
}

static bool receiver_refuse(Link *link, const Error *error)
{
    const char *reason = error_get_pretty(error);

    link_send(link, STREAM_REFUSE, reason, strlen(reason));
    return false;
}

static bool receiver_make_offer(const void *offer, Error **errp)
{
    GByteArray *bytes = (GByteArray *)offer;

    bytes_append(bytes,
                 (spec_config->rollback ? 0 : ACCEPT_NO_ROLLBACK) |
                     (target_has_ram() ? ACCEPT_HAS_RAM : 0) |
                     (report.synced ? ACCEPT_SYNCED : 0),
                 1);
    g_byte_array_append(bytes, receiver.link_id.data, sizeof(QemuUUID));
    baseline_offer(bytes);
    return true;
}

static bool receiver_greet(Link *link, const uint8_t *payload, size_t length,
                           Error **errp)
{
    ERRP_GUARD();
    ReceiverReport now = report;
    Hello hello;
    g_autoptr(Description) primary =
        hello_decode(payload, length, &hello, errp);
    g_autoptr(GByteArray) offer = g_byte_array_new();

    if (!primary) {
        return receiver_refuse(link, *errp);
    }
    if (!receiver_awaits_return()) {
        if (!in_main_loop(receiver_become, primary, errp)) {
            return receiver_refuse(link, *errp);
        }
        now = (ReceiverReport){ .hello = hello, .old_copy = now.old_copy };
    } else if (!qemu_uuid_is_equal(&hello.terms.session,
                                   &now.hello.terms.session)) {
        error_setg(errp, RECEIVER_IS_TAKEN);
        return receiver_refuse(link, *errp);
    }
    now.accepted = true;
    receiver_update(&now);
    in_main_loop(receiver_make_offer, offer, NULL);
    link_send(link, STREAM_ACCEPT, offer->data, offer->len);
    link_establish(link, now.hello.timeout_ms);
    return true;
}

static bool receiver_tell(const void *unused, Error **errp)
{
    receiver.on_change();
    return true;
}

/* The pair's file has to say so before RAM or the disks change. */
static void receiver_step_back(bool old_copy)
{
    ReceiverReport now = report;

    now.synced = false;
    now.old_copy = old_copy;
    receiver_update(&now);
    in_main_loop(receiver_tell, NULL, NULL);
}

static void receiver_give_up_old_copy(void)
{
    warn_report("speculation: the journal has no room for all that differs, "
                "so these disks are not whole until the sync ends");
    receiver_step_back(false);
}

/* @keeps_ram is NULL for an older release, which knows of no baseline. */
static bool receiver_prepare_sync(const void *keeps_ram, Error **errp)
{
    baseline_adopt(keeps_ram ? &receiver.link_id : NULL);
    if (!keeps_ram || !*(const bool *)keeps_ram) {
        target_clear_ram();
    }
    return true;
}

static void receiver_begin_sync(const bool *keeps_ram)
{
    if (report.synced && !(keeps_ram && *keeps_ram)) {
        receiver_step_back(true);
    }
    receiver.has_begun = in_main_loop(receiver_prepare_sync, keeps_ram, NULL);
}

typedef struct Question {
    ByteReader bytes;
    GByteArray *answer;
} Question;

static bool receiver_compare(const void *opaque, Error **errp)
{
    const Question *question = opaque;

    return spec_disk_receive_compare(question->bytes,
                                     bytes_peek(receiver.link_id.data, 8),
                                     question->answer, errp);
}

/* The answer is empty, or says why not. */
static bool receiver_resize(const void *opaque, Error **errp)
{
    const Question *question = opaque;
    ByteReader bytes = question->bytes;
    uint32_t disk = bytes_get(&bytes, 4);
    uint64_t size = bytes_get(&bytes, 8);
    g_autoptr(Error) error = NULL;

    if (bytes.overrun || !receiver.is_whole) {
        error_setg(errp, "the peer sent an invalid question");
        return false;
    }
    if (!spec_disk_receive_resize(disk, size, &error)) {
        const char *reason = error_get_pretty(error);

        g_byte_array_append(question->answer, (const uint8_t *)reason,
                            strlen(reason));
    }
    target_measure_disks();
    receiver.last_whole.flags &= ~EPOCH_DISK_HASH;
    return true;
}

static bool receiver_answer(Link *link, StreamFrameType type, ByteReader bytes,
                            Error **errp)
{
    ERRP_GUARD();
    g_autoptr(GByteArray) answer = g_byte_array_new();

    if (!in_main_loop(type == STREAM_COMPARE ? receiver_compare
                                             : receiver_resize,
                      &(Question){ bytes, answer }, errp)) {
        return receiver_refuse(link, *errp);
    }
    link_send(link, STREAM_ANSWER, answer->data, answer->len);
    return true;
}

static void receiver_acknowledge(Link *link, const EpochEnd *end,
                                 int64_t arrived_ns)
{
    ReceiverReport now = report;

    if (end->flags & EPOCH_WHOLE) {
        receiver.last_whole = *end;
        now.synced = true;
        now.old_copy = false;
        now.last_epoch_ns = arrived_ns;
        now.counters.epochs++;
        receiver_update(&now);
    }
    link_send_number(link, STREAM_ACK, end->number);
}

static bool receiver_apply(bool whole, Error **errp)
{
    uint64_t pages;
    g_autoptr(GPtrArray) writes =
        target_apply(receiver.epochs, report.synced && !whole, &pages);
    bool keeps_old = report.synced || report.old_copy;
    bool applied = spec_disk_receive(
        writes, whole, keeps_old ? receiver_give_up_old_copy : NULL, errp);
    ReceiverReport now = report;

    if (!applied) {
        in_main_loop(receiver_disown, NULL, NULL);
        now.synced = false;
    } else if (whole && !receiver.is_whole) {
        receiver.is_whole = true;
        baseline_clear_changes();
    }
    now.counters.ram_bytes += pages * POOL_PAGE_SIZE;
    now.counters.raw_bytes +=
        pages * POOL_PAGE_SIZE + disk_writes_data_bytes(writes);
    receiver_update(&now);
    return applied;
}

static bool receiver_load_on_trial(const void *state, Error **errp)
{
    return machine_state_try(state, errp);
}

/* Otherwise we would find out at the takeover, when the primary is gone. */
static bool receiver_check_state(Link *link, Error **errp)
{
    ERRP_GUARD();
    ReceiverReport now = report;
    Error *cause = NULL;

    if (in_main_loop(receiver_load_on_trial, target_machine_state(), &cause)) {
        return true;
    }
    now.unloadable = true;
    receiver_update(&now);
    error_setg(errp,
               "the primary's state does not load on the standby: %s. See the "
               "standby's log, and start it again with the primary's command "
               "line and release",
               error_get_pretty(cause));
    error_free(cause);
    return receiver_refuse(link, *errp);
}

static bool receiver_finish_epoch(Link *link, const EpochEnd *end, Error **errp)
{
    int64_t arrived_ns = spec_now_ns();
    bool whole = end->flags & EPOCH_WHOLE;
    /* "Synced" outlives a crash, so the disks have to be whole on storage. */
    bool first = whole && !report.synced;

    /* A takeover waits for this thread, so the rest is as good as done. */
    if (!first) {
        receiver_acknowledge(link, end, arrived_ns);
    }
    if (!receiver_apply(whole, errp) ||
        !spec_disk_receive_settle(first, report.hello.timeout_ms, errp)) {
        return false;
    }
    if (first) {
        if (!receiver_check_state(link, errp)) {
            return false;
        }
        receiver_acknowledge(link, end, arrived_ns);
    }
    return receiver_verify(errp);
}

static bool receiver_received(Link *link, StreamFrameType type,
                              const uint8_t *payload, size_t length,
                              Error **errp)
{
    bool last = type == STREAM_EPOCH_END;
    GError *error = NULL;
    EpochEnd end;

    if (!report.accepted && type == STREAM_HELLO) {
        return receiver_greet(link, payload, length, errp);
    }
    if (report.accepted && !receiver.has_begun && type == STREAM_BEGIN) {
        receiver_begin_sync(&(bool){ length && *payload & 1 });
        return true;
    }
    if (receiver.has_begun &&
        (type == STREAM_COMPARE || type == STREAM_RESIZE)) {
        return receiver_answer(link, type, (ByteReader){ payload, length },
                               errp);
    }
    if (report.accepted && (type == STREAM_EPOCH_PART || last)) {
        if (!receiver.has_begun) {
            receiver_begin_sync(NULL);
        }
        if (!epoch_receive(receiver.epochs, payload, length, last, &end,
                           &error)) {
            return link_blame_peer(error, errp);
        }
        return !last || receiver_finish_epoch(link, &end, errp);
    }
    if (report.accepted && type == STREAM_BYE) {
        ReceiverReport now = report;
        Goodbye goodbye = length == 1 ? *payload : GOODBYE_GOES_ON;

        now.goodbye = goodbye != GOODBYE_WILL_ASK;
        now.primary_quits =
            goodbye == GOODBYE_WILL_ASK || goodbye == GOODBYE_QUITS;
        receiver_update(&now);
        link_send(link, STREAM_BYE, NULL, 0);
        return false;
    }
    if (report.accepted && type == STREAM_PING) {
        ByteReader reader = { .at = payload, .left = length };
        ReceiverReport now = report;

        now.consent = bytes_get(&reader, 8);
        receiver_update(&now);
        return true;
    }
    if (report.accepted && type == STREAM_REFUSE) {
        error_setg(errp, "the primary has lost the link, and goes on alone");
        return false;
    }
    error_setg(errp, "the peer sent an unexpected frame of type %d", type);
    return false;
}

static void receiver_ending(void)
{
    receiver_verify(NULL);
}

static void receiver_send_request(Link *link, void *request)
{
    link_send_number(link, STREAM_PING, qatomic_read((uint64_t *)request));
}

void receiver_ask_consent(Link *link, uint64_t request)
{
    static uint64_t latest;

    qatomic_set(&latest, request);
    link_submit(link, &latest);
}

const LinkOps receiver_link_ops = {
    .received = receiver_received,
    .ending = receiver_ending,
    .work = receiver_send_request,
};

void receiver_free(void)
{
    g_clear_pointer(&receiver.epochs, epoch_receiver_free);
    target_close();
}

void receiver_reset(bool old_copy, void (*on_change)(void))
{
    report = (ReceiverReport){ .old_copy = old_copy };
    receiver.on_change = on_change;
    target_open();
}

void receiver_begin_link(void)
{
    report.accepted = receiver.has_begun = receiver.is_whole = false;
    qemu_uuid_generate(&receiver.link_id);
    g_clear_pointer(&receiver.epochs, epoch_receiver_free);
    receiver.epochs = target_new_receiver();
}

bool receiver_awaits_return(void)
{
    ReceiverReport now = receiver_report();

    return now.hello.terms.is_async && !now.goodbye && !now.primary_quits;
}
