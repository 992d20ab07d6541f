/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A small file beside the journal that says that another host may have gone
 * on with these disks' VM.  It outlives a crash.  A VM with neither a writable
 * disk nor journal= has no place for it.  Main loop; each change is durable.
 */
#ifndef SPECULATION_FEATURES_REPLICA_PAST_H
#define SPECULATION_FEATURES_REPLICA_PAST_H

#include "speculation/features/replica/status.h"

typedef struct ReplicaPast {
    SpeculationRole role;
    ReplicaTerms terms;
    bool synced;
} ReplicaPast;

/* Returns false without an error if there is no file. */
bool past_read(ReplicaPast *past, Error **errp);

bool past_has_place(void);

/* Stores what replica_status says now. */
bool past_remember(Error **errp);

bool past_forget(Error **errp);

#endif
