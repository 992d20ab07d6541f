/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The RAM half of checkpoints. */
#include "qemu/osdep.h"
#include "exec/memory.h"
#include "exec/ramblock.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "core/layers.h"
#include "config.h"
#include "dirty-log.h"
#include "hooks.h"
#include "ram-map.h"
#include "ram.h"

/* Spare buffers worth keeping for the next checkpoint: 16 MiB. */
#define POOL_SPARE_PAGES 4096
/*
 * In a rollback this large, runs this long are unmapped rather than copied.
 * A smaller one would lose more to the page faults afterwards.
 */
#define LARGE_ROLLBACK_PAGES 16384
#define LONG_RUN_PAGES 16

/* The size that a resizeable block (an ACPI table) had at a checkpoint. */
typedef struct SavedSize {
    uint64_t id;
    uint64_t size;
} SavedSize;

typedef struct SpecRam {
    RAMBlock *block;
    RamMap map;
    size_t pages;
    QLIST_ENTRY(SpecRam) next;

    /* The rest is set only while the block is copy-on-write. */
    Layers *layers;
    GArray *sizes;
    unsigned long *dirty; /* collected, not yet captured */
    size_t dirty_pages;
    unsigned long *private; /* known to have a private copy */
    size_t private_pages;
    unsigned long *hot;  /* written since spec_ram_age() */
    unsigned long *warm; /* written in the period before */
} SpecRam;

static QLIST_HEAD(, SpecRam) rams;
static PagePool pool;
static bool copy_on_write;
static GArray *checkpoints; /* of ids, oldest first */

#define FOREACH_LAYERED_RAM(ram)    \
    QLIST_FOREACH(ram, &rams, next) \
        if (ram->layers)

static SpecRam *ram_find(RAMBlock *block)
{
    SpecRam *ram;

    QLIST_FOREACH(ram, &rams, next) {
        if (ram->block == block) {
            return ram;
        }
    }
    return NULL;
}

static uint8_t *ram_live_page(SpecRam *ram, size_t page)
{
    return ram->map.live + page * POOL_PAGE_SIZE;
}

static size_t ram_next_dirty(SpecRam *ram, size_t from)
{
    return find_next_bit(ram->dirty, ram->pages, from);
}

static void ram_mark_written(SpecRam *ram, size_t page)
{
    set_bit(page, ram->hot);
    ram->private_pages += !test_and_set_bit(page, ram->private);
}

static void ram_mark_not_private(SpecRam *ram, size_t page, size_t count)
{
    ram->private_pages -=
        bitmap_count_one_with_offset(ram->private, page, count);
    bitmap_clear(ram->private, page, count);
}

static void ram_drop_private(SpecRam *ram, size_t page, size_t count)
{
    ram_map_drop_private(&ram->map, page * POOL_PAGE_SIZE,
                         count * POOL_PAGE_SIZE);
    ram_mark_not_private(ram, page, count);
}

static bool ram_start_layers(SpecRam *ram, Error **errp)
{
    if (!ram_map_make_private(&ram->map, errp)) {
        return false;
    }
    ram->layers = layers_new(&pool, ram->map.base, ram->pages);
    ram->sizes = g_array_new(false, false, sizeof(SavedSize));
    ram->dirty = bitmap_new(ram->pages);
    ram->private = bitmap_new(ram->pages);
    ram->hot = bitmap_new(ram->pages);
    ram->warm = bitmap_new(ram->pages);
    ram->dirty_pages = ram->private_pages = 0;

    /* What the log says of the past is in the base already. */
    spec_dirty_log_collect(ram->block, ram->dirty);
    bitmap_zero(ram->dirty, ram->pages);
    return true;
}

static void ram_free_layers(SpecRam *ram)
{
    g_clear_pointer(&ram->layers, layers_free);
    g_array_free(ram->sizes, true);
    g_free(ram->dirty);
    g_free(ram->private);
    g_free(ram->hot);
    g_free(ram->warm);
}

bool speculation_ram_add(RAMBlock *block, Error **errp)
{
    const char *name = memory_region_name(block->mr);
    SpecRam *ram;

    if (!spec_config) {
        return true;
    }
    if (qemu_ram_is_shared(block)) {
        error_setg(errp,
                   "speculation: RAM '%s' is shared, so it can be read past "
                   "the output gate. Use memory-backend-ram with share=off",
                   name);
        return false;
    }
    if (!spec_config->rollback) {
        return true;
    }
    if (block->fd >= 0 || block->flags & (RAM_PREALLOC | RAM_GUEST_MEMFD)) {
        error_setg(errp,
                   "speculation: RAM '%s' is backed by a file or huge pages, "
                   "and cannot be rolled back. Use memory-backend-ram, or "
                   "rollback=off",
                   name);
        return false;
    }

    ram = g_new0(SpecRam, 1);
    ram->block = block;
    ram->pages = block->max_length / POOL_PAGE_SIZE;
    if (!ram_map_init(&ram->map, block->host, block->max_length, errp)) {
        g_free(ram);
        return false;
    }
    QLIST_INSERT_HEAD(&rams, ram, next);
    return true;
}

