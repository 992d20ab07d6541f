/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The primary's side of a session, from its start to the ways that it ends.
 *
 *   connecting -> syncing -> armed
 *        ^           |         |
 *        +-- away <--+---------+    (only with async)
 *
 * It is armed from the moment that the first whole epoch is cut, because from
 * then on the standby may take over.  A link that ends earlier is only a failed
 * sync.  All decisions are made in primary_step().
 */
#include "qemu/osdep.h"
#include "hw/boards.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "speculation/base/clock.h"
#include "speculation/base/wait.h"
#include "speculation/channels/events.h"
#include "speculation/features/replica/session/hello.h"
#include "speculation/features/replica/primary/dial.h"
#include "speculation/features/replica/primary/epochs.h"
#include "speculation/features/replica/primary/first-sync.h"
#include "speculation/features/replica/primary/primary.h"
#include "speculation/features/replica/primary/resize.h"
#include "speculation/features/replica/primary/sender.h"
#include "speculation/features/replica/session/pair-file.h"
#include "speculation/features/replica/session/status.h"
#include "speculation/features/verify/verify.h"
#include "speculation/gate/output.h"
#include "speculation/gate/shortcut.h"
#include "speculation/hooks.h"
#include "speculation/state/disk/stream.h"
#include "speculation/timeline/explicit.h"

#define DEFAULT_TIMEOUT_MS 1000
#define DEFAULT_ASYNC_TIMEOUT_MS 3000
#define RECONNECT_MS 250
/* How long after a loss a resync needs only the pages that have changed. */
#define KEEP_RAM_MS 120000
/* How long a goodbye waits for a standby that makes no progress. */
#define GOODBYE_PATIENCE_MS 5000
/* How long the vCPUs wait for the standby's progress, or its takeover. */
#define HAND_OVER_MS 10000
/* How often the backlog is looked at. */
#define TICK_MS 20

typedef enum Phase {
    PHASE_NONE,
    PHASE_AWAY,
    PHASE_CONNECTING,
    PHASE_SYNCING,
    PHASE_ARMED,
} Phase;

static struct {
    Phase phase;
    Hello hello;
    uint64_t bandwidth;
    int64_t fixed_epoch_ms;
    bool with_hashes;
    bool has_met;             /* the standby, on this link or an earlier one */
    uint64_t earlier_traffic; /* of those */
    PrimaryDone *done;        /* a command that waits */
    void *done_opaque;
    Error *failure;      /* ends the session at the next step */
    Error *link_failure; /* ends the link */
    int64_t leave_by_ms; /* nonzero once the goodbye is on its way */
    uint64_t leave_progress;
    bool parting;  /* with a goodbye that needs no answer */
    bool exiting;  /* with confirm-restart, once the standby may take over */
    bool will_ask; /* it exits, and the standby may still take over */
    uint64_t catch_up_mark; /* nonzero while a hand-over waits for its epoch */
    uint64_t catch_up_progress;
    int64_t next_tick_ns;
} primary;

/* These outlive a session. */
static QEMUBH *step_bh;
static QEMUTimer step_timer;
static QEMUTimer hand_over_timer;

void primary_schedule_step(void)
{
    if (primary.phase != PHASE_NONE) {
        qemu_bh_schedule(step_bh);
    }
}

static void primary_refresh_status(void)
{
    if (sender_link()) {
        replica_status.counters.wire_bytes =
            primary.earlier_traffic + link_traffic(sender_link());
    }
    /* What an open speculation has done, nobody has seen. */
    if (primary.phase == PHASE_ARMED && !epochs_have_news() &&
        sender_is_idle()) {
        replica_status.standby_ms = spec_now_ms();
    }
    if (sender_link() && primary.phase >= PHASE_SYNCING) {
        replica_status.sync.remaining =
            MIN(replica_status.sync.total, first_sync_remaining());
    }
}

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

static bool primary_keeps_pair_file(void)
{
    return primary.hello.terms.on_loss == SPECULATION_ON_LOSS_WAIT ||
           primary.hello.terms.confirm_restart;
}

