/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * For the one feature that needs what the disks held before they are written.
 * Main loop, outside coroutines, unless noted.
 */
#ifndef SPECULATION_STATE_DISK_SESSION_GUARD_H
#define SPECULATION_STATE_DISK_SESSION_GUARD_H

#include "speculation/core/journal/store/format.h"

typedef struct SpecDiskGuard {
    /* A session is about to write to these disks.  The result outlasts it. */
    JournalGuard *(*begin_session)(GPtrArray *backends);

    /*
     * Also without the speculation object.  The journal at @path is about to be
     * replayed to @nodes, which are by its disks and may be NULL.
     */
    bool (*begin_replay)(const char *path, const JournalHeader *header,
                         BlockDriverState **nodes, JournalGuard **guard,
                         Error **errp);
    void (*end_replay)(JournalGuard *guard);

    /* A device writes to @blk, perhaps between sessions.  Any thread. */
    int coroutine_fn (*co_write)(BlockBackend *blk,
                                 const JournalRequest *write);

    /* @blk leaves its device. */
    void (*detach)(BlockBackend *blk);

    /* All disks are about to get other contents, unseen. */
    void (*overwrite)(void);
} SpecDiskGuard;

/* Set before main(). */
extern const SpecDiskGuard *spec_disk_guard;

#endif
