/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The primary's side of replication.  Call from the main loop itself. */
#ifndef SPECULATION_FEATURES_REPLICA_PRIMARY_PRIMARY_H
#define SPECULATION_FEATURES_REPLICA_PRIMARY_PRIMARY_H

#include "qapi/qapi-types-speculation-replica.h"

/* Takes @error, which is NULL on success. */
typedef void PrimaryDone(void *opaque, Error *error);

void primary_init(void);

/* Unless it fails at once, calls @done when the standby has answered. */
bool primary_start(const SpeculationReplicateOptions *options,
                   PrimaryDone *done, void *opaque, Error **errp);

/* Goes on alone, after a goodbye if the link is up.  May call @done at once. */
void primary_leave(PrimaryDone *done, void *opaque);

/* Unless it fails at once, calls @done when the standby has caught up. */
bool primary_hand_over(PrimaryDone *done, void *opaque, Error **errp);
void primary_cancel_hand_over(void);

/* Fails if this VM is verified, and its standby could not be. */
bool primary_check_standby_can_verify(Error **errp);

void primary_shutdown(void);

/* Something has changed that may make an epoch or a part of one due. */
void primary_schedule_step(void);

#endif
