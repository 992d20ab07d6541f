/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * How pages differ from those that the standby has.
 *
 * A cache has the pages that were sent lately.  One that has changed little is
 * compared with that, which takes no copy and leaves little to do afterwards.
 * Any other is copied once, and the cache shares that copy.
 *
 * A cache and its changes belong to one thread, but for page_changes_get().
 * Changes must reach the standby in the order in which they were added.
 */
#ifndef SPECULATION_CORE_STREAM_PAGE_CHANGES_H
#define SPECULATION_CORE_STREAM_PAGE_CHANGES_H

#include "speculation/core/stream/page-delta.h"

/* Spare buffers worth keeping for the next epoch: 32 MiB. */
#define EPOCH_SPARE_PAGES 8192

typedef struct PageCache PageCache;
typedef struct PageChanges PageChanges;

typedef struct PageChange {
    uint16_t block;
    uint64_t page;
    const void *before; /* NULL stands for zeroes */
    const void *after;  /* NULL if @delta has the change */
    const uint8_t *delta;
    size_t delta_bytes;
} PageChange;

PageCache *page_cache_new(size_t max_pages);

/* All of its changes have been freed. */
void page_cache_free(PageCache *cache);

/* The pages of this epoch and the last keep their places in a full cache. */
void page_cache_begin_epoch(PageCache *cache);

PageChanges *page_changes_new(PageCache *cache);
void page_changes_free(PageChanges *changes);

/* @remember is false for a page that is unlikely to come again soon. */
void page_changes_add(PageChanges *changes, uint16_t block, uint64_t page,
                      const void *contents, bool remember);

/* A page that is as the cache has it makes no change. */
size_t page_changes_count(const PageChanges *changes);
PageChange page_changes_get(const PageChanges *changes, size_t index);

/* Of the pages that it has had to copy, and of the others' deltas. */
size_t page_changes_bytes(const PageChanges *changes);

#endif
