/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The primary's side of replication: the replica source.
 *
 *   connecting -> syncing -> armed
 *
 * Output is held from the moment that the first whole epoch is cut (armed),
 * because from then on the standby may take over.  A link that ends earlier is
 * only a failed sync.  All decisions are made in primary_step(); the link's
 * threads only encode, and note what they hear.
 */
#include "qemu/osdep.h"
#include "hw/boards.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "system/runstate.h"
#include "speculation/core/bytes.h"
#include "speculation/disk-stream.h"
#include "speculation/explicit.h"
#include "speculation/hooks.h"
#include "speculation/output.h"
#include "speculation/pause.h"
#include "speculation/ram.h"
#include "speculation/source.h"
#include "speculation/wait.h"
#include "capture.h"
#include "hello.h"
#include "link.h"
#include "past.h"
#include "primary.h"
#include "ram-stream.h"
#include "replica.h"
#include "transport.h"

#define DEFAULT_TIMEOUT_MS 1000
/* How long a goodbye waits for a standby that makes no progress. */
#define GOODBYE_PATIENCE_MS 5000
/* How long the vCPUs wait for a planned takeover. */
#define HAND_OVER_MS 10000
#define CEILING_MS 1000
/* The guest runs at least this many times as long as it is paused. */
#define FLOOR_PAUSES 3
/* How often the backlog is looked at. */
#define TICK_MS 20

#define MAX_EPOCHS_IN_FLIGHT 8
#define MAX_BYTES_IN_FLIGHT (64 * MiB)
/* A backlog that is worth an epoch, and one at which the guest must wait. */
#define BACKLOG_TO_CUT (32 * MiB)
#define BACKLOG_TO_WAIT (64 * MiB)

#define SYNC_PART_PAGES 1024
#define SYNC_LAST_PAGES 4096
/* After as many passes over RAM, the guest waits for the sync to catch up. */
#define SYNC_FREE_PASSES 4

typedef enum Phase {
    PHASE_NONE,
    PHASE_CONNECTING,
    PHASE_SYNCING,
    PHASE_ARMED,
} Phase;

static struct {
    Phase phase;
    Hello hello;
    int64_t fixed_epoch_ns;
    bool verify;
    Transport *transport;
    Link *link;
    PrimaryDone *done; /* a command that waits */
    void *done_opaque;
    Error *failure;      /* ends the link at the next step */
    int64_t leave_by_ms; /* nonzero once the goodbye is on its way */
    uint64_t leave_progress;
    bool parting;    /* with a goodbye that needs no answer */
    bool abandoning; /* atomic: the goodbye overtakes unsent epochs */
    bool exiting;    /* with confirm-restart, once the standby may take over */
    bool will_ask;   /* it exits, and the standby may still take over */
    uint64_t catch_up_mark; /* nonzero while a hand-over waits for its epoch */

    GQueue in_flight; /* of Epoch, until acknowledged */
    uint64_t bytes_in_flight;
    uint64_t submitted; /* the number of the last epoch */
    uint64_t cut_mark;  /* what the last whole one covers */
    int64_t cut_ns;     /* when that was */
    int64_t pause_ns;   /* smoothed */
    int64_t next_tick_ns;
    uint64_t backlog;
    int sync_passes;

    /* The writer's */
    GByteArray *hello_bytes;
    EpochEncoder *encoder;
    uint16_t state_block;

    /* From the link's threads; atomic */
    uint64_t encoded;
    uint64_t acknowledged;
    bool accepted;
    bool refused;
    bool goodbye_confirmed;
    bool deposed;
} primary;

/* These outlive a session. */
static uint64_t position = 1;
static uint64_t wanted;
static bool holding;
static QEMUBH *step_bh;
static QEMUTimer step_timer;
static QEMUTimer hand_over_timer;

/* The writer's jobs are epochs, and these. */
static char hello_job, goodbye_job;

static int64_t now_ns(void)
{
    return qemu_clock_get_ns(QEMU_CLOCK_REALTIME);
}

