/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The VM's writable disks, as the restore points know them.  The store is open
 * for as long as the disks are this QEMU's.  Main loop, unless noted.
 */
#ifndef SPECULATION_FEATURES_HISTORY_DISKS_TABLE_H
#define SPECULATION_FEATURES_HISTORY_DISKS_TABLE_H

#include "speculation/features/history/disks/seal.h"

/* Never freed, so any thread can keep one. */
typedef struct PastDisk {
    char *name;        /* of its device */
    BlockBackend *blk; /* atomic; NULL once that has gone */
    uint32_t space;    /* atomic; 0 while no point needs its old blocks */
    uint64_t size;     /* as of when it got its space */
    bool is_encrypted;
    Seal seal;
    char *misfit; /* why the points do not fit it, or NULL */
    struct PastDisk *next;
} PastDisk;

void table_init(void);

/* Opens the store, if there is one, and looks at the disks in @backends. */
void table_update(GPtrArray *backends);

/* The PastDisk of @blk, or NULL.  Any thread. */
PastDisk *table_find(BlockBackend *blk);

/* In the order of disks_list(). */
GPtrArray *table_list(void);

/* Sets @store to a reference, or NULL.  Fails if the store cannot be read. */
bool table_open(Store **store, Error **errp);

/* Why no point can be used, or NULL. */
const char *table_misfit(void);

/* A reference to a store that can take a point of the disks as they are. */
Store *table_prepare_keep(Error **errp);

bool table_remove_store(Error **errp);

/* NULL if the store ends with QEMU. */
const char *table_journal(void);

/* The keys of those of @nodes that are encrypted.  Each node may be NULL. */
GPtrArray *table_secrets(BlockDriverState **nodes, unsigned count);

void table_detach(BlockBackend *blk);

/* All disks are about to be overwritten. */
void table_overwrite(void);

/* QEMU exits.  The images are whole, and still open. */
void table_shutdown(void);

#endif
