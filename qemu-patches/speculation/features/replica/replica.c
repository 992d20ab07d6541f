/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The status of replication, and its QMP commands. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-speculation-replica.h"
#include "qapi/qapi-events-speculation-replica.h"
#include "qemu/coroutine.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "speculation/base/blockers.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/base/wait.h"
#include "speculation/channels/net/packets.h"
#include "speculation/features/replica/addresses.h"
#include "speculation/features/replica/past.h"
#include "speculation/features/replica/primary.h"
#include "speculation/features/replica/properties.h"
#include "speculation/features/replica/replica.h"
#include "speculation/features/replica/resume.h"
#include "speculation/features/replica/standby.h"
#include "speculation/features/replica/status.h"
#include "speculation/features/verify/verify.h"

ReplicaStatus replica_status;

/* It outlives sessions. */
static struct {
    int64_t seen_ms; /* on the realtime clock; 0 if never */
    char *arbiter;
    char *error;
} supervisor;

static bool state_is(SpeculationReplicationState state)
{
    return replica_status.state == state;
}

void replica_status_reset(SpeculationReplicationState state,
                          SpeculationRole role)
{
    g_free(replica_status.uri);
    g_free(replica_status.error);
    replica_status = (ReplicaStatus){
        .state = state,
        .has_role = true,
        .role = role,
    };
}

void replica_status_set_error(const Error *error)
{
    g_free(replica_status.error);
    replica_status.error = g_strdup(error_get_pretty(error));
}

static SpeculationSupervisorInfo *supervisor_query(void)
{
    SpeculationSupervisorInfo *info = g_new0(SpeculationSupervisorInfo, 1);

    info->age_ms = spec_now_ms() - supervisor.seen_ms;
    info->arbiter = g_strdup(supervisor.arbiter);
    info->error = g_strdup(supervisor.error);
    return info;
}

static void terms_query(const ReplicaTerms *terms,
                        SpeculationReplicationInfo *info)
{
    if (!qemu_uuid_is_null(&terms->session)) {
        info->session = qemu_uuid_unparse_strdup(&terms->session);
        info->has_on_loss = info->has_confirm_restart = true;
        info->on_loss = terms->on_loss;
        info->confirm_restart = terms->confirm_restart;
    }
    if (!qemu_uuid_is_null(&terms->arbiter)) {
        info->arbiter = qemu_uuid_unparse_strdup(&terms->arbiter);
    }
}

SpeculationReplicationInfo *spec_replica_query(void)
{
    SpeculationReplicationInfo *info = g_new0(SpeculationReplicationInfo, 1);
    const ReplicaStatus *status = &replica_status;

    primary_refresh_status();
    standby_refresh_status();
    info->state = status->state;
    info->supervisor = supervisor.seen_ms ? supervisor_query() : NULL;
    if (!status->has_role) {
        return info;
    }
    info->has_role = info->has_link = true;
    info->role = status->role;
    info->link = status->link;
    terms_query(&status->terms, info);
    info->uri = g_strdup(status->uri);
    info->addresses = standby_addresses();
    info->has_addresses = info->addresses != NULL;
    info->has_start_pending =
        state_is(SPECULATION_REPLICATION_STATE_UNCONFIRMED);
    info->start_pending = resume_is_pending();
    info->has_synced = status->role == SPECULATION_ROLE_STANDBY;
    info->synced = status->synced && !status->dismissed;
    info->has_primary_ended = state_is(SPECULATION_REPLICATION_STATE_STANDBY);
    info->primary_ended = status->primary_ended;
    info->has_epoch_age_ms = status->last_epoch_ms != 0;
    info->epoch_age_ms = spec_now_ms() - status->last_epoch_ms;
    if (state_is(SPECULATION_REPLICATION_STATE_SYNCING)) {
        info->sync = g_memdup2(&status->sync, sizeof(status->sync));
    }
    info->counters = g_memdup2(&status->counters, sizeof(status->counters));
    info->error = g_strdup(status->error);
    return info;
}

static Standby replica_standby(void)
{
    switch (replica_status.state) {
    case SPECULATION_REPLICATION_STATE_OFF:
        return STANDBY_NONE;
    case SPECULATION_REPLICATION_STATE_SYNCING:
        return STANDBY_SYNCING;
    case SPECULATION_REPLICATION_STATE_PROTECTED:
        return STANDBY_READY;
    default:
        return STANDBY_MAY_RUN;
    }
}