static uint64_t primary_current(void)
{
    return holding ? position : 0;
}

static void primary_hurry(uint64_t mark)
{
    if (mark > wanted) {
        wanted = mark;
        spec_replica_notify();
    }
}

uint64_t spec_replica_close_mark(void)
{
    return position++;
}

void spec_replica_notify(void)
{
    if (primary.phase != PHASE_NONE) {
        qemu_bh_schedule(step_bh);
    }
}

/* The link's threads */

static void primary_emit(const void *payload, size_t length, bool last,
                         void *opaque)
{
    if (!qatomic_read(&primary.abandoning)) {
        link_send(primary.link, last ? STREAM_EPOCH_END : STREAM_EPOCH_PART,
                  payload, length);
    }
}

static void primary_work(void *job)
{
    Epoch *epoch = job;
    EpochEnd end;

    if (job == &hello_job) {
        link_send(primary.link, STREAM_HELLO, primary.hello_bytes->data,
                  primary.hello_bytes->len);
        return;
    }
    if (job == &goodbye_job) {
        static const uint8_t will_ask = GOODBYE_WILL_ASK;

        link_send(primary.link, STREAM_BYE, &will_ask, primary.will_ask);
        return;
    }
    capture_encode(epoch, primary.encoder, primary.state_block);

    /* From here on it may be acknowledged, and freed. */
    end = epoch->end;
    qatomic_store_release(&primary.encoded, end.number);
    epoch_put_end(primary.encoder, &end);
}

static bool primary_received(Link *link, StreamFrameType type,
                             const uint8_t *payload, size_t length,
                             Error **errp)
{
    ByteReader reader = { .at = payload, .left = length };
    bool accepted = qatomic_read(&primary.accepted);

    if (!accepted && type == STREAM_REFUSE) {
        g_autofree char *reason =
            g_utf8_make_valid((const char *)payload, MIN(length, 1024));

        qatomic_set(&primary.refused, true);
        error_setg(errp, "%s", reason);
        return false;
    } else if (!accepted && type == STREAM_ACCEPT) {
        link_establish(link, primary.hello.timeout_ms);
        qatomic_set(&primary.accepted, true);
    } else if (accepted && type == STREAM_ACK &&
               bytes_get(&reader, 8) == primary.acknowledged + 1 &&
               primary.acknowledged < qatomic_load_acquire(&primary.encoded)) {
        qatomic_inc(&primary.acknowledged);
    } else if (accepted && type == STREAM_BYE &&
               qatomic_read(&primary.leave_by_ms)) {
        qatomic_set(&primary.goodbye_confirmed, true);
        return false;
    } else if (accepted && type == STREAM_TAKEOVER) {
        qatomic_set(&primary.deposed, true);
        error_setg(errp, "the standby has taken over");
        return false;
    } else {
        error_setg(errp, "the peer sent an unexpected frame of type %d", type);
        return false;
    }
    qemu_bh_schedule(step_bh);
    return true;
}

static const LinkOps primary_link_ops = {
    .received = primary_received,
    .work = primary_work,
};

/* The end of a session */

static void primary_answer(Error *error)
{
    PrimaryDone *done = primary.done;

    primary.done = NULL;
    if (done) {
        done(primary.done_opaque, error);
    } else {
        error_free(error);
    }
}

static bool primary_keeps_past(void)
{
    return primary.hello.terms.on_loss == SPECULATION_ON_LOSS_WAIT ||
           primary.hello.terms.confirm_restart;
}

/* Whether a lost link leaves it waiting for speculation-unprotect. */
static bool primary_must_ask(void)
{
    return primary.hello.terms.on_loss == SPECULATION_ON_LOSS_WAIT ||
           primary.exiting ||
           spec_wait_is_set(SPECULATION_WAIT_REASON_HAND_OVER);
}

