/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What primary and standby tell of themselves.  Main loop only. */
#ifndef SPECULATION_FEATURES_REPLICA_STATUS_H
#define SPECULATION_FEATURES_REPLICA_STATUS_H

#include "qapi/qapi-types-speculation-replica.h"
#include "qemu/uuid.h"

/* What the primary has laid down for a session.  Both sides keep it. */
typedef struct ReplicaTerms {
    QemuUUID session; /* null until there is one */
    SpeculationOnLoss on_loss;
    bool confirm_restart;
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
    bool dismissed; /* a standby whose primary will go on unasked */
    bool primary_ended;
    int64_t last_epoch_ms; /* on the realtime clock; 0 before the first */
    SpeculationSyncProgress sync;
    SpeculationReplicationCounters counters;
    char *error;
} ReplicaStatus;

extern ReplicaStatus replica_status;

/* Forgets the last session. */
void replica_status_reset(SpeculationReplicationState state,
                          SpeculationRole role);

void replica_status_set_error(const Error *error);

/* Sends the event if something that it reports has changed. */
void replica_status_publish(void);

#endif