void replica_status_publish(void)
{
    static ReplicaStatus published;

    spec_verify_set_standby(state_is(SPECULATION_REPLICATION_STATE_STANDBY));
    spec_wait_set(SPECULATION_WAIT_REASON_FENCED,
                  state_is(SPECULATION_REPLICATION_STATE_DEPOSED) ||
                      state_is(SPECULATION_REPLICATION_STATE_UNCONFIRMED));

    if (published.state != replica_status.state &&
        state_is(SPECULATION_REPLICATION_STATE_OFF)) {
        spec_packets_resume();
    }
    if (published.state != replica_status.state ||
        published.link != replica_status.link ||
        published.synced != replica_status.synced) {
        g_autoptr(SpeculationReplicationInfo) info = spec_replica_query();

        published = replica_status;
        qapi_event_send_speculation_replication(info);
    }
}

bool spec_replica_read_past(Error **errp)
{
    ERRP_GUARD();
    ReplicaPast past;

    if (!past_read(&past, errp)) {
        return !*errp;
    }
    replica_status_reset(SPECULATION_REPLICATION_STATE_UNCONFIRMED, past.role);
    replica_status.terms = past.terms;
    replica_status.synced = past.synced;
    replica_status_publish();
    if (!runstate_check(RUN_STATE_INMIGRATE)) {
        warn_report("speculation: these disks were last used by a %s, and "
                    "another host may run the VM now. It will not run before "
                    "speculation-unprotect",
                    SpeculationRole_str(past.role));
    }
    return true;
}

bool spec_replica_check_off(const char *action, Error **errp)
{
    if (!state_is(SPECULATION_REPLICATION_STATE_OFF)) {
        error_setg(errp, "Cannot %s while the state of replication is '%s'. %s",
                   action,
                   SpeculationReplicationState_str(replica_status.state),
                   state_is(SPECULATION_REPLICATION_STATE_STANDBY)
                       ? "Do it on the primary, or after a takeover"
                   : state_is(SPECULATION_REPLICATION_STATE_DEPOSED)
                       ? "The VM runs on the standby now: quit this QEMU"
                       : "End it with speculation-unprotect first");
        return false;
    }
    return true;
}

static bool replica_can_begin(const char *action, Error **errp)
{
    return replica_standby() == STANDBY_MAY_RUN
               ? spec_replica_check_off(action, errp)
               : primary_check_standby_can_verify(errp);
}

void spec_replica_shutdown(void)
{
    primary_shutdown();
    standby_shutdown();
}

void spec_replica_init(void)
{
    spec_blocker_add(SPEC_ACTION_BEGIN, replica_can_begin);
    spec_blocker_add(SPEC_ACTION_RESHAPE, spec_replica_check_off);
    spec_packets_follow_standby(replica_standby);
    addresses_init();
    properties_init();
    primary_init();
    resume_init();
    standby_init();
}

static bool replica_check_session(const char *session, Error **errp)
{
    QemuUUID uuid;

    if (session &&
        (qemu_uuid_parse(session, &uuid) ||
         !qemu_uuid_is_equal(&uuid, &replica_status.terms.session))) {
        error_setg(errp,
                   "'%s' is not the current session of replication. See "
                   "query-speculation",
                   session);
        return false;
    }
    return true;
}

/* A command that waits for the peer, while the main loop runs. */
typedef struct Waiter {
    Coroutine *co;
    const void *options;
    const char *session;
    bool only_with_goodbye;
    Error **errp;
} Waiter;

static void waiter_done(void *opaque, Error *error)
{
    Waiter *waiter = opaque;

    error_propagate(waiter->errp, error);
    aio_co_wake(waiter->co);
}

/* @start runs outside the coroutine, and leads to one waiter_done(). */
static void coroutine_fn waiter_run(Waiter *waiter, QEMUBHFunc *start)
{
    waiter->co = qemu_coroutine_self();
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), start, waiter);
    qemu_coroutine_yield();
}

static void replicate_bh(void *opaque)
{
    Waiter *waiter = opaque;
    Error *error = NULL;

    if (!spec_qmp_check_object(&error) ||
        !primary_start(waiter->options, waiter_done, waiter, &error)) {
        waiter_done(waiter, error);
    }
}

void coroutine_fn qmp_speculation_replicate(SpeculationReplicateOptions *arg,
                                            Error **errp)
{
    waiter_run(&(Waiter){ .options = arg, .errp = errp }, replicate_bh);
}