static bool primary_go_alone(Error **errp)
{
    if (primary_keeps_past() && !primary.will_ask && !past_forget(errp)) {
        return false;
    }
    replica_status.state = SPECULATION_REPLICATION_STATE_OFF;
    holding = false;
    spec_source_committed(MARK_REPLICA, spec_replica_close_mark());
    return true;
}

static void primary_reap(void)
{
    uint64_t acknowledged = qatomic_read(&primary.acknowledged);
    bool whole = false;
    Epoch *epoch;

    while ((epoch = g_queue_peek_head(&primary.in_flight)) &&
           epoch->end.number <= acknowledged) {
        if (epoch->end.flags & EPOCH_WHOLE) {
            whole = true;
            spec_source_committed(MARK_REPLICA, epoch->mark);
            spec_output_release();
            replica_status.counters.epochs++;
        }
        primary.bytes_in_flight -= epoch->bytes;
        capture_free(g_queue_pop_head(&primary.in_flight));
    }
    if (whole) {
        replica_status.last_epoch_ms = now_ns() / SCALE_MS;
        replica_status.state = SPECULATION_REPLICATION_STATE_PROTECTED;
    }
}

/* Returns why the link ended, if not because of this call. */
static Error *primary_tear_down(void)
{
    Error *error = NULL;

    primary_refresh_status();
    g_clear_pointer(&primary.transport, transport_cancel);
    if (primary.link) {
        error = link_close(primary.link, primary.parting ? STREAM_BYE : 0);
        primary.link = NULL;
        g_byte_array_unref(primary.hello_bytes);
    }
    primary_reap();
    g_queue_clear_full(&primary.in_flight, (GDestroyNotify)capture_free);
    if (primary.phase >= PHASE_SYNCING) {
        epoch_encoder_free(primary.encoder);
        ram_stream_stop();
        spec_disk_stream_stop();
    }
    timer_del(&step_timer);
    spec_wait_set(SPECULATION_WAIT_REASON_REPLICA_BEHIND, false);
    return error;
}

static void primary_end(void)
{
    bool had_link = primary.link != NULL;
    Error *error = primary_tear_down();
    bool armed = primary.phase == PHASE_ARMED;
    bool connecting = primary.phase == PHASE_CONNECTING;
    bool lost = armed && !primary.goodbye_confirmed && !primary.parting;
    Error *verdict = NULL;

    primary.phase = PHASE_NONE;
    error_propagate(&error, g_steal_pointer(&primary.failure));
    replica_status.link = lost    ? SPECULATION_LINK_STATE_LOST
                          : armed ? SPECULATION_LINK_STATE_CLOSED
                                  : SPECULATION_LINK_STATE_NONE;
    if (error) {
        replica_status_set_error(error);
    }

    if (armed && primary.deposed) {
        replica_status.state = SPECULATION_REPLICATION_STATE_DEPOSED;
        replica_status.link = SPECULATION_LINK_STATE_CLOSED;
        error_setg(&verdict, "The standby has taken over. Quit this QEMU");
    } else if (lost && primary_must_ask()) {
        replica_status.state = SPECULATION_REPLICATION_STATE_LOST;
        error_setg(&verdict, "The standby did not confirm, and may take over. "
                             "Make sure that it cannot, then repeat this");
    } else if (!primary_go_alone(&verdict)) {
        replica_status.state = SPECULATION_REPLICATION_STATE_LOST;
    } else if (connecting && error) {
        /* A standby that expects TLS just hangs up. */
        bool unanswered = had_link && !primary.accepted && !primary.refused &&
                          !strstr(error_get_pretty(error), "TLS");

        error_setg(
            &verdict, "Cannot replicate to '%s': %s%s", replica_status.uri,
            error_get_pretty(error),
            unanswered
                ? ". Check that a standby listens there, and that both sides use TLS or neither"
                : "");
    }
    if (error && !connecting) {
        warn_report("speculation: replication has ended: %s",
                    error_get_pretty(error));
    }
    error_free(error);
    replica_status_publish();
    primary_cancel_hand_over();
    primary_answer(verdict);
}

