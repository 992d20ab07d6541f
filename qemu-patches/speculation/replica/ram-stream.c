/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The RAM half of replication. */
#include "qemu/osdep.h"
#include <xxhash.h>
#include "exec/ramblock.h"
#include "qemu/bitmap.h"
#include "qemu/cutils.h"
#include "ram-stream.h"

/* Spare buffers worth keeping for the next epoch: 32 MiB. */
#define POOL_SPARE_PAGES 8192

static GPtrArray *streamed; /* of SpecRam */
static PagePool pool;
/* Until all have been taken once, an unsent page is zero on the standby. */
static bool first_pass;

static int compare_names(const void *a, const void *b)
{
    return strcmp((*(SpecRam **)a)->block->idstr,
                  (*(SpecRam **)b)->block->idstr);
}

GPtrArray *ram_stream_list(void)
{
    GPtrArray *rams = g_ptr_array_new();
    SpecRam *ram;

    QLIST_FOREACH(ram, &spec_rams, next) {
        if (spec_ram_is_in_use(ram)) {
            g_ptr_array_add(rams, ram);
        }
    }
    g_ptr_array_sort(rams, compare_names);
    return rams;
}

/* To read a hole of a memfd would fill it. */
static void ram_skip_holes(SpecRam *ram)
{
    off_t hole = 0, data;

    while ((hole = lseek(ram->map.fd, hole, SEEK_HOLE)) >= 0 &&
           hole < ram->map.size) {
        data = lseek(ram->map.fd, hole, SEEK_DATA);
        if (data < 0 && errno != ENXIO) {
            return;
        }
        data = data < 0 ? ram->map.size : data;
        bitmap_clear(ram->unsent.bits, hole / POOL_PAGE_SIZE,
                     (data - hole) / POOL_PAGE_SIZE);
        hole = data;
    }
}

bool ram_stream_start(Error **errp)
{
    if (!spec_dirty_log_start(errp)) {
        return false;
    }
    spec_rams_collect();
    streamed = ram_stream_list();
    first_pass = true;
    for (guint i = 0; i < streamed->len; i++) {
        SpecRam *ram = streamed->pdata[i];

        ram->unsent.bits = bitmap_new(ram->pages);
        bitmap_set(ram->unsent.bits, 0, ram->pages);
        ram->unsent.count = ram->pages;
    }
    return true;
}

void ram_stream_skip_holes(void)
{
    for (guint i = 0; i < streamed->len; i++) {
        SpecRam *ram = streamed->pdata[i];

        if (ram->map.live) {
            ram_skip_holes(ram);
            ram->unsent.count = bitmap_count_one(ram->unsent.bits, ram->pages);
        }
    }
}

void ram_stream_stop(void)
{
    for (guint i = 0; i < streamed->len; i++) {
        SpecRam *ram = streamed->pdata[i];

        g_free(ram->unsent.bits);
        ram->unsent = (PageSet){};
    }
    g_clear_pointer(&streamed, g_ptr_array_unref);
    page_pool_trim(&pool, 0);
    spec_dirty_log_stop();
}

size_t ram_stream_unsent(void)
{
    size_t pages = 0;

    for (guint i = 0; i < streamed->len; i++) {
        pages += ((SpecRam *)streamed->pdata[i])->unsent.count;
    }
    return pages;
}

size_t ram_stream_backlog(void)
{
    size_t pages = ram_stream_unsent();

    spec_dirty_log_sync();
    for (guint i = 0; i < streamed->len; i++) {
        pages += spec_dirty_log_count(((SpecRam *)streamed->pdata[i])->block);
    }
    return pages;
}

static void ram_copy_page(GArray *pages, guint block, size_t page,
                          const void *contents)
{
    StreamPage copy = { block, page, page_pool_get(&pool) };

    memcpy(copy.contents, contents, POOL_PAGE_SIZE);
    g_array_append_val(pages, copy);
}

static void ram_mark_sent(SpecRam *ram, size_t page)
{
    clear_bit(page, ram->unsent.bits);
    ram->unsent.count--;
}

GArray *ram_stream_take(size_t limit)
{
    GArray *pages = g_array_sized_new(false, false, sizeof(StreamPage),
                                      MIN(limit, ram_stream_unsent()));

    for (guint i = 0; i < streamed->len; i++) {
        SpecRam *ram = streamed->pdata[i];

        for (size_t page = 0; ram->unsent.count && limit; page++, limit--) {
            const void *contents;

            page = find_next_bit(ram->unsent.bits, ram->pages, page);
            contents = spec_ram_live_page(ram, page);
            ram_mark_sent(ram, page);
            if (!first_pass || !buffer_is_zero(contents, POOL_PAGE_SIZE)) {
                ram_copy_page(pages, i, page, contents);
            }
        }
    }
    first_pass = first_pass && ram_stream_unsent();
    return pages;
}

GArray *ram_stream_take_oldest(void)
{
    GArray *pages = g_array_new(false, false, sizeof(StreamPage));

    for (guint i = 0; i < streamed->len; i++) {
        SpecRam *ram = streamed->pdata[i];

        for (size_t page = find_first_bit(ram->unsent.bits, ram->pages);
             page < ram->pages;
             page = find_next_bit(ram->unsent.bits, ram->pages, page + 1)) {
            ram_copy_page(pages, i, page,
                          layers_read_oldest(ram->layers, page));
            /* If it has been written since, it is due once more. */
            if (!test_bit(page, ram->dirty.bits) &&
                !layers_page_is_pinned(ram->layers, page)) {
                ram_mark_sent(ram, page);
            }
        }
    }
    return pages;
}

void ram_stream_give_back(GArray *pages)
{
    for (guint i = pages->len; i > 0; i--) {
        page_pool_put(&pool, g_array_index(pages, StreamPage, i - 1).contents);
    }
    g_array_free(pages, true);
    page_pool_trim(&pool, POOL_SPARE_PAGES);
}

uint64_t ram_stream_hash(const GPtrArray *rams, bool oldest)
{
    uint64_t hash = 0;

    for (guint i = 0; i < rams->len; i++) {
        SpecRam *ram = rams->pdata[i];

        for (size_t page = 0; page < ram->pages; page++) {
            const void *contents = oldest
                                       ? layers_read_oldest(ram->layers, page)
                                       : spec_ram_live_page(ram, page);

            hash = hash * 31 + XXH3_64bits(contents, POOL_PAGE_SIZE);
        }
    }
    return hash;
}