static void replica_confirm(Error **errp)
{
    if (replica_status.role == SPECULATION_ROLE_STANDBY &&
        !replica_status.synced) {
        error_setg(errp, "These disks are an incomplete copy: their first sync "
                         "never ended. Use them for a standby again");
    } else if (past_forget(errp)) {
        replica_status.state = SPECULATION_REPLICATION_STATE_OFF;
        replica_status_publish();
        resume_confirmed(errp);
    }
}

static bool replica_check_not_cut_off(Error **errp)
{
    if (state_is(SPECULATION_REPLICATION_STATE_LOST) ||
        state_is(SPECULATION_REPLICATION_STATE_UNCONFIRMED)) {
        error_setg(errp, "The standby cannot be told, and may take over. Make "
                         "sure that it cannot, then repeat this");
        return false;
    }
    return true;
}

static void unprotect_bh(void *opaque)
{
    Waiter *waiter = opaque;
    Error *error = NULL;

    if (spec_qmp_check_object(&error) &&
        replica_check_session(waiter->session, &error) &&
        (!waiter->only_with_goodbye || replica_check_not_cut_off(&error))) {
        switch (replica_status.state) {
        case SPECULATION_REPLICATION_STATE_SYNCING:
        case SPECULATION_REPLICATION_STATE_PROTECTED:
        case SPECULATION_REPLICATION_STATE_LOST:
            primary_leave(waiter_done, waiter);
            return;
        case SPECULATION_REPLICATION_STATE_UNCONFIRMED:
            replica_confirm(&error);
            break;
        default:
            spec_replica_check_off("go on alone", &error);
        }
    }
    waiter_done(waiter, error);
}

void coroutine_fn qmp_speculation_unprotect(const char *session,
                                            bool has_only_with_goodbye,
                                            bool only_with_goodbye,
                                            Error **errp)
{
    Waiter waiter = {
        .session = session,
        .only_with_goodbye = has_only_with_goodbye && only_with_goodbye,
        .errp = errp,
    };

    waiter_run(&waiter, unprotect_bh);
}

static void hand_over_bh(void *opaque)
{
    Error *error = NULL;

    if (!spec_qmp_check_object(&error) ||
        !primary_hand_over(waiter_done, opaque, &error)) {
        waiter_done(opaque, error);
    }
}

void coroutine_fn qmp_speculation_hand_over(bool has_cancel, bool cancel,
                                            Error **errp)
{
    if (!has_cancel || !cancel) {
        waiter_run(&(Waiter){ .errp = errp }, hand_over_bh);
    } else if (spec_qmp_check_object(errp)) {
        primary_cancel_hand_over();
    }
}

static void standby_bh(void *opaque)
{
    Waiter *waiter = opaque;
    Error *error = NULL;

    if (spec_qmp_check_object(&error)) {
        standby_start(waiter->options, &error);
    }
    waiter_done(waiter, error);
}

void coroutine_fn qmp_speculation_standby(SpeculationStandbyOptions *arg,
                                          Error **errp)
{
    standby_await_goodbye();
    waiter_run(&(Waiter){ .options = arg, .errp = errp }, standby_bh);
}

void qmp_speculation_supervised(const char *arbiter, const char *error,
                                Error **errp)
{
    if (spec_qmp_check_object(errp)) {
        g_free(supervisor.arbiter);
        g_free(supervisor.error);
        supervisor.seen_ms = spec_now_ms();
        supervisor.arbiter = g_strdup(arbiter);
        supervisor.error = g_strdup(error);
    }
}

static void takeover_bh(void *opaque)
{
    Waiter *waiter = opaque;
    Error *error = NULL;

    standby_take_over(waiter->options, &error);
    waiter_done(waiter, error);
}

void coroutine_fn qmp_speculation_takeover(const char *session,
                                           bool has_only_with_consent,
                                           bool only_with_consent, Error **errp)
{
    TakeoverTerms terms = {
        .only_in_session = session != NULL,
        .only_with_consent = has_only_with_consent && only_with_consent,
    };

    if (!spec_qmp_check_object(errp) || !replica_check_session(session, errp)) {
        return;
    }
    if (terms.only_with_consent) {
        standby_await_consent();
    }
    waiter_run(&(Waiter){ .options = &terms, .errp = errp }, takeover_bh);
}