/* Whether a lost link leaves it waiting for speculation-unprotect. */
static bool primary_must_ask(void)
{
    return primary.hello.terms.on_loss == SPECULATION_ON_LOSS_WAIT ||
           primary.exiting || sender_report().consented ||
           spec_wait_is_set(SPECULATION_WAIT_REASON_HAND_OVER);
}

static bool primary_go_alone(Error **errp)
{
    if (primary_keeps_pair_file() && !primary.will_ask &&
        !pair_file_remove(errp)) {
        return false;
    }
    replica_status.state = SPECULATION_REPLICATION_STATE_OFF;
    epochs_stop_holding();
    return true;
}

/* One that goes on alone must not look like one that has died. */
static StreamFrameType primary_last_word(void)
{
    if (primary.parting) {
        return STREAM_BYE;
    }
    return primary.phase == PHASE_ARMED && !primary_must_ask() ? STREAM_REFUSE
                                                               : 0;
}

/* Returns why the link ended, if not because of this call. */
static Error *primary_tear_down(void)
{
    Error *error = NULL;

    primary_refresh_status();
    primary.earlier_traffic = replica_status.counters.wire_bytes;
    dial_cancel();
    if (sender_link()) {
        error = sender_close(primary_last_word());
    }
    error_propagate(&error, g_steal_pointer(&primary.link_failure));
    if (primary.phase >= PHASE_SYNCING) {
        first_sync_stop_streams();
    }
    replica_status.is_syncing = false;
    timer_del(&step_timer);
    spec_wait_set(SPECULATION_WAIT_REASON_REPLICA_BEHIND, false);
    return error;
}

/* Whether the end of this link is not that of the session. */
static bool primary_will_reconnect(void)
{
    return primary.hello.terms.is_async && primary.has_met &&
           !primary.failure && !primary.leave_by_ms &&
           !sender_report().refused && !sender_report().deposed &&
           !primary_must_ask();
}

static void primary_retreat(void)
{
    bool was_up = primary.phase >= PHASE_SYNCING;
    g_autoptr(Error) error = primary_tear_down();

    if (error) {
        replica_status_set_error(error);
    }
    if (error && was_up) {
        warn_report("speculation: connecting to the standby again: %s",
                    error_get_pretty(error));
    }
    sender_reset();
    primary.phase = PHASE_AWAY;
    primary.next_tick_ns = spec_now_ns() + RECONNECT_MS * SCALE_MS;
    timer_mod_ns(&step_timer, primary.next_tick_ns);
    replica_status.link = SPECULATION_LINK_STATE_LOST;
    replica_status_publish();
}