/* Epochs */

static bool primary_has_room(void)
{
    /* An epoch that only queues behind another gains nothing by being early. */
    return primary.in_flight.length < MAX_EPOCHS_IN_FLIGHT &&
           primary.bytes_in_flight < MAX_BYTES_IN_FLIGHT &&
           primary.submitted - qatomic_read(&primary.encoded) < 2;
}

static void primary_submit(Epoch *epoch)
{
    epoch->end.number = ++primary.submitted;
    primary.bytes_in_flight += epoch->bytes;
    replica_status.counters.raw_bytes += epoch->bytes;
    replica_status.counters.ram_bytes += epoch->ram_bytes;
    if (epoch->end.flags & EPOCH_WHOLE) {
        primary.cut_mark = epoch->mark;
        primary.cut_ns = now_ns();
        primary.backlog = 0;
    }
    g_queue_push_tail(&primary.in_flight, epoch);
    link_submit(primary.link, epoch);
}

static void primary_cut(void)
{
    const Checkpoint *oldest = spec_explicit_oldest();
    int64_t pause_ns;
    Epoch *epoch;

    if (oldest) {
        primary_submit(capture_checkpoint(oldest, primary.verify));
        return;
    }
    spec_pause_begin();
    spec_pause_drain();
    epoch = capture_present(primary.verify, &primary.failure);
    if (epoch) {
        holding = true;
        primary.phase = PHASE_ARMED;
    }
    pause_ns = spec_pause_end();
    replica_status.counters.pause_ns += pause_ns;
    if (epoch) {
        primary_submit(epoch);
    }
    /* Quick to fall, so that one large epoch does not delay the next. */
    primary.pause_ns = MIN(pause_ns, (3 * primary.pause_ns + pause_ns) / 4);
}

static bool primary_has_news(void)
{
    const Checkpoint *oldest = spec_explicit_oldest();

    return !oldest || oldest->replica_mark > primary.cut_mark;
}

static int64_t primary_next_cut_ns(void)
{
    if (!primary_has_news()) {
        return INT64_MAX;
    }
    if (primary.fixed_epoch_ns) {
        return primary.cut_ns + primary.fixed_epoch_ns;
    }
    if (wanted > primary.cut_mark || primary.backlog >= BACKLOG_TO_CUT) {
        return primary.cut_ns + FLOOR_PAUSES * primary.pause_ns;
    }
    return primary.cut_ns + CEILING_MS * SCALE_MS;
}

/* Returns when it wants to be called again, at the latest. */
static int64_t primary_step_armed(bool tick)
{
    if (tick) {
        primary.backlog = spec_disk_stream_queued();
        if (!spec_explicit_is_open()) {
            primary.backlog += ram_stream_backlog() * POOL_PAGE_SIZE;
        }
    }
    if (primary_has_room() && now_ns() >= primary_next_cut_ns()) {
        primary_cut();
    }
    spec_wait_set(SPECULATION_WAIT_REASON_REPLICA_BEHIND,
                  primary.backlog >= BACKLOG_TO_WAIT);
    return primary_has_room() ? primary_next_cut_ns() : INT64_MAX;
}

static void primary_disks_copied(int ret)
{
    if (ret < 0 && !primary.failure) {
        error_setg_errno(&primary.failure, -ret, "cannot read a disk");
    }
    spec_replica_notify();
}

/* The disks come first, since what RAM has sent meanwhile would go stale. */
static void primary_sync_part(void)
{
    if (spec_disk_stream_uncopied()) {
        if (spec_disk_stream_queued()) {
            primary_submit(capture_part(0));
        }
        spec_disk_stream_copy(primary_disks_copied);
        return;
    }
    if (ram_stream_unsent() || spec_disk_stream_queued() > BACKLOG_TO_CUT) {
        primary_submit(capture_part(SYNC_PART_PAGES));
    } else if (ram_stream_backlog() <= SYNC_LAST_PAGES) {
        primary_cut();
    } else {
        spec_pause_begin();
        spec_ram()->collect();
        spec_pause_end();
        primary.sync_passes++;
    }
    spec_replica_notify();
}

