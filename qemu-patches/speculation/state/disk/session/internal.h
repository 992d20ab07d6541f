/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What the start of a session shares with the rest of its life. */
#ifndef SPECULATION_STATE_DISK_SESSION_INTERNAL_H
#define SPECULATION_STATE_DISK_SESSION_INTERNAL_H

#include "qemu/thread.h"
#include "qemu/units.h"
#include "speculation/base/config.h"
#include "speculation/state/disk/image/image-io.h"

typedef struct Disk {
    BlockBackend *blk;
    Image *image;
    BlockDriverState *filter; /* once it is in */
    bool marked;
} Disk;

typedef struct Session {
    char *path;
    JournalFile *file;
    Disk *disks;
    unsigned count;
    ImageIO *io;
    /* A disk that could be used without the journal unnoticed, or NULL. */
    const Image *markerless;
    bool flushes_write; /* see JournalOptions */

    QemuThread syncer;
    QemuThread write_back;
    unsigned workers; /* atomic: how many of those still run */

    GMutex publish_lock; /* so that an old status never follows a new one */
    bool full;
} Session;

static inline uint64_t session_new_journal_size(void)
{
    return spec_config->journal_size == SPEC_DEFAULT_SIZE
               ? 1 * GiB
               : spec_config->journal_size;
}

Session *session_new(void);

/* Any filters are drained, and no worker runs. */
void session_free(Session *s);

/* Writes nothing.  Also after a failure, @s has what must be freed. */
bool session_add_disks(Session *s, GPtrArray *backends, Error **errp);

/*
 * Puts in the filters, drained, and writes @header and the markers.  The caller
 * gives @header an empty table of disks, the first sequence number and
 * @drained.
 */
bool session_start(Session *s, const char *path, JournalHeader *header,
                   Error **errp);

#endif
