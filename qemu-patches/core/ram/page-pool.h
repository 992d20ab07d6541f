/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Page-sized buffers, cut from huge pages and kept for reuse, so that a
 * checkpoint rarely takes a page fault.  Not thread-safe.
 */
#ifndef SPECULATION_CORE_RAM_PAGE_POOL_H
#define SPECULATION_CORE_RAM_PAGE_POOL_H

#include <glib.h>
#include <stdbool.h>

#define POOL_PAGE_SIZE 4096

/* All zero is an empty pool. */
typedef struct PagePool {
    GQueue partial; /* chunks with pages in use and pages to spare */
    GQueue unused;  /* chunks with no page in use */
    size_t chunks;
    size_t pages_in_use;
} PagePool;

/* Aborts if the host is out of memory. */
void *page_pool_get(PagePool *pool);

void page_pool_put(PagePool *pool, void *page);

/*
 * Adds a chunk, already faulted in, unless the pool as a whole would then have
 * more than @pages.  Returns whether it did.
 */
bool page_pool_grow(PagePool *pool, size_t pages);

/* Gives back to the host all unused chunks but about @keep_pages. */
void page_pool_trim(PagePool *pool, size_t keep_pages);

#endif
