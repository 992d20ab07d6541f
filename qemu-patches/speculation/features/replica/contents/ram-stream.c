/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The RAM half of replication. */
#include "qemu/osdep.h"
#include <xxhash.h>
#include "exec/ramblock.h"
#include "hw/boards.h"
#include "qemu/bitmap.h"
#include "qemu/cutils.h"
#include "qemu/units.h"
#include "speculation/base/clock.h"
#include "speculation/features/replica/contents/ram-stream.h"
#include "speculation/timeline/explicit.h"

/* The encoder's thread holds the copies of so many pages at a time. */
#define BATCH_PAGES 64

typedef struct PutOffPage {
    uint16_t block;
    uint64_t page;
    void *copy; /* NULL if the view has it */
} PutOffPage;

/*
 * A backend with views needs no work for each page in the pause.  The cache
 * then belongs to the encoder's thread, and all pages are put off until there.
 */
struct StreamPages {
    PageChanges *changes; /* or */
    GArray *put_off;      /* of PutOffPage */
    uint64_t view;        /* 0 if there is none, or no longer */
    GArray *places;       /* of the guest's RAM: page << 16 | block */
    bool whole;
};

static GPtrArray *streamed; /* of SpecRam */
static PageCache *cache;    /* NULL while the stream rests */
static QEMUTimer rest_timer;
static PagePool pool; /* for pages that are put off */

/* How far the first sync has come.  A page behind it waits for the next pass.
 */
static struct {
    guint block;
    size_t page;
    bool is_first; /* so all pages ahead are zero on the standby */
} pass;

void ram_stream_collect(void)
{
    if (!spec_open_count()) {
        spec_ram()->collect();
    }
}

void ram_stream_resume(void)
{
    timer_del(&rest_timer);
    ram_stream_collect();
    cache = page_cache_new(CLAMP(current_machine->ram_size / 8, 16 * MiB, GiB) /
                           POOL_PAGE_SIZE);
    ram_stream_begin_pass();
}

static void ram_stream_rest_is_over(void *opaque)
{
    ram_stream_stop();
}

bool ram_stream_start(Error **errp)
{
    if (spec_ram()->watch && !spec_ram()->watch(errp)) {
        return false;
    }
    spec_timer_init(&rest_timer, SCALE_MS, ram_stream_rest_is_over, NULL);
    ram_stream_resume();
    streamed = spec_ram_list();
    pass.is_first = true;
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

        spec_ram_clear_holes(ram, ram->unsent.bits);
        ram->unsent.count = bitmap_count_one(ram->unsent.bits, ram->pages);
    }
}

void ram_stream_rest(void)
{
    g_clear_pointer(&cache, page_cache_free);
    page_pool_trim(&pool, 0);
}

void ram_stream_stop_in(int64_t ms)
{
    if (!ms) {
        ram_stream_stop();
    } else if (streamed && !timer_pending(&rest_timer)) {
        timer_mod(&rest_timer, spec_now_ms() + ms);
    }
}

bool ram_stream_is_resting(void)
{
    return streamed && !cache;
}

void ram_stream_stop(void)
{
    if (!streamed) {
        return;
    }
    ram_stream_rest();
    timer_del(&rest_timer);
    for (guint i = 0; i < streamed->len; i++) {
        SpecRam *ram = streamed->pdata[i];

        g_free(ram->unsent.bits);
        ram->unsent = (PageSet){};
    }
    g_clear_pointer(&streamed, g_ptr_array_unref);
    if (spec_ram()->unwatch) {
        spec_ram()->unwatch();
    }
}

size_t ram_stream_unsent(void)
{
    size_t pages = 0;

    for (guint i = 0; streamed && i < streamed->len; i++) {
        pages += ((SpecRam *)streamed->pdata[i])->unsent.count;
    }
    return pages;
}

size_t ram_stream_backlog(void)
{
    return ram_stream_unsent() + spec_ram()->count_uncollected();
}