static void primary_step_syncing(void)
{
    if (primary_has_room()) {
        primary_sync_part();
    }
    spec_wait_set(SPECULATION_WAIT_REASON_REPLICA_BEHIND,
                  primary.sync_passes >= SYNC_FREE_PASSES ||
                      spec_disk_stream_queued() >= BACKLOG_TO_WAIT);
}

static bool primary_start_streams(Error **errp)
{
    bool started;

    spec_ram()->settle();
    spec_pause_begin();
    spec_pause_drain();
    started = spec_disk_stream_start(errp);
    if (started && !ram_stream_start(errp)) {
        spec_disk_stream_stop();
        started = false;
    }
    spec_pause_end();
    return started;
}

static void primary_start_sync(void)
{
    g_autoptr(GPtrArray) rams = ram_stream_list();
    uint64_t cache_bytes = CLAMP(current_machine->ram_size / 8, 16 * MiB, GiB);

    if ((primary_keeps_past() && !past_remember(&primary.failure)) ||
        !primary_start_streams(&primary.failure)) {
        return;
    }
    ram_stream_skip_holes();
    primary.state_block = rams->len;
    primary.encoder =
        epoch_encoder_new(cache_bytes / POOL_PAGE_SIZE, primary_emit, NULL);
    primary.phase = PHASE_SYNCING;
    replica_status.link = SPECULATION_LINK_STATE_UP;
    replica_status.sync.total += spec_disk_stream_uncopied();
    replica_status_publish();
    primary_answer(NULL);
}

static void primary_renew_patience(void)
{
    qatomic_set(&primary.leave_by_ms,
                now_ns() / SCALE_MS + GOODBYE_PATIENCE_MS);
}

/* On a slow link, the goodbye may take long and still be on its way. */
static void primary_watch_goodbye(void)
{
    uint64_t progress =
        link_work_sent(primary.link) + qatomic_read(&primary.acknowledged);

    if (progress != primary.leave_progress) {
        primary.leave_progress = progress;
        primary_renew_patience();
    } else if (now_ns() / SCALE_MS > primary.leave_by_ms && !primary.failure) {
        error_setg(&primary.failure, "the standby did not confirm the end");
    }
}

static bool primary_is_over(void)
{
    if (primary.leave_by_ms) {
        primary_watch_goodbye();
    }
    return primary.failure || (primary.link && link_has_ended(primary.link));
}

static void primary_watch_hand_over(void)
{
    const Epoch *oldest = g_queue_peek_head(&primary.in_flight);

    if (primary.catch_up_mark && primary.cut_mark >= primary.catch_up_mark &&
        (!oldest || oldest->mark > primary.catch_up_mark)) {
        primary.catch_up_mark = 0;
        timer_mod(&hand_over_timer, now_ns() / SCALE_MS + HAND_OVER_MS);
        primary_answer(NULL);
    }
}

static void primary_step(void *opaque)
{
    bool tick = now_ns() >= primary.next_tick_ns;
    int64_t next_ns = INT64_MAX;

    if (primary.phase == PHASE_NONE) {
        return;
    }
    if (tick) {
        primary.next_tick_ns = now_ns() + TICK_MS * SCALE_MS;
    }
    primary_reap();
    if (primary_is_over() || primary.leave_by_ms) {
        /* Nothing more is sent. */
    } else if (primary.phase == PHASE_ARMED) {
        next_ns = primary_step_armed(tick);
    } else if (primary.phase == PHASE_SYNCING) {
        primary_step_syncing();
    } else if (qatomic_read(&primary.accepted)) {
        primary_start_sync();
        next_ns = 0;
    }

    if (primary_is_over()) {
        primary_end();
    } else {
        replica_status_publish();
        timer_mod_ns(&step_timer, MIN(next_ns, primary.next_tick_ns));
        primary_watch_hand_over();
    }
}