void speculation_ram_remove(RAMBlock *block)
{
    SpecRam *ram = ram_find(block);

    if (ram) {
        QLIST_REMOVE(ram, next);
        if (ram->layers) {
            ram_free_layers(ram);
        }
        ram_map_destroy(&ram->map);
        g_free(ram);
    }
}

bool speculation_ram_discard(RAMBlock *block, uint64_t start, size_t length,
                             int *ret)
{
    SpecRam *ram = ram_find(block);
    size_t first = start / POOL_PAGE_SIZE, count = length / POOL_PAGE_SIZE;

    if (!ram) {
        return false;
    }
    /* A checkpoint needs the pages, and a balloon works without freeing. */
    if (ram->layers && checkpoints->len) {
        *ret = 0;
        return true;
    }
    *ret = ram_map_zero(&ram->map, start, length);
    if (ram->layers && !*ret) {
        for (size_t page = first; page < first + count; page++) {
            layers_forget(ram->layers, page);
            ram->dirty_pages -= test_and_clear_bit(page, ram->dirty);
        }
        ram_mark_not_private(ram, first, count);
    }
    return true;
}

bool spec_ram_is_copy_on_write(void)
{
    return copy_on_write;
}

size_t spec_ram_collect(void)
{
    size_t pages = 0;
    SpecRam *ram;

    spec_dirty_log_sync();
    FOREACH_LAYERED_RAM(ram) {
        ram->dirty_pages += spec_dirty_log_collect(ram->block, ram->dirty);
        pages += ram->dirty_pages;
    }
    return pages;
}

size_t spec_ram_count_dirty(void)
{
    size_t pages = 0;
    SpecRam *ram;

    if (copy_on_write) {
        spec_dirty_log_sync();
    }
    FOREACH_LAYERED_RAM(ram) {
        pages += ram->dirty_pages + spec_dirty_log_count(ram->block);
    }
    return pages;
}

size_t spec_ram_capture(size_t limit)
{
    size_t captured = 0;
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        for (size_t page = 0; ram->dirty_pages && captured < limit; page++) {
            page = ram_next_dirty(ram, page);
            clear_bit(page, ram->dirty);
            ram->dirty_pages--;
            ram_mark_written(ram, page);
            layers_capture(ram->layers, page, ram_live_page(ram, page));
            captured++;
        }
    }
    return captured;
}

/* Blocks that no device uses are not logged, and nothing writes to them. */
static bool ram_start_all_layers(Error **errp)
{
    SpecRam *ram;

    if (checkpoints->len) {
        return true; /* no device can have come since */
    }
    QLIST_FOREACH(ram, &rams, next) {
        if (!ram->layers && qemu_ram_is_migratable(ram->block) &&
            !ram_start_layers(ram, errp)) {
            return false;
        }
    }
    return true;
}

ssize_t spec_ram_checkpoint(uint64_t id, Error **errp)
{
    size_t captured;
    SpecRam *ram;

    if (!copy_on_write) {
        if (!spec_dirty_log_start(errp)) {
            return -1;
        }
        copy_on_write = true;
        checkpoints = g_array_new(false, false, sizeof(uint64_t));
    }
    spec_ram_collect();
    if (!ram_start_all_layers(errp)) {
        return -1;
    }
    captured = spec_ram_capture(SIZE_MAX);

    g_array_append_val(checkpoints, id);
    FOREACH_LAYERED_RAM(ram) {
        layers_seal(ram->layers, id);
        if (ram->block->flags & RAM_RESIZEABLE) {
            SavedSize saved = { id, memory_region_size(ram->block->mr) };

            g_array_append_val(ram->sizes, saved);
        }
    }
    return captured;
}

/* Both kinds of array have the id first.  Returns array->len if it is absent.
 */
static guint array_find_id(GArray *array, uint64_t id)
{
    guint stride = g_array_get_element_size(array), index = 0;

    while (index < array->len &&
           *(uint64_t *)(array->data + index * stride) != id) {
        index++;
    }
    return index;
}

void spec_ram_release(uint64_t id)
{
    SpecRam *ram;

    g_array_remove_index(checkpoints, array_find_id(checkpoints, id));
    FOREACH_LAYERED_RAM(ram) {
        guint index = array_find_id(ram->sizes, id);

        if (index < ram->sizes->len) {
            g_array_remove_index(ram->sizes, index);
        }
        layers_release(ram->layers, id);
    }
}

static void ram_mark_dirty(size_t page, void *opaque)
{
    SpecRam *ram = opaque;

    ram->dirty_pages += !test_and_set_bit(page, ram->dirty);
}