static StreamPages *pages_new(bool whole)
{
    StreamPages *pages = g_new0(StreamPages, 1);

    pages->whole = whole;
    pages->places = g_array_new(false, false, sizeof(uint64_t));
    if (spec_ram()->hold_view) {
        pages->put_off = g_array_new(false, false, sizeof(PutOffPage));
    } else {
        page_cache_begin_epoch(cache);
        pages->changes = page_changes_new(cache);
    }
    return pages;
}

/* @contents is NULL for a page of the view. */
static void pages_add(StreamPages *pages, guint block, size_t page,
                      const void *contents)
{
    PutOffPage entry = { block, page };
    uint64_t place = (uint64_t)page << 16 | block;

    if (block < streamed->len) {
        g_array_append_val(pages->places, place);
    }
    if (pages->changes) {
        page_changes_add(pages->changes, block, page, contents, pages->whole);
        return;
    }
    if (contents) {
        entry.copy = memcpy(page_pool_get(&pool), contents, POOL_PAGE_SIZE);
    }
    g_array_append_val(pages->put_off, entry);
}

static void ram_mark_sent(SpecRam *ram, size_t page)
{
    clear_bit(page, ram->unsent.bits);
    ram->unsent.count--;
}

void ram_stream_begin_pass(void)
{
    memset(&pass, 0, sizeof(pass));
}

bool ram_stream_pass_is_over(void)
{
    return pass.block == streamed->len;
}

static void pass_take_page(StreamPages *pages, SpecRam *ram, uint64_t id,
                           void *buffer)
{
    bool changed = false;
    const void *contents =
        id ? spec_ram()->read(ram, id, pass.page, buffer, &changed)
           : spec_ram_live_page(ram, pass.page);

    if (!changed) {
        ram_mark_sent(ram, pass.page);
        if (!pass.is_first || !buffer_is_zero(contents, POOL_PAGE_SIZE)) {
            pages_add(pages, pass.block, pass.page, contents);
        }
    }
}

StreamPages *ram_stream_take_part(uint64_t id, size_t limit)
{
    StreamPages *pages = pages_new(false);
    uint8_t buffer[POOL_PAGE_SIZE];

    while (limit && !ram_stream_pass_is_over()) {
        SpecRam *ram = streamed->pdata[pass.block];

        pass.page = find_next_bit(ram->unsent.bits, ram->pages, pass.page);
        if (pass.page < ram->pages) {
            pass_take_page(pages, ram, id, buffer);
            pass.page++;
            limit--;
        } else {
            pass.block++;
            pass.page = 0;
        }
    }
    return pages;
}

StreamPages *ram_stream_take_present(void)
{
    const SpecRamBackend *backend = spec_ram();
    StreamPages *pages = pages_new(true);

    backend->collect();
    pages->view = backend->hold_view ? backend->hold_view() : 0;
    for (guint i = 0; i < streamed->len; i++) {
        SpecRam *ram = streamed->pdata[i];

        for (size_t page = 0; ram->unsent.count; page++) {
            page = find_next_bit(ram->unsent.bits, ram->pages, page);
            ram_mark_sent(ram, page);
            pages_add(pages, i, page,
                      pages->view ? NULL : spec_ram_live_page(ram, page));
        }
    }
    return pages;
}

StreamPages *ram_stream_take_oldest(uint64_t id)
{
    StreamPages *pages = pages_new(true);
    uint8_t buffer[POOL_PAGE_SIZE];
    bool changed;

    for (guint i = 0; i < streamed->len; i++) {
        SpecRam *ram = streamed->pdata[i];

        for (size_t page = find_first_bit(ram->unsent.bits, ram->pages);
             page < ram->pages;
             page = find_next_bit(ram->unsent.bits, ram->pages, page + 1)) {
            pages_add(pages, i, page,
                      spec_ram()->read(ram, id, page, buffer, &changed));
            /* If it has been written since, it is due once more. */
            if (!changed) {
                ram_mark_sent(ram, page);
            }
        }
    }
    return pages;
}