/* Commands */

static void primary_connected(QIOChannel *channel, int fd, Error *error)
{
    primary.transport = NULL;
    if (error) {
        primary.failure = error;
        spec_replica_notify();
    } else {
        g_autofree char *description = hello_describe_vm();

        primary.hello_bytes = hello_encode(&primary.hello, description);
        primary.link = link_new(channel, fd, &primary_link_ops, step_bh);
        link_submit(primary.link, &hello_job);
    }
}

static bool primary_check_start(const SpeculationReplicateOptions *options,
                                Error **errp)
{
    QemuUUID uuid;

    if (options->has_timeout_ms &&
        (options->timeout_ms < HELLO_MIN_TIMEOUT_MS ||
         options->timeout_ms > HELLO_MAX_TIMEOUT_MS)) {
        error_setg(errp, "Parameter 'timeout-ms' must be from %d to %d",
                   HELLO_MIN_TIMEOUT_MS, HELLO_MAX_TIMEOUT_MS);
    } else if (options->has_x_epoch_ms &&
               (options->x_epoch_ms < 1 || options->x_epoch_ms > CEILING_MS)) {
        error_setg(errp, "Parameter 'x-epoch-ms' must be from 1 to %d",
                   CEILING_MS);
    } else if (options->tls_hostname && !options->tls_creds) {
        error_setg(errp, "Parameter 'tls-hostname' needs 'tls-creds'");
    } else if (options->arbiter && qemu_uuid_parse(options->arbiter, &uuid)) {
        error_setg(errp, "Parameter 'arbiter' must be a UUID");
    } else if (options->has_confirm_restart && options->confirm_restart &&
               !past_has_place()) {
        error_setg(errp, "A VM without a writable disk has no place for what "
                         "stops a restart of it. Give it journal=PATH");
    } else if (!speculation_check_fixed("start replication", errp)) {
        return false;
    } else if (migration_is_running() || migration_in_incoming_postcopy() ||
               !(runstate_is_running() || runstate_check(RUN_STATE_PAUSED) ||
                 runstate_check(RUN_STATE_PRELAUNCH))) {
        error_setg(errp, "Cannot start replication now. The VM must be running "
                         "or paused, and not migrating");
    } else {
        return true;
    }
    return false;
}

bool primary_start(const SpeculationReplicateOptions *options,
                   PrimaryDone *done, void *opaque, Error **errp)
{
    g_autoptr(SocketAddress) address = NULL;
    const char *hostname = options->tls_hostname;
    ReplicaTerms *terms = &primary.hello.terms;
    QCryptoTLSCreds *creds = NULL;

    if (!primary_check_start(options, errp) ||
        !(address = transport_parse_uri(options->uri, errp)) ||
        !transport_get_creds(options->tls_creds, options->tls_key,
                             QCRYPTO_TLS_CREDS_ENDPOINT_CLIENT, &creds, errp)) {
        return false;
    }
    if (!hostname && address->type == SOCKET_ADDRESS_TYPE_INET) {
        hostname = address->u.inet.host;
    }

    memset(&primary, 0, sizeof(primary));
    primary.phase = PHASE_CONNECTING;
    qemu_uuid_generate(&terms->session);
    terms->on_loss =
        options->has_on_loss ? options->on_loss : SPECULATION_ON_LOSS_CONTINUE;
    terms->confirm_restart =
        options->has_confirm_restart && options->confirm_restart;
    if (options->arbiter) {
        qemu_uuid_parse(options->arbiter, &terms->arbiter);
    }
    primary.hello.timeout_ms =
        options->has_timeout_ms ? options->timeout_ms : DEFAULT_TIMEOUT_MS;
    primary.fixed_epoch_ns =
        options->has_x_epoch_ms ? options->x_epoch_ms * SCALE_MS : 0;
    primary.verify = options->has_x_verify && options->x_verify;
    primary.done = done;
    primary.done_opaque = opaque;

    replica_status_reset(SPECULATION_REPLICATION_STATE_SYNCING,
                         SPECULATION_ROLE_PRIMARY);
    replica_status.terms = *terms;
    replica_status.uri = transport_format_uri(address);
    replica_status.sync.total = current_machine->ram_size;
    replica_status.sync.remaining = current_machine->ram_size;

    primary.transport =
        transport_connect(address, creds, hostname, primary_connected);
    object_unref(creds);
    return true;
}

