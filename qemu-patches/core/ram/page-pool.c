/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Page-sized buffers, cut from huge pages. */
#include "speculation/core/ram/page-pool.h"

#include <errno.h>
#include <stdint.h>
#include <sys/mman.h>

#define CHUNK_SIZE ((size_t)2 << 20)
#define CHUNK_PAGES (CHUNK_SIZE / POOL_PAGE_SIZE - 1)

/* The first page of a chunk, which is aligned so that any page finds it. */
typedef struct Chunk {
    GList link;
    size_t free_count;
    uint16_t free_pages[CHUNK_PAGES];
} Chunk;

G_STATIC_ASSERT(sizeof(Chunk) <= POOL_PAGE_SIZE);

static Chunk *chunk_new(PagePool *pool)
{
    uint8_t *area = mmap(NULL, 2 * CHUNK_SIZE, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    size_t skipped = -(uintptr_t)area % CHUNK_SIZE;
    Chunk *chunk;

    if (area == MAP_FAILED) {
        g_error("no memory for a checkpoint: %s", g_strerror(errno));
    }
    if (skipped) {
        munmap(area, skipped);
    }
    munmap(area + skipped + CHUNK_SIZE, CHUNK_SIZE - skipped);
    chunk = (Chunk *)(area + skipped);
    madvise(chunk, CHUNK_SIZE, MADV_HUGEPAGE);
    madvise(chunk, CHUNK_SIZE, MADV_DONTFORK);

    pool->chunks++;
    chunk->link.data = chunk;
    for (size_t page = CHUNK_PAGES; page > 0; page--) {
        chunk->free_pages[chunk->free_count++] = page;
    }
    return chunk;
}

void *page_pool_get(PagePool *pool)
{
    Chunk *chunk = g_queue_peek_head(&pool->partial);
    size_t page;

    if (!chunk) {
        GList *link = g_queue_pop_head_link(&pool->unused);

        chunk = link ? link->data : chunk_new(pool);
        g_queue_push_head_link(&pool->partial, &chunk->link);
    }
    page = chunk->free_pages[--chunk->free_count];
    if (!chunk->free_count) {
        g_queue_unlink(&pool->partial, &chunk->link);
    }
    pool->pages_in_use++;
    return (uint8_t *)chunk + page * POOL_PAGE_SIZE;
}

void page_pool_put(PagePool *pool, void *page)
{
    size_t offset = (uintptr_t)page % CHUNK_SIZE;
    Chunk *chunk = (Chunk *)((uint8_t *)page - offset);

    if (!chunk->free_count) {
        g_queue_push_tail_link(&pool->partial, &chunk->link);
    }
    chunk->free_pages[chunk->free_count++] = offset / POOL_PAGE_SIZE;
    if (chunk->free_count == CHUNK_PAGES) {
        g_queue_unlink(&pool->partial, &chunk->link);
        g_queue_push_head_link(&pool->unused, &chunk->link);
    }
    pool->pages_in_use--;
}

bool page_pool_grow(PagePool *pool, size_t pages)
{
    Chunk *chunk;

    if ((pool->chunks + 1) * CHUNK_PAGES > pages) {
        return false;
    }
    chunk = chunk_new(pool);
    for (size_t page = 1; page <= CHUNK_PAGES; page++) {
        ((volatile uint8_t *)chunk)[page * POOL_PAGE_SIZE] = 0;
    }
    g_queue_push_tail_link(&pool->unused, &chunk->link);
    return true;
}

void page_pool_trim(PagePool *pool, size_t keep_pages)
{
    while (pool->unused.length * CHUNK_PAGES > keep_pages) {
        munmap(g_queue_pop_tail_link(&pool->unused)->data, CHUNK_SIZE);
        pool->chunks--;
    }
}