void ram_stream_add_state(StreamPages *pages, const GByteArray *state)
{
    for (size_t page = 0; page < state->len / POOL_PAGE_SIZE; page++) {
        pages_add(pages, streamed->len, page,
                  state->data + page * POOL_PAGE_SIZE);
    }
}

size_t ram_stream_count(const StreamPages *pages)
{
    return pages->places->len;
}

GArray *ram_stream_places(const StreamPages *pages)
{
    return g_array_ref(pages->places);
}

void ram_stream_resend(const GArray *places)
{
    for (guint i = 0; i < places->len; i++) {
        uint64_t place = g_array_index(places, uint64_t, i), page = place >> 16;
        SpecRam *ram = streamed->pdata[(uint16_t)place];

        page_set_add_word(&ram->unsent, BIT_WORD(page), BIT_MASK(page));
    }
}

size_t ram_stream_bytes(const StreamPages *pages)
{
    return pages->changes ? page_changes_bytes(pages->changes)
                          : (size_t)pages->put_off->len * POOL_PAGE_SIZE;
}

static void pages_release_view(StreamPages *pages)
{
    for (guint i = 0; pages->view && i < streamed->len; i++) {
        spec_ram()->drop_view(streamed->pdata[i], pages->view);
    }
    pages->view = 0;
}

static void pages_encode_batch(StreamPages *pages, guint first,
                               EpochEncoder *encoder)
{
    PageChanges *changes = page_changes_new(cache);
    uint8_t buffer[POOL_PAGE_SIZE] QEMU_ALIGNED(64);
    bool changed;

    for (guint i = first; i < MIN(first + BATCH_PAGES, pages->put_off->len);
         i++) {
        PutOffPage *entry = &g_array_index(pages->put_off, PutOffPage, i);
        const void *contents =
            entry->copy
                ?: spec_ram()->read(streamed->pdata[entry->block], pages->view,
                                    entry->page, buffer, &changed);

        page_changes_add(changes, entry->block, entry->page, contents,
                         pages->whole);
    }
    epoch_put_pages(encoder, changes);
    page_changes_free(changes);
}

void ram_stream_encode(StreamPages *pages, EpochEncoder *encoder)
{
    if (pages->changes) {
        epoch_put_pages(encoder, pages->changes);
        return;
    }
    page_cache_begin_epoch(cache);
    for (guint i = 0; i < pages->put_off->len; i += BATCH_PAGES) {
        pages_encode_batch(pages, i, encoder);
    }
    /* At once: until now, each first write costs a copy. */
    pages_release_view(pages);
}

static void pages_free_put_off(StreamPages *pages)
{
    for (guint i = pages->put_off->len; i > 0; i--) {
        void *copy = g_array_index(pages->put_off, PutOffPage, i - 1).copy;

        if (copy) {
            page_pool_put(&pool, copy);
        }
    }
    pages_release_view(pages);
    g_array_free(pages->put_off, true);
    page_pool_trim(&pool, EPOCH_SPARE_PAGES);
}

void ram_stream_give_back(StreamPages *pages)
{
    if (pages->changes) {
        page_changes_free(pages->changes);
    } else {
        pages_free_put_off(pages);
    }
    g_array_unref(pages->places);
    g_free(pages);
}

uint64_t ram_stream_hash(const GPtrArray *rams, uint64_t id)
{
    uint8_t buffer[POOL_PAGE_SIZE];
    uint64_t hash = 0;
    bool changed;

    for (guint i = 0; i < rams->len; i++) {
        SpecRam *ram = rams->pdata[i];

        for (size_t page = 0; page < ram->pages; page++) {
            const void *contents =
                id ? spec_ram()->read(ram, id, page, buffer, &changed)
                   : spec_ram_live_page(ram, page);

            hash = hash * 31 + XXH3_64bits(contents, POOL_PAGE_SIZE);
        }
    }
    return hash;
}