/* Restores pages from @page up to @end at most, and returns where it got to. */
static size_t ram_restore_some(SpecRam *ram, size_t page, size_t end,
                               bool may_unmap)
{
    size_t run_end = page;

    while (may_unmap && run_end < end &&
           layers_page_is_base(ram->layers, run_end)) {
        run_end++;
    }
    if (run_end - page >= LONG_RUN_PAGES) {
        ram_drop_private(ram, page, run_end - page);
        return run_end;
    }
    memcpy(ram_live_page(ram, page), layers_read(ram->layers, page),
           POOL_PAGE_SIZE);
    ram_mark_written(ram, page);
    return page + 1;
}

static size_t ram_restore(SpecRam *ram, uint64_t id)
{
    size_t restored;

    layers_rewind(ram->layers, id, ram_mark_dirty, ram);
    restored = ram->dirty_pages;

    for (size_t end = 0; ram->dirty_pages;) {
        size_t start = ram_next_dirty(ram, end);

        end = find_next_zero_bit(ram->dirty, ram->pages, start);
        for (size_t page = start; page < end;) {
            page = ram_restore_some(ram, page, end,
                                    restored >= LARGE_ROLLBACK_PAGES);
        }
        spec_dirty_log_invalidate(ram->block, start, end - start);
        bitmap_clear(ram->dirty, start, end - start);
        ram->dirty_pages -= end - start;
    }
    return restored;
}

size_t spec_ram_restore(uint64_t id)
{
    size_t restored = 0;
    SpecRam *ram;

    g_array_set_size(checkpoints, array_find_id(checkpoints, id));
    FOREACH_LAYERED_RAM(ram) {
        guint index = array_find_id(ram->sizes, id);

        if (index < ram->sizes->len) {
            memory_region_ram_resize(
                ram->block->mr,
                g_array_index(ram->sizes, SavedSize, index).size, &error_abort);
            g_array_set_size(ram->sizes, index);
        }
    }
    spec_ram_collect();
    FOREACH_LAYERED_RAM(ram) {
        restored += ram_restore(ram, id);
    }
    return restored;
}

size_t spec_ram_fold(size_t limit)
{
    size_t folded = 0;
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        folded += layers_fold(ram->layers, limit - folded);
    }
    page_pool_trim(&pool, POOL_SPARE_PAGES);
    return folded;
}

bool spec_ram_prepare_buffers(void)
{
    return page_pool_grow(&pool, POOL_SPARE_PAGES);
}

void spec_ram_age(void)
{
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        unsigned long *recycled = ram->warm;

        ram->warm = ram->hot;
        ram->hot = recycled;
        bitmap_zero(ram->hot, ram->pages);
    }
}

static bool ram_page_is_cold(SpecRam *ram, size_t page)
{
    return test_bit(page, ram->private) && !test_bit(page, ram->hot) &&
           !test_bit(page, ram->warm) && !test_bit(page, ram->dirty) &&
           layers_page_is_base(ram->layers, page);
}

size_t spec_ram_drop_cold(size_t limit)
{
    size_t dropped = 0;
    SpecRam *ram;

    spec_ram_collect();
    FOREACH_LAYERED_RAM(ram) {
        for (size_t page = 0; page < ram->pages && dropped < limit;) {
            size_t word = BIT_WORD(page), count = 0;

            if (!(ram->private[word] & ~ram->hot[word] & ~ram->warm[word])) {
                page = (word + 1) * BITS_PER_LONG;
                continue;
            }
            while (page + count < ram->pages && dropped + count < limit &&
                   ram_page_is_cold(ram, page + count)) {
                count++;
            }
            if (count) {
                ram_drop_private(ram, page, count);
                dropped += count;
            }
            page += count + 1;
        }
    }
    return dropped;
}

void spec_ram_share(void)
{
    SpecRam *ram;

    assert(copy_on_write && !checkpoints->len);
    spec_ram_collect();
    /* In steps, so that the pool does not grow to the size of the dirty set. */
    do {
        spec_ram_fold(SIZE_MAX);
    } while (spec_ram_capture(POOL_SPARE_PAGES));

    FOREACH_LAYERED_RAM(ram) {
        ram_free_layers(ram);
        ram_map_make_shared(&ram->map);
    }
    page_pool_trim(&pool, 0);
    g_array_free(checkpoints, true);
    copy_on_write = false;
    spec_dirty_log_stop();
}

size_t spec_ram_private_pages(void)
{
    size_t pages = 0;
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        pages += ram->private_pages;
    }
    return pages;
}

size_t spec_ram_pinned_pages(void)
{
    size_t pages = 0;
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        pages += layers_pinned_pages(ram->layers);
    }
    return pages;
}

SpeculationMemoryInfo *spec_ram_query(void)
{
    SpeculationMemoryInfo *info = g_new(SpeculationMemoryInfo, 1);

    info->copy_on_write = copy_on_write;
    info->private_bytes = spec_ram_private_pages() * POOL_PAGE_SIZE;
    info->layer_bytes = pool.pages_in_use * POOL_PAGE_SIZE;
    return info;
}
