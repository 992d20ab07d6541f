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
    bool old_copy;
} PairFile;

/* Returns false without an error if there is no file. */
bool pair_file_read(PairFile *pair, Error **errp);

/* NULL if the VM has no lasting journal, and names no place for one. */
char *pair_file_path(void);

/* Fails if it could not be written there, or is @required and has no place. */
bool pair_file_check_place(bool required, Error **errp);

/* For those who keep a group of their own in it. */
bool pair_file_save(GKeyFile *file, const char *path, Error **errp);

/* Stores what replica_status says now. */
bool pair_file_write(Error **errp);

bool pair_file_remove(Error **errp);

#endif
