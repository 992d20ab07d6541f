/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A small file beside the journal that says that another host may have gone
 * on with these disks' VM.  It outlives a crash.  A VM with neither a writable
 * disk nor journal= has no place for it.  Main loop; each change is durable.
 */
#ifndef SPECULATION_FEATURES_REPLICA_SESSION_PAIR_FILE_H
#define SPECULATION_FEATURES_REPLICA_SESSION_PAIR_FILE_H

#include "speculation/features/replica/session/status.h"

typedef struct PairFile {
    SpeculationRole role;
    ReplicaTerms terms;
    bool synced;
} PairFile;

/* Returns false without an error if there is no file. */
bool pair_file_read(PairFile *pair, Error **errp);

bool pair_file_has_place(void);

/* Stores what replica_status says now. */
bool pair_file_write(Error **errp);

bool pair_file_remove(Error **errp);

#endif
