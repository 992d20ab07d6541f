/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * File contents that forget.
 *
 * A page is immutable and reference-counted, so a write copies its data once,
 * and a sync copies nothing.  NULL is the page of zeroes.
 */
#include "contents.h"

#include <glib.h>
#include <string.h>

#define PAGE 4096
#define SECTOR 512
#define SECTORS (PAGE / SECTOR)
/* Bounds the memory of a file that is overwritten and never synced. */
#define MAX_VERSIONS 4

typedef struct Version {
    char *page;
    uint64_t change;
    uint8_t sectors; /* bit mask of those that the change wrote */
} Version;

typedef struct Block {
    uint64_t index;
    char *cached;
    char *stable;
    uint64_t stable_change;
    unsigned count;
    Version versions[MAX_VERSIONS]; /* unsynced, oldest first */
} Block;

typedef struct Resize {
    uint64_t change;
    uint64_t size;
} Resize;

struct Contents {
    GPtrArray *blocks; /* by index; NULL if never written */
    GHashTable *dirty; /* the blocks that have versions */
    GArray *resizes;   /* unsynced, oldest first */
    uint64_t size;
    uint64_t stable_size;
    uint64_t cached_pages;
};

typedef struct SyncedPage {
    Block *block;
    char *page;
    uint64_t change;
} SyncedPage;

struct ContentsSync {
    GArray *pages;
    uint64_t change; /* later than all that the sync covers */
};

static const char zeroes[PAGE];

static char *page_ref(char *page)
{
    return page ? g_rc_box_acquire(page) : NULL;
}

static void page_unref(char *page)
{
    if (page) {
        g_rc_box_release(page);
    }
}

static char *page_copy(const char *data)
{
    return memcpy(g_rc_box_alloc(PAGE), data ? data : zeroes, PAGE);
}

static void page_set(char **place, char *page)
{
    char *old = *place;

    *place = page_ref(page);
    page_unref(old);
}

/* A new reference to @page with @data (NULL: zeroes) written into it. */
static char *page_with(const char *page, size_t start, const char *data,
                       size_t length)
{
    char *result;

    if (!data || !memcmp(data, zeroes, length)) {
        if (!page || length == PAGE) {
            return NULL;
        }
        data = zeroes;
    }
    result = page_copy(length == PAGE ? data : page);
    if (length < PAGE) {
        memcpy(result + start, data, length);
    }
    return result;
}

static void block_drop_versions(Block *block, unsigned count)
{
    for (unsigned i = 0; i < count; i++) {
        page_unref(block->versions[i].page);
    }
    block->count -= count;
    memmove(block->versions, block->versions + count,
            block->count * sizeof(Version));
}

static void block_free(void *opaque)
{
    Block *block = opaque;

    if (block) {
        block_drop_versions(block, block->count);
        page_unref(block->cached);
        page_unref(block->stable);
        g_free(block);
    }
}

static void block_cut(Block *block, const Fate *fate)
{
    char *page = page_copy(block->stable);

    for (unsigned i = 0; i < block->count; i++) {
        const Version *version = &block->versions[i];
        const char *data = version->page ? version->page : zeroes;

        for (size_t s = 0; s < SECTORS; s++) {
            if ((version->sectors >> s & 1) &&
                fate_keeps_sector(fate, version->change,
                                  block->index * SECTORS + s)) {
                memcpy(page + s * SECTOR, data + s * SECTOR, SECTOR);
            }
        }
    }
    page_set(&block->stable, page);
    page_unref(page);
    block_drop_versions(block, block->count);
}

static Block *contents_block(const Contents *contents, uint64_t index)
{
    return index < contents->blocks->len ? contents->blocks->pdata[index]
                                         : NULL;
}

static const char *contents_page(const Contents *contents, uint64_t index)
{
    const Block *block = contents_block(contents, index);

    return block ? block->cached : NULL;
}

static void contents_cache(Contents *contents, Block *block, char *page)
{
    contents->cached_pages += !!page - !!block->cached;
    page_set(&block->cached, page);
}

static void contents_write_page(Contents *contents, uint64_t offset,
                                const char *data, size_t length,
                                uint64_t change)
{
    uint64_t index = offset / PAGE;
    size_t start = offset % PAGE;
    Block *block = contents_block(contents, index);
    char *page = page_with(contents_page(contents, index), start, data, length);
    unsigned end_sector = (start + length + SECTOR - 1) / SECTOR;

    if (!block) {
        if (!page) {
            return;
        }
        if (index >= contents->blocks->len) {
            g_ptr_array_set_size(contents->blocks, index + 1);
        }
        block = contents->blocks->pdata[index] = g_new0(Block, 1);
        block->index = index;
    }
    if (block->count == MAX_VERSIONS) {
        block->versions[1].sectors |= block->versions[0].sectors;
        block_drop_versions(block, 1);
    }
    block->versions[block->count++] = (Version){
        .page = page,
        .change = change,
        .sectors = (1u << end_sector) - (1u << start / SECTOR),
    };
    contents_cache(contents, block, page);
    g_hash_table_add(contents->dirty, block);
}

static void contents_write_pages(Contents *contents, uint64_t offset,
                                 const char *data, uint64_t length,
                                 uint64_t change)
{
    for (uint64_t done = 0, part; done < length; done += part) {
        part = MIN(length - done, PAGE - (offset + done) % PAGE);
        contents_write_page(contents, offset + done, data ? data + done : NULL,
                            part, change);
    }
}