static void primary_end(void)
{
    bool had_link = sender_link() != NULL;
    Error *error = primary_tear_down();
    SenderReport heard = sender_report();
    /* A standby refuses the first whole epoch at the latest. */
    bool armed = primary.phase == PHASE_ARMED && !heard.refused;
    bool connecting = !primary.has_met;
    bool lost = armed && !heard.goodbye_confirmed && !primary.parting;
    Error *verdict = NULL;

    primary.phase = PHASE_NONE;
    error_propagate(&error, g_steal_pointer(&primary.failure));
    dial_forget();
    spec_disk_stream_close();
    /* The dirty log slows the guest, so it stays on only after an accident. */
    ram_stream_stop_in(error && !heard.deposed ? KEEP_RAM_MS : 0);
    replica_status.link = lost    ? SPECULATION_LINK_STATE_LOST
                          : armed ? SPECULATION_LINK_STATE_CLOSED
                                  : SPECULATION_LINK_STATE_NONE;
    if (error) {
        replica_status_set_error(error);
    }

    if (heard.deposed) {
        replica_status.state = SPECULATION_REPLICATION_STATE_DEPOSED;
        replica_status.link = SPECULATION_LINK_STATE_CLOSED;
        error_setg(&verdict, "The standby has taken over. Quit this QEMU");
        if (!primary_keeps_pair_file()) {
            pair_file_write(&error_warn);
        }
    } else if (lost && primary_must_ask()) {
        replica_status.state = SPECULATION_REPLICATION_STATE_LOST;
        error_setg(&verdict, "The standby did not confirm, and may take over. "
                             "Make sure that it cannot, then repeat this");
    } else if (!primary_go_alone(&verdict)) {
        replica_status.state = SPECULATION_REPLICATION_STATE_LOST;
    } else if (connecting && error) {
        /* A standby that expects TLS just hangs up. */
        bool unanswered = had_link && !heard.accepted && !heard.refused &&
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

/* Steps */

bool primary_check_standby_can_verify(Error **errp)
{
    if (spec_verify_is_on() && sender_link() && sender_report().no_rollback) {
        error_setg(errp, "The two VMs differ: the standby has rollback=off, so "
                         "it could not go on verifying. Start it without that");
        return false;
    }
    return true;
}

/* The disks are fixed from here on. */
static bool primary_meet(Error **errp)
{
    if (!spec_disk_stream_open(resize_standby_disk, errp) ||
        (primary_keeps_pair_file() && !pair_file_write(errp))) {
        return false;
    }
    replica_status.sync.total = current_machine->ram_size;
    for (uint32_t disk = 0; disk < spec_disk_stream_count(); disk++) {
        replica_status.sync.total += spec_disk_stream_size(disk);
    }
    return true;
}

static void primary_start_sync(void)
{
    if (!primary_check_standby_can_verify(&primary.failure) ||
        (!primary.has_met && !primary_meet(&primary.failure)) ||
        !first_sync_start(primary.bandwidth, &primary.failure)) {
        return;
    }
    primary.has_met = true;
    primary.phase = PHASE_SYNCING;
    g_clear_pointer(&replica_status.error, g_free);
    replica_status.is_syncing = true;
    replica_status.link = SPECULATION_LINK_STATE_UP;
    replica_status_publish();
    primary_answer(NULL);
}

static void primary_connected(QIOChannel *channel, int fd, Error *error)
{
    if (error) {
        primary.link_failure = error;
        primary_schedule_step();
    } else {
        sender_open(channel, fd, &primary.hello, step_bh);
    }
}

static void primary_connect(void)
{
    primary.phase = PHASE_CONNECTING;
    sender_reset();
    epochs_reset(primary.fixed_epoch_ms, primary.with_hashes);
    dial_start(primary_connected);
}

static void primary_renew_patience(void)
{
    primary.leave_by_ms = spec_now_ns() / SCALE_MS + GOODBYE_PATIENCE_MS;
}

/* On a slow link, the goodbye may take long and still be on its way. */
static void primary_watch_goodbye(void)
{
    uint64_t progress = sender_progress();

    if (progress != primary.leave_progress) {
        primary.leave_progress = progress;
        primary_renew_patience();
    } else if (spec_now_ns() / SCALE_MS > primary.leave_by_ms &&
               !primary.failure) {
        error_setg(&primary.failure, "the standby did not confirm the end");
    }
}

static bool primary_is_over(void)
{
    if (primary.leave_by_ms) {
        primary_watch_goodbye();
    }
    return primary.failure || primary.link_failure ||
           (sender_link() && link_has_ended(sender_link()));
}

static void primary_watch_hand_over(void)
{
    if (primary.catch_up_mark &&
        sender_report().mark >= primary.catch_up_mark) {
        primary.catch_up_mark = 0;
        spec_output_finish_release();
        timer_mod(&hand_over_timer, spec_now_ns() / SCALE_MS + HAND_OVER_MS);
        primary_answer(NULL);
    }
}

static void primary_step(void *opaque)
{
    bool tick = spec_now_ns() >= primary.next_tick_ns;
    int64_t next_ns = INT64_MAX;

    if (primary.phase == PHASE_NONE) {
        return;
    }
    if (tick) {
        primary.next_tick_ns = spec_now_ns() + TICK_MS * SCALE_MS;
    }
    sender_reap();
    if (primary_is_over() || primary.leave_by_ms) {
        /* Nothing more is sent. */
    } else if (primary.phase == PHASE_AWAY) {
        if (tick) {
            primary_connect();
        }
    } else if (primary.phase == PHASE_ARMED) {
        sender_consent();
        next_ns = epochs_step(tick, &primary.failure);
        if (tick && primary_will_reconnect() &&
            spec_disk_stream_queued() >= BACKLOG_TO_RESYNC) {
            error_setg(&primary.link_failure,
                       "the guest writes faster than the link can follow");
        }
    } else if (primary.phase == PHASE_SYNCING) {
        if (first_sync_step(&next_ns, &primary.failure)) {
            primary.phase = PHASE_ARMED;
        }
    } else if (sender_report().accepted) {
        primary_start_sync();
        next_ns = 0;
    }

    if (primary_is_over() && primary_will_reconnect()) {
        primary_retreat();
    } else if (primary_is_over()) {
        primary_end();
    } else {
        replica_status_publish();
        timer_mod_ns(&step_timer, MIN(next_ns, primary.next_tick_ns));
        primary_watch_hand_over();
    }
}

/* Commands */

static bool primary_check_start(const SpeculationReplicateOptions *options,
                                Error **errp)
{
    bool waits =
        options->has_on_loss && options->on_loss == SPECULATION_ON_LOSS_WAIT;
    QemuUUID uuid;

    if (options->has_timeout_ms &&
        (options->timeout_ms < HELLO_MIN_TIMEOUT_MS ||
         options->timeout_ms > HELLO_MAX_TIMEOUT_MS)) {
        error_setg(errp, "Parameter 'timeout-ms' must be from %d to %d",
                   HELLO_MIN_TIMEOUT_MS, HELLO_MAX_TIMEOUT_MS);
    } else if (options->has_x_epoch_ms &&
               (options->x_epoch_ms < 1 ||
                options->x_epoch_ms > EPOCH_CEILING_MS)) {
        error_setg(errp, "Parameter 'x-epoch-ms' must be from 1 to %d",
                   EPOCH_CEILING_MS);
    } else if (options->has_max_bandwidth &&
               options->max_bandwidth < SYNC_MIN_BANDWIDTH) {
        error_setg(errp, "Parameter 'max-bandwidth' must be at least %d",
                   SYNC_MIN_BANDWIDTH);
    } else if (options->async && (options->arbiter || waits)) {
        error_setg(errp, "With 'async' nothing waits and nothing fails over by "
                         "itself. Leave out 'arbiter' and 'on-loss'");
    } else if (options->arbiter && qemu_uuid_parse(options->arbiter, &uuid)) {
        error_setg(errp, "Parameter 'arbiter' must be a UUID");
    } else if ((options->confirm_restart || waits) &&
               !pair_file_check_place(options->confirm_restart, errp)) {
        return false;
    } else if (!spec_replica_check_off("start replication", errp)) {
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
    ReplicaTerms *terms = &primary.hello.terms;
    char *uri;

    if (!primary_check_start(options, errp) ||
        !(uri = dial_configure(options, errp))) {
        return false;
    }

    memset(&primary, 0, sizeof(primary));
    primary.bandwidth = options->max_bandwidth;
    primary.fixed_epoch_ms = options->x_epoch_ms;
    primary.with_hashes = options->x_verify;
    terms->is_async = options->async;
    qemu_uuid_generate(&terms->session);
    terms->on_loss =
        options->has_on_loss ? options->on_loss : SPECULATION_ON_LOSS_CONTINUE;
    terms->confirm_restart =
        options->has_confirm_restart && options->confirm_restart;
    if (options->arbiter) {
        qemu_uuid_parse(options->arbiter, &terms->arbiter);
    }
    primary.hello.timeout_ms = options->has_timeout_ms ? options->timeout_ms
                               : terms->is_async ? DEFAULT_ASYNC_TIMEOUT_MS
                                                 : DEFAULT_TIMEOUT_MS;
    primary.done = done;
    primary.done_opaque = opaque;

    /* The standby has to learn the addresses that the guest sends from. */
    spec_shortcut_close();
    replica_status_reset(SPECULATION_REPLICATION_STATE_SYNCING,
                         SPECULATION_ROLE_PRIMARY);
    replica_status.refresh = primary_refresh_status;
    replica_status.terms = *terms;
    replica_status.uri = uri;
    replica_status.sync.total = current_machine->ram_size;
    replica_status.sync.remaining = current_machine->ram_size;
    primary_connect();
    return true;
}

static void primary_say_goodbye(Goodbye goodbye)
{
    primary_renew_patience();
    sender_say_goodbye(goodbye);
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
    sender_abandon_epochs();
    /* With confirm-restart, the standby should hear that it is dismissed. */
    if (primary.phase == PHASE_ARMED &&
        (primary_must_ask() || primary.hello.terms.confirm_restart)) {
        primary_say_goodbye(GOODBYE_GOES_ON);
    } else {
        primary.parting = true;
        primary_end();
    }
}

bool primary_hand_over(PrimaryDone *done, void *opaque, Error **errp)
{
    if (primary.phase != PHASE_ARMED || replica_status.is_syncing) {
        error_setg(errp, "Only a protected VM can hand over, or a trailing one "
                         "whose link is up and in sync. See its status");
        return false;
    }
    if (!spec_open_check_decided("hand over", errp) ||
        !spec_verify_hurry_all("hand over", errp)) {
        return false;
    }
    primary.catch_up_progress = sender_progress();
    timer_mod(&hand_over_timer, spec_now_ns() / SCALE_MS + HAND_OVER_MS);
    spec_wait_set(SPECULATION_WAIT_REASON_HAND_OVER, true);
    primary.done = done;
    primary.done_opaque = opaque;
    if (primary.hello.terms.is_async) {
        epochs_start_holding();
    }
    primary.catch_up_mark = epochs_demand();
    return true;
}

void primary_cancel_hand_over(void)
{
    timer_del(&hand_over_timer);
    spec_wait_set(SPECULATION_WAIT_REASON_HAND_OVER, false);
    if (replica_state_is(SPECULATION_REPLICATION_STATE_TRAILING)) {
        epochs_stop_holding();
    }
}

/* No other QMP command runs while this one waits, so it must end. */
static void primary_hand_over_expired(void *opaque)
{
    Error *error = NULL;

    if (primary.catch_up_mark &&
        sender_progress() != primary.catch_up_progress) {
        primary.catch_up_progress = sender_progress();
        timer_mod(&hand_over_timer, spec_now_ns() / SCALE_MS + HAND_OVER_MS);
        return;
    }
    primary_cancel_hand_over();
    if (primary.catch_up_mark) {
        primary.catch_up_mark = 0;
        error_setg(
            &error,
            "The standby has not caught up, and the VM goes on here. See in its status what it waits for");
        primary_answer(error);
    }
}

void primary_shutdown(void)
{
    bool may_take_over =
        primary.phase == PHASE_ARMED ||
        replica_state_is(SPECULATION_REPLICATION_STATE_TRAILING);

    if (may_take_over && !primary.leave_by_ms) {
        primary.exiting = primary.hello.terms.confirm_restart;
        primary.will_ask = primary.exiting && !spec_events_guest_end();
    }
    if (primary.phase == PHASE_ARMED && !primary.leave_by_ms) {
        /* With it, a takeover goes on from exactly here. */
        if (epochs_have_news() && !primary_is_over()) {
            epochs_cut(&primary.failure);
        }
        primary_say_goodbye(primary.will_ask ? GOODBYE_WILL_ASK
                                             : GOODBYE_QUITS);
    }
    while (primary.phase == PHASE_ARMED && !primary_is_over()) {
        g_usleep(1000);
    }
    if (primary.phase != PHASE_NONE && !primary.has_met && !primary.failure) {
        error_setg(&primary.failure, "QEMU is exiting");
    }
    if (primary.phase != PHASE_NONE) {
        primary_end();
    }
}

/* The oldest checkpoint may be another now. */
static void primary_committed(uint64_t id)
{
    primary_schedule_step();
}

void primary_init(void)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_FEATURE,
        .committed = primary_committed,
    };

    spec_participant_add(&participant);
    step_bh = aio_bh_new(iohandler_get_aio_context(), primary_step, NULL);
    spec_timer_init(&step_timer, SCALE_NS, primary_step, NULL);
    spec_timer_init(&hand_over_timer, SCALE_MS, primary_hand_over_expired,
                    NULL);
    epochs_init();
}
