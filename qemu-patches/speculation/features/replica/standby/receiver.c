/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What a standby does with one link. */
#include "qemu/osdep.h"
#include "block/aio.h"
#include "qapi/error.h"
#include "qemu/lockable.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/core/bytes.h"
#include "speculation/core/stream/epoch.h"
#include "speculation/features/replica/contents/machine-state.h"
#include "speculation/features/replica/contents/ram-stream.h"
#include "speculation/state/identity/same-vm.h"
#include "speculation/features/replica/standby/receiver.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/disk/stream.h"

/* Disk writes beyond the journal's size that one epoch may bring. */
#define DISK_SLACK (2 * GiB)

/* The reader's own while there is a link. */
static struct {
    QEMUBH *on_change;
    GPtrArray *rams;
    EpochBlock *blocks; /* the RAM blocks, and then the machine's state */
    uint64_t *disk_sizes;
    EpochReceiver *epochs;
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

static void receiver_update(const ReceiverReport *now)
{
    g_autoptr(GMutexLocker) locker = g_mutex_locker_new(&report_lock);

    if (now->accepted != report.accepted || now->synced != report.synced) {
        qemu_bh_schedule(receiver.on_change);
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

    if (!now.synced || !(end->flags & EPOCH_RAM_HASH)) {
        return true;
    }
    if (ram_stream_hash(receiver.rams, 0) != end->ram_hash) {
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

static bool receiver_greet(Link *link, const uint8_t *payload, size_t length,
                           Error **errp)
{
    ERRP_GUARD();
    ReceiverReport now = report;
    g_autoptr(Description) primary =
        hello_decode(payload, length, &now.hello, errp);
    static const uint8_t no_rollback = ACCEPT_NO_ROLLBACK;

    if (!primary || !in_main_loop(receiver_become, primary, errp)) {
        return receiver_refuse(link, *errp);
    }
    now.accepted = true;
    receiver_update(&now);
    link_send(link, STREAM_ACCEPT, &no_rollback, !spec_config->rollback);
    link_establish(link, now.hello.timeout_ms);
    return true;
}

static void receiver_acknowledge(Link *link, const EpochEnd *end,
                                 int64_t arrived_ns)
{
    ReceiverReport now = report;

    if (end->flags & EPOCH_WHOLE) {
        receiver.last_whole = *end;
        now.synced = true;
        now.last_epoch_ns = arrived_ns;
        now.counters.epochs++;
        receiver_update(&now);
    }
    link_send_number(link, STREAM_ACK, end->number);
}

static bool receiver_apply(bool whole, Error **errp)
{
    ReceiverReport now = report;
    uint64_t pages;
    g_autoptr(GPtrArray) writes = epoch_apply(receiver.epochs, &pages);
    bool applied = spec_disk_receive(writes, whole, errp);

    now.synced = now.synced && applied;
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

    if (in_main_loop(receiver_load_on_trial, receiver_machine_state(),
                     &cause)) {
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
    if (report.accepted && (type == STREAM_EPOCH_PART || last)) {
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

const uint8_t *receiver_machine_state(void)
{
    return receiver.blocks[receiver.rams->len].host;
}

void receiver_free(void)
{
    if (receiver.epochs) {
        epoch_receiver_free(receiver.epochs);
        g_free(receiver.blocks[receiver.rams->len].host);
        g_free(receiver.blocks);
        g_free(receiver.disk_sizes);
        g_ptr_array_unref(receiver.rams);
        memset(&receiver, 0, sizeof(receiver));
    }
}

/* The first sync leaves out what is zero. */
static EpochBlock receiver_clear_block(SpecRam *ram)
{
    size_t size = ram->pages * POOL_PAGE_SIZE;

    if (ram_block_discard_range(ram->block, 0, size)) {
        memset(ram->host, 0, size);
    }
    return (EpochBlock){ ram->host, ram->pages };
}

void receiver_reset(QEMUBH *on_change)
{
    g_autoptr(SpeculationJournalInfo) journal = spec_disk_query();
    EpochTarget target = { .disk_count = spec_disk_stream_count() };

    receiver_free();
    report = (ReceiverReport){};
    receiver.on_change = on_change;
    receiver.rams = spec_ram_list();

    target.block_count = receiver.rams->len + 1;
    target.blocks = receiver.blocks = g_new(EpochBlock, target.block_count);
    for (guint i = 0; i < receiver.rams->len; i++) {
        receiver.blocks[i] = receiver_clear_block(receiver.rams->pdata[i]);
    }
    receiver.blocks[receiver.rams->len] = (EpochBlock){
        .host = g_malloc0(MACHINE_STATE_MAX_BYTES),
        .pages = MACHINE_STATE_MAX_BYTES / POOL_PAGE_SIZE,
    };
    for (size_t i = 0; i < target.block_count; i++) {
        /* Each page once, with the overhead of its record. */
        target.max_bytes += receiver.blocks[i].pages * (POOL_PAGE_SIZE + 128);
    }

    target.disk_sizes = receiver.disk_sizes =
        g_new(uint64_t, target.disk_count);
    for (uint32_t disk = 0; disk < target.disk_count; disk++) {
        receiver.disk_sizes[disk] = spec_disk_stream_size(disk);
    }
    target.max_bytes += journal ? journal->size + DISK_SLACK : 0;
    receiver.epochs = epoch_receiver_new(&target);
}