Contents *contents_new(void)
{
    Contents *contents = g_new0(Contents, 1);

    contents->blocks = g_ptr_array_new_with_free_func(block_free);
    contents->dirty = g_hash_table_new(NULL, NULL);
    contents->resizes = g_array_new(false, false, sizeof(Resize));
    return contents;
}

void contents_free(Contents *contents)
{
    g_ptr_array_unref(contents->blocks);
    g_hash_table_unref(contents->dirty);
    g_array_unref(contents->resizes);
    g_free(contents);
}

uint64_t contents_size(const Contents *contents)
{
    return contents->size;
}

uint64_t contents_allocated(const Contents *contents)
{
    return contents->cached_pages * PAGE;
}

size_t contents_read(const Contents *contents, uint64_t offset, char *data,
                     size_t length)
{
    length = offset < contents->size ? MIN(length, contents->size - offset) : 0;
    for (size_t done = 0, part; done < length; done += part) {
        const char *page = contents_page(contents, (offset + done) / PAGE);
        size_t start = (offset + done) % PAGE;

        part = MIN(length - done, PAGE - start);
        memcpy(data + done, (page ? page : zeroes) + start, part);
    }
    return length;
}

uint64_t contents_seek(const Contents *contents, uint64_t offset, bool data)
{
    while (offset < contents->size &&
           !!contents_page(contents, offset / PAGE) != data) {
        offset += PAGE - offset % PAGE;
    }
    return MIN(offset, contents->size);
}

void contents_write(Contents *contents, uint64_t offset, const char *data,
                    uint64_t length)
{
    /* A change of its own: the size can be stable before the data is. */
    if (offset + length > contents->size) {
        contents_resize(contents, offset + length);
    }
    contents_write_pages(contents, offset, data, length, fate_next_change());
}

void contents_resize(Contents *contents, uint64_t size)
{
    Resize resize = { fate_next_change(), size };

    if (size < contents->size) {
        contents_write_pages(contents, size, NULL, contents->size - size,
                             resize.change);
    }
    g_array_append_val(contents->resizes, resize);
    contents->size = size;
}

ContentsSync *contents_sync_begin(Contents *contents, uint64_t offset,
                                  uint64_t length)
{
    ContentsSync *sync = g_new(ContentsSync, 1);
    GHashTableIter iter;
    void *key;

    sync->pages = g_array_new(false, false, sizeof(SyncedPage));
    sync->change = fate_next_change();
    g_hash_table_iter_init(&iter, contents->dirty);
    while (g_hash_table_iter_next(&iter, &key, NULL)) {
        Block *block = key;
        const Version *last = &block->versions[block->count - 1];

        if (block->index >= offset / PAGE &&
            block->index * PAGE < offset + length) {
            SyncedPage synced = { block, page_ref(last->page), last->change };

            g_array_append_val(sync->pages, synced);
        }
    }
    return sync;
}

static void contents_clean(Contents *contents, Block *block, uint64_t change)
{
    unsigned count = 0;

    while (count < block->count && block->versions[count].change <= change) {
        count++;
    }
    block_drop_versions(block, count);
    if (!block->count) {
        g_hash_table_remove(contents->dirty, block);
    }
}

void contents_sync_end(Contents *contents, ContentsSync *sync,
                       SyncOutcome outcome)
{
    unsigned count = 0;

    for (unsigned i = 0; i < sync->pages->len; i++) {
        SyncedPage *synced = &g_array_index(sync->pages, SyncedPage, i);
        Block *block = synced->block;

        /* Syncs may overlap, and end in any order. */
        if (outcome == SYNC_DONE && synced->change > block->stable_change) {
            page_set(&block->stable, synced->page);
            block->stable_change = synced->change;
        }
        if (outcome != SYNC_CUT) {
            contents_clean(contents, block, synced->change);
        }
        page_unref(synced->page);
    }
    for (; outcome == SYNC_DONE && count < contents->resizes->len; count++) {
        const Resize *resize = &g_array_index(contents->resizes, Resize, count);

        if (resize->change > sync->change) {
            break;
        }
        contents->stable_size = resize->size;
    }
    g_array_remove_range(contents->resizes, 0, count);
    g_array_unref(sync->pages);
    g_free(sync);
}

void contents_evict(Contents *contents)
{
    for (unsigned i = 0; i < contents->blocks->len; i++) {
        Block *block = contents->blocks->pdata[i];

        if (block && !block->count) {
            contents_cache(contents, block, block->stable);
        }
    }
}

static void contents_cut_blocks(Contents *contents, const Fate *fate)
{
    GHashTableIter iter;
    void *block;

    g_hash_table_iter_init(&iter, contents->dirty);
    while (g_hash_table_iter_next(&iter, &block, NULL)) {
        block_cut(block, fate);
        g_hash_table_iter_remove(&iter);
    }
    contents_evict(contents);
}

void contents_cut(Contents *contents, const Fate *fate)
{
    uint64_t written = (uint64_t)contents->blocks->len * PAGE;

    for (unsigned i = 0; i < contents->resizes->len; i++) {
        const Resize *resize = &g_array_index(contents->resizes, Resize, i);

        if (fate_keeps(fate, resize->change)) {
            contents->stable_size = resize->size;
        }
    }
    g_array_set_size(contents->resizes, 0);
    contents->size = contents->stable_size;
    contents_cut_blocks(contents, fate);

    /* What survived past the end must not come back when the file grows. */
    if (written > contents->size) {
        contents_write_pages(contents, contents->size, NULL,
                             written - contents->size, fate_next_change());
        contents_cut_blocks(contents, &(Fate){ .keep = 1 });
    }
}
