/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The bytes of one file, in memory: what a reader sees, what is stable, and
 * the unsynced versions between the two.  The caller holds the device's lock.
 */
#ifndef POWERCUT_CONTENTS_H
#define POWERCUT_CONTENTS_H

#include "fate.h"

#include <stddef.h>

#define CONTENTS_MAX_SIZE (UINT64_C(64) << 30)

typedef struct Contents Contents;

/* What was dirty when a sync began.  Later writes are not part of it. */
typedef struct ContentsSync ContentsSync;

Contents *contents_new(void);
void contents_free(Contents *contents);

uint64_t contents_size(const Contents *contents);

/* Bytes that are not holes. */
uint64_t contents_allocated(const Contents *contents);

/* Returns how many bytes there were. */
size_t contents_read(const Contents *contents, uint64_t offset, char *data,
                     size_t length);

/* The first offset from @offset on that is data (or a hole), or the size. */
uint64_t contents_seek(const Contents *contents, uint64_t offset, bool data);

/* Writes zeroes if @data is NULL.  Grows the file if need be. */
void contents_write(Contents *contents, uint64_t offset, const char *data,
                    uint64_t length);

void contents_resize(Contents *contents, uint64_t size);

/* Covers the size, and the pages that overlap the range. */
ContentsSync *contents_sync_begin(Contents *contents, uint64_t offset,
                                  uint64_t length);

typedef enum SyncOutcome {
    SYNC_DONE,
    /* As on Linux, the pages count as clean: readable, but never stable. */
    SYNC_FAILED,
    /* The power went first, so the pages are still at the mercy of the cut. */
    SYNC_CUT,
} SyncOutcome;

/* Frees @sync. */
void contents_sync_end(Contents *contents, ContentsSync *sync,
                       SyncOutcome outcome);

/* Rereads clean pages from the stable ones, as after memory pressure. */
void contents_evict(Contents *contents);

/* Makes what @fate keeps stable, and forgets the rest. */
void contents_cut(Contents *contents, const Fate *fate);

#endif
