/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The RAM half of replication.  Counts are in pages.  BQL unless noted. */
#ifndef SPECULATION_REPLICA_RAM_STREAM_H
#define SPECULATION_REPLICA_RAM_STREAM_H

#include "speculation/ram-blocks.h"

/* The guest's blocks, as SpecRam.  A block's index is its number on the wire.
 */
GPtrArray *ram_stream_list(void);

typedef struct StreamPage {
    uint16_t block;
    uint64_t page;
    void *contents;
} StreamPage;

/* In a drained pause, without copy-on-write.  Makes all RAM unsent. */
bool ram_stream_start(Error **errp);

/* Follows the start, once the guest runs again: it takes a while. */
void ram_stream_skip_holes(void);

/* All that was taken has been given back. */
void ram_stream_stop(void);

/* Unsent as of the last spec_rams_collect(). */
size_t ram_stream_unsent(void);

/* Unsent, or in the dirty log. */
size_t ram_stream_backlog(void);

/*
 * Each returns copies of unsent pages, as an array of StreamPage.  The first
 * copies up to @limit from the guest's mapping; the second all, as they were at
 * the oldest checkpoint.
 */
GArray *ram_stream_take(size_t limit);
GArray *ram_stream_take_oldest(void);

void ram_stream_give_back(GArray *pages);

/* Of the guest's mapping, or of the oldest checkpoint.  Needs no lock. */
uint64_t ram_stream_hash(const GPtrArray *rams, bool oldest);

#endif
