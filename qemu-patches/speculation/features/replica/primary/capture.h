/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Takes epochs out of the primary VM, and puts them on the wire. */
#ifndef SPECULATION_FEATURES_REPLICA_PRIMARY_CAPTURE_H
#define SPECULATION_FEATURES_REPLICA_PRIMARY_CAPTURE_H

#include "speculation/features/replica/contents/ram-stream.h"
#include "speculation/timeline/checkpoint.h"

typedef struct Epoch {
    EpochEnd end;            /* the caller sets the number */
    uint64_t mark;           /* of a whole epoch: the output that it covers */
    StreamPages *pages;      /* NULL once they are given back */
    GArray *places;          /* of those pages */
    GPtrArray *writes;       /* of DiskWrite */
    uint64_t ram_bytes;      /* of the pages that were dirty */
    uint64_t kept_ram_bytes; /* of their copies or changes */
    uint64_t disk_bytes;
    int64_t taken_ms;
} Epoch;

static inline uint64_t epoch_kept_bytes(const Epoch *epoch)
{
    return epoch->kept_ram_bytes + epoch->disk_bytes;
}

/* All but capture_encode() are for the main loop. */

/*
 * A part of the first sync: up to @max_pages, and the queued disk writes.
 * @oldest is NULL with no speculation open.
 */
Epoch *capture_part(const Checkpoint *oldest, size_t max_pages);

/*
 * The VM at @checkpoint: that of the oldest open speculation or, with none
 * open, one of the present pause.
 */
Epoch *capture_whole(const Checkpoint *checkpoint, bool with_hashes,
                     Error **errp);

void capture_free(Epoch *epoch);

/* Frees one that may not have arrived, and leaves its contents to a resync. */
void capture_take_back(Epoch *epoch);

/* All but the end record. */
void capture_encode(Epoch *epoch, EpochEncoder *encoder);

#endif
