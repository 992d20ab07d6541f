/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What primary and standby tell of themselves.  Main loop only. */
#ifndef SPECULATION_FEATURES_REPLICA_SESSION_STATUS_H
#define SPECULATION_FEATURES_REPLICA_SESSION_STATUS_H

#include "qapi/qapi-types-speculation-replica.h"
#include "qemu/uuid.h"

/* What the primary has laid down for a session.  Both sides keep it. */
typedef struct ReplicaTerms {
    QemuUUID session; /* null until there is one */
    SpeculationOnLoss on_loss;
    bool confirm_restart;
    bool is_async;
    QemuUUID arbiter; /* null if none was named */
} ReplicaTerms;

/* SpeculationReplicationInfo in the schema documents the members. */
typedef struct ReplicaStatus {
    SpeculationReplicationState state;
    bool has_role;
    SpeculationRole role;
    ReplicaTerms terms;
    SpeculationLinkState link;
    char *uri;
    bool synced;
    bool old_copy;
    bool dismissed; /* a standby whose primary will go on unasked */
    bool primary_ended;
    int64_t last_epoch_ms; /* on the realtime clock; 0 before the first */
    int64_t standby_ms;    /* when the state that the standby has was ours */
    bool is_syncing;
    SpeculationSyncProgress sync;
    SpeculationReplicationCounters counters;
    char *error;

    /* The standby's, if it listens on all addresses of this host. */
    const strList *addresses;
    /* Optional.  Brings the members that change all the time up to date. */
    void (*refresh)(void);
} ReplicaStatus;

extern ReplicaStatus replica_status;

/* Whether a "cont" waits for speculation-unprotect.  It outlives sessions. */
extern bool replica_start_is_pending;

static inline bool replica_state_is(SpeculationReplicationState state)
{
    return replica_status.state == state;
}

/* Forgets the last session. */
void replica_status_reset(SpeculationReplicationState state,
                          SpeculationRole role);

void replica_status_set_error(const Error *error);

/* Sends the event if something that it reports has changed. */
void replica_status_publish(void);

/* Fails if there is a peer.  @action completes the sentence "Cannot ...". */
bool spec_replica_check_off(const char *action, Error **errp);

SpeculationReplicationInfo *spec_replica_query(void);

#endif
