/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Storage in memory that forgets.  A power cut keeps any subset of the sectors
 * written since a file's last sync, in any order.  A failed sync leaves them
 * readable, and never stores them.  Thread-safe.
 */
#ifndef TESTS_SIM_STORAGE_H
#define TESTS_SIM_STORAGE_H

#include "speculation/core/journal/journal.h"

#define SIM_SECTOR 512
#define SIM_DISKS 2

typedef struct SimStorage SimStorage;

typedef struct SimFile {
    JournalFile file;
    SimStorage *storage;
    GByteArray *cached;
    GByteArray *stable;
    GArray *unsynced;
    /* Of a disk.  No cut takes them back. */
    bool flagged;
    int64_t written_at;
} SimFile;

struct SimStorage {
    JournalImages images;
    SimFile journal;
    SimFile disks[SIM_DISKS];
    GRecMutex lock;

    Journal *client; /* if set, it is told of image flushes */
    bool lying;      /* syncs succeed and store nothing */

    /* For sim_storage_start(). */
    bool may_grow;
    /* Disk 0 is known by its mtime; disk 1 is encrypted, and has witnesses. */
    bool guarded;

    /* Optional.  Runs before each write and sync, and returns its error. */
    int (*before)(void *opaque, SimFile *file, bool sync);
    void *opaque;
};

/* Disks of zeroes, and a journal file of no bytes. */
SimStorage *sim_storage_new(size_t disk_bytes);
void sim_storage_free(SimStorage *storage);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(SimStorage, sim_storage_free)

/* What a power cut would leave of @storage, which is not changed. */
SimStorage *sim_storage_cut(SimStorage *storage, GRand *rand);

/* What the death of the process would leave: all, but no more durable. */
SimStorage *sim_storage_copy(SimStorage *storage);

/* Flushes a disk as a guest does that waits for the result. */
int sim_storage_flush_for_guest(SimStorage *storage, uint32_t disk);

/* Starts a session with a ring of @capacity bytes, creating the file first. */
Journal *sim_storage_start(SimStorage *storage, uint64_t capacity, bool xsync,
                           void (*changed)(void));

/* Replays the journal.  Returns false if it is refused, or storage fails. */
bool sim_storage_recover(SimStorage *storage, GError **error);

/* Sends a guest's write on its route.  Its data stays the caller's. */
JournalRoute sim_storage_write(SimStorage *storage, JournalRequest write,
                               bool may_wait);

/* Reads as a guest does.  @meanwhile, if set, runs between the steps. */
void sim_storage_read(SimStorage *storage, uint32_t disk, uint64_t offset,
                      uint8_t *data, size_t length, void (*meanwhile)(void *));

#endif
