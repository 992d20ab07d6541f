/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The disks as they were at a point, while the guest runs.  For a thread
 * without the BQL; needs the main context to be polled.  0 or a negative errno.
 */
#ifndef SPECULATION_FEATURES_HISTORY_DISKS_VIEW_H
#define SPECULATION_FEATURES_HISTORY_DISKS_VIEW_H

#include "speculation/core/journal/store/io.h"
#include "speculation/features/history/archive/points.h"
#include "speculation/features/history/disks/table.h"

/* Reads and probes one disk below the journal, in a session or not. */
typedef struct ViewImages {
    JournalImages images;
    PastDisk *disk;
    bool ignores_drain; /* a request that the drain waits for needs it */
} ViewImages;

ViewImages view_images(PastDisk *disk, bool ignores_drain);

/* Blocks within the disk.  Zeroes fill up the last one. */
int view_read(const Pin *point, PastDisk *disk, uint64_t first, size_t count,
              uint8_t *data);

/* Shortens *@count to blocks that are all known to be zero (1), or not (0). */
int view_probe(const Pin *point, PastDisk *disk, uint64_t first,
               uint64_t *count);

#endif