static void primary_say_goodbye(void)
{
    primary_renew_patience();
    link_submit(primary.link, &goodbye_job);
}

void primary_leave(PrimaryDone *done, void *opaque)
{
    Error *error = NULL;

    if (primary.phase == PHASE_NONE) {
        primary_go_alone(&error);
        replica_status_publish();
        done(opaque, error);
        return;
    }
    primary.done = done;
    primary.done_opaque = opaque;
    qatomic_set(&primary.abandoning, true);
    /* With confirm-restart, the standby should hear that it is dismissed. */
    if (primary.phase == PHASE_ARMED &&
        (primary_must_ask() || primary.hello.terms.confirm_restart)) {
        primary_say_goodbye();
    } else {
        primary.parting = true;
        primary_end();
    }
}

bool primary_hand_over(PrimaryDone *done, void *opaque, Error **errp)
{
    if (replica_status.state != SPECULATION_REPLICATION_STATE_PROTECTED) {
        error_setg(errp, "Only a protected VM can hand over. See its status");
        return false;
    }
    if (!speculation_check_idle("hand over", errp)) {
        return false;
    }
    timer_del(&hand_over_timer);
    spec_wait_set(SPECULATION_WAIT_REASON_HAND_OVER, true);
    primary.done = done;
    primary.done_opaque = opaque;
    primary.catch_up_mark = position;
    primary_hurry(position);
    return true;
}

void primary_cancel_hand_over(void)
{
    timer_del(&hand_over_timer);
    spec_wait_set(SPECULATION_WAIT_REASON_HAND_OVER, false);
}

static void primary_hand_over_expired(void *opaque)
{
    primary_cancel_hand_over();
}

void primary_shutdown(void)
{
    if (primary.phase == PHASE_ARMED && !primary.leave_by_ms) {
        primary.exiting = primary.hello.terms.confirm_restart;
        primary.will_ask = primary.exiting && !spec_events_guest_end();

        /* With it, a takeover goes on from exactly here. */
        if (primary_has_news() && !primary_is_over()) {
            primary_cut();
        }
        primary_say_goodbye();
    }
    while (primary.phase == PHASE_ARMED && !primary_is_over()) {
        g_usleep(1000);
    }
    if (primary.phase == PHASE_CONNECTING && !primary.failure) {
        error_setg(&primary.failure, "QEMU is exiting");
    }
    if (primary.phase != PHASE_NONE) {
        primary_end();
    }
}

void primary_refresh_status(void)
{
    if (primary.link) {
        replica_status.counters.wire_bytes = link_traffic(primary.link);
    }
    if (primary.link && primary.phase >= PHASE_SYNCING) {
        replica_status.sync.remaining =
            MIN(replica_status.sync.total,
                spec_disk_stream_uncopied() + primary.bytes_in_flight +
                    ram_stream_unsent() * POOL_PAGE_SIZE);
    }
}

void primary_init(void)
{
    static const SpecSource source = {
        .current = primary_current,
        .hurry = primary_hurry,
    };

    step_bh = aio_bh_new(iohandler_get_aio_context(), primary_step, NULL);
    timer_init_ns(&step_timer, QEMU_CLOCK_REALTIME, primary_step, NULL);
    timer_init_ms(&hand_over_timer, QEMU_CLOCK_REALTIME,
                  primary_hand_over_expired, NULL);
    spec_source_register(MARK_REPLICA, &source);
}
