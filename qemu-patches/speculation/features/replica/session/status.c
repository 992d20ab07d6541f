/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What primary and standby tell of themselves. */
#include "qemu/osdep.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-builtin-visit.h"
#include "qapi/qapi-commands-speculation-replica.h"
#include "qapi/qapi-events-speculation-replica.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/base/wait.h"
#include "speculation/channels/net/packets.h"
#include "speculation/features/replica/session/status.h"
#include "speculation/features/verify/verify.h"

ReplicaStatus replica_status;
bool replica_start_is_pending;

/* It outlives sessions. */
static struct {
    int64_t seen_ms; /* on the realtime clock; 0 if never */
    char *arbiter;
    char *error;
} supervisor;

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
        info->has_on_loss = info->has_confirm_restart = info->has_async = true;
        info->async = terms->is_async;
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

    if (status->refresh) {
        status->refresh();
    }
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
    info->addresses = QAPI_CLONE(strList, status->addresses);
    info->has_addresses = info->addresses != NULL;
    info->has_start_pending =
        replica_state_is(SPECULATION_REPLICATION_STATE_UNCONFIRMED);
    info->start_pending = replica_start_is_pending;
    info->has_synced = status->role == SPECULATION_ROLE_STANDBY;
    info->synced = status->synced && !status->dismissed;
    info->has_old_copy = info->has_synced;
    info->old_copy = status->old_copy && !status->synced;
    info->has_primary_ended =
        replica_state_is(SPECULATION_REPLICATION_STATE_STANDBY);
    info->primary_ended = status->primary_ended;
    info->has_epoch_age_ms = status->last_epoch_ms != 0;
    info->epoch_age_ms = spec_now_ms() - status->last_epoch_ms;
    info->has_lag_ms = replica_state_is(SPECULATION_REPLICATION_STATE_TRAILING);
    info->lag_ms = spec_now_ms() - status->standby_ms;
    if (replica_state_is(SPECULATION_REPLICATION_STATE_SYNCING) ||
        (info->has_lag_ms && status->is_syncing)) {
        info->sync = g_memdup2(&status->sync, sizeof(status->sync));
    }
    info->counters = g_memdup2(&status->counters, sizeof(status->counters));
    info->error = g_strdup(status->error);
    return info;
}

void replica_status_publish(void)
{
    static ReplicaStatus published;

    spec_verify_set_standby(
        replica_state_is(SPECULATION_REPLICATION_STATE_STANDBY));
    spec_wait_set(
        SPECULATION_WAIT_REASON_FENCED,
        replica_state_is(SPECULATION_REPLICATION_STATE_DEPOSED) ||
            replica_state_is(SPECULATION_REPLICATION_STATE_UNCONFIRMED));

    if (published.state != replica_status.state &&
        replica_state_is(SPECULATION_REPLICATION_STATE_OFF)) {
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

bool spec_replica_check_off(const char *action, Error **errp)
{
    if (!replica_state_is(SPECULATION_REPLICATION_STATE_OFF)) {
        error_setg(errp, "Cannot %s while the state of replication is '%s'. %s",
                   action,
                   SpeculationReplicationState_str(replica_status.state),
                   replica_state_is(SPECULATION_REPLICATION_STATE_STANDBY)
                       ? "Do it on the primary, or after a takeover"
                   : replica_state_is(SPECULATION_REPLICATION_STATE_DEPOSED)
                       ? "The VM runs on the standby now: quit this QEMU"
                       : "End it with speculation-unprotect first");
        return false;
    }
    return true;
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
