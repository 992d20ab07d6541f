/* SPDX-License-Identifier: GPL-2.0-or-later */
/* How pages differ from those that the standby has. */
#include "speculation/core/stream/page-changes.h"

#define PAGE_BITS 48
/* With more lines than this, a copy is quicker than a delta. */
#define FEW_LINES 16

/* Nothing writes to it while a change refers to it. */
typedef struct Copy {
    void *contents;
    unsigned references;

    /* While the cache has it */
    uint64_t key;
    uint64_t epoch; /* of its last use */
    GList link;
} Copy;

struct PageCache {
    PagePool pool;
    GHashTable *copies;
    GQueue by_age; /* the least recently used first */
    size_t max_pages;
    uint64_t epoch;
};

typedef struct Entry {
    uint64_t key;
    Copy *before, *after;
    size_t delta_at, delta_bytes; /* without @after */
} Entry;

struct PageChanges {
    PageCache *cache;
    GArray *entries;
    GString *deltas;
    size_t copies;
};

static Copy *copy_new(PageCache *cache, uint64_t key, const void *contents)
{
    Copy *copy = g_new(Copy, 1);

    *copy = (Copy){
        .contents = page_pool_get(&cache->pool),
        .references = 1,
        .key = key,
        .link.data = copy,
    };
    memcpy(copy->contents, contents, POOL_PAGE_SIZE);
    return copy;
}

static void copy_unref(PageCache *cache, Copy *copy)
{
    if (copy && !--copy->references) {
        page_pool_put(&cache->pool, copy->contents);
        g_free(copy);
    }
}

static void cache_make_newest(PageCache *cache, Copy *copy)
{
    copy->epoch = cache->epoch;
    g_queue_push_tail_link(&cache->by_age, &copy->link);
}

static void cache_add(PageCache *cache, Copy *copy)
{
    copy->references++;
    g_hash_table_insert(cache->copies, GSIZE_TO_POINTER(copy->key), copy);
    cache_make_newest(cache, copy);
}

/*
 * If the oldest always had to go, a guest that cycles through more pages than
 * the cache holds would find none of them there.
 */
static bool cache_make_room(PageCache *cache)
{
    Copy *oldest = g_queue_peek_head(&cache->by_age);

    if (cache->by_age.length < cache->max_pages) {
        return true;
    }
    if (oldest->epoch + 1 >= cache->epoch) {
        return false;
    }
    g_queue_unlink(&cache->by_age, &oldest->link);
    g_hash_table_remove(cache->copies, GSIZE_TO_POINTER(oldest->key));
    copy_unref(cache, oldest);
    return true;
}

PageCache *page_cache_new(size_t max_pages)
{
    PageCache *cache = g_new0(PageCache, 1);

    g_assert(max_pages > 0);
    cache->copies = g_hash_table_new(NULL, NULL);
    cache->max_pages = max_pages;
    return cache;
}

void page_cache_free(PageCache *cache)
{
    GList *link;

    while ((link = g_queue_pop_head_link(&cache->by_age))) {
        copy_unref(cache, link->data);
    }
    g_assert(!cache->pool.pages_in_use);
    page_pool_trim(&cache->pool, 0);
    g_hash_table_destroy(cache->copies);
    g_free(cache);
}

void page_cache_begin_epoch(PageCache *cache)
{
    cache->epoch++;
}

PageChanges *page_changes_new(PageCache *cache)
{
    PageChanges *changes = g_new0(PageChanges, 1);

    changes->cache = cache;
    changes->entries = g_array_new(false, false, sizeof(Entry));
    changes->deltas = g_string_new(NULL);
    return changes;
}

void page_changes_free(PageChanges *changes)
{
    for (size_t i = changes->entries->len; i > 0; i--) {
        Entry *entry = &g_array_index(changes->entries, Entry, i - 1);

        copy_unref(changes->cache, entry->before);
        copy_unref(changes->cache, entry->after);
    }
    page_pool_trim(&changes->cache->pool, EPOCH_SPARE_PAGES);
    g_array_free(changes->entries, true);
    g_string_free(changes->deltas, true);
    g_free(changes);
}

/* Returns false and does nothing if the page must be copied. */
static bool changes_add_delta(PageChanges *changes, Copy *cached,
                              const void *contents)
{
    Entry entry = { .key = cached->key, .delta_at = changes->deltas->len };
    uint64_t lines = page_delta_lines(cached->contents, contents, FEW_LINES);
    uint8_t *delta;
    ByteReader reader;

    if (!lines) {
        return true;
    }
    if (__builtin_popcountll(lines) > FEW_LINES || cached->references > 1) {
        return false;
    }
    g_string_set_size(changes->deltas, entry.delta_at + PAGE_DELTA_MAX_BYTES);
    delta = (uint8_t *)changes->deltas->str + entry.delta_at;
    entry.delta_bytes =
        page_delta_encode(delta, cached->contents, contents, lines);
    g_string_set_size(changes->deltas, entry.delta_at + entry.delta_bytes);
    g_array_append_val(changes->entries, entry);

    /* As the standby will, even if a running guest has written meanwhile. */
    reader = (ByteReader){ .at = delta, .left = entry.delta_bytes };
    page_delta_read(&reader, cached->contents);
    return true;
}

void page_changes_add(PageChanges *changes, uint16_t block, uint64_t page,
                      const void *contents, bool remember)
{
    PageCache *cache = changes->cache;
    uint64_t key = (uint64_t)block << PAGE_BITS | page;
    Copy *cached = g_hash_table_lookup(cache->copies, GSIZE_TO_POINTER(key));
    Entry entry = { .key = key, .before = cached };

    if (cached) {
        g_queue_unlink(&cache->by_age, &cached->link);
        if (changes_add_delta(changes, cached, contents)) {
            cache_make_newest(cache, cached);
            return;
        }
    }
    /* The entry takes over the cache's reference to the older copy. */
    entry.after = copy_new(cache, key, contents);
    if (cached || (remember && cache_make_room(cache))) {
        cache_add(cache, entry.after);
    }
    g_array_append_val(changes->entries, entry);
    changes->copies++;
}

size_t page_changes_count(const PageChanges *changes)
{
    return changes->entries->len;
}

PageChange page_changes_get(const PageChanges *changes, size_t index)
{
    const Entry *entry = &g_array_index(changes->entries, Entry, index);

    return (PageChange){
        .block = entry->key >> PAGE_BITS,
        .page = entry->key & ((UINT64_C(1) << PAGE_BITS) - 1),
        .before = entry->before ? entry->before->contents : NULL,
        .after = entry->after ? entry->after->contents : NULL,
        .delta = (const uint8_t *)changes->deltas->str + entry->delta_at,
        .delta_bytes = entry->delta_bytes,
    };
}

size_t page_changes_bytes(const PageChanges *changes)
{
    return changes->copies * POOL_PAGE_SIZE + changes->deltas->len;
}
