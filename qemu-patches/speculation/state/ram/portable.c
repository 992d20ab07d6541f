/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The RAM backend that needs nothing of the host: QEMU's dirty log says which
 * pages a checkpoint must copy, and a private mapping keeps the old contents.
 */
#include "qemu/osdep.h"
#include "exec/cpu-common.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "qemu/memfd.h"
#include "qemu/rcu.h"
#include "qemu/units.h"
#include "speculation/base/config.h"
#include "speculation/core/ram/page-copy.h"
#include "speculation/state/ram/background.h"
#include "speculation/state/ram/blocks.h"
#include "speculation/state/ram/hot-pages.h"
#include "speculation/state/ram/huge-pages.h"
#include "speculation/state/ram/portable.h"
#include "speculation/state/ram/remap.h"

/* Spare buffers worth keeping for the next checkpoint: 16 MiB. */
#define POOL_SPARE_PAGES 4096
/*
 * In a rollback this large, runs this long are unmapped rather than copied.
 * A smaller one would lose more to the page faults afterwards.
 */
#define LARGE_ROLLBACK_PAGES 16384
#define LONG_RUN_PAGES 16

static PagePool pool;

bool spec_ram_has_checkpoint(void)
{
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        if (layers_depth(ram->layers)) {
            return true;
        }
    }
    return false;
}

static size_t ram_next_dirty(SpecRam *ram, size_t from)
{
    return find_next_bit(ram->dirty.bits, ram->pages, from);
}

static void ram_mark_written(SpecRam *ram, size_t page)
{
    set_bit(page, ram->hot);
    ram->private.count += !test_and_set_bit(page, ram->private.bits);
}

static void ram_mark_not_private(SpecRam *ram, size_t page, size_t count)
{
    ram->private.count -=
        bitmap_count_one_with_offset(ram->private.bits, page, count);
    bitmap_clear(ram->private.bits, page, count);
}

static void ram_drop_private(SpecRam *ram, size_t page, size_t count)
{
    ram_map_drop_private(&ram->map, page * POOL_PAGE_SIZE,
                         count * POOL_PAGE_SIZE);
    ram_mark_not_private(ram, page, count);
}

/* As much as there can be, if Linux does not tell. */
static uint64_t host_available_bytes(void)
{
    static const char label[] = "MemAvailable:";
    g_autofree char *text = NULL;
    const char *line = g_file_get_contents("/proc/meminfo", &text, NULL, NULL)
                           ? strstr(text, label)
                           : NULL;

    return line ? g_ascii_strtoull(line + strlen(label), NULL, 10) * KiB
                : UINT64_MAX;
}

/* A host that has set huge pages aside may have little else. */
static bool ram_check_room_for_bases(Error **errp)
{
    uint64_t needed = 0, available = host_available_bytes();
    SpecRam *ram;

    QLIST_FOREACH(ram, &spec_rams, next) {
        if (ram->map.is_hugetlb && !ram->layers && spec_ram_is_in_use(ram)) {
            needed += ram->map.size;
        }
    }
    if (needed > available) {
        error_setg(errp,
                   "A checkpoint of RAM in huge pages may take %" PRIu64 " MiB "
                   "of ordinary memory, and the host has %" PRIu64 " MiB. Free "
                   "some, or start the VM with rollback=off",
                   needed / MiB, available / MiB);
    }
    return needed <= available;
}

bool spec_ram_start_layers(SpecRam *ram, Error **errp)
{
    if ((ram->map.is_hugetlb && !ram_check_room_for_bases(errp)) ||
        !ram_map_prepare_private(&ram->map, errp)) {
        return false;
    }
    ram->layers = layers_new(&pool, ram->map.base, ram->pages);
    ram->dirty = (PageSet){ .bits = bitmap_new(ram->pages) };
    ram->private = (PageSet){ .bits = bitmap_new(ram->pages) };
    ram->hot = bitmap_new(ram->pages);
    ram->warm = bitmap_new(ram->pages);
    return true;
}

void spec_ram_free_layers(SpecRam *ram)
{
    g_clear_pointer(&ram->layers, layers_free);
    g_clear_pointer(&ram->dirty.bits, g_free);
    g_free(ram->private.bits);
    g_free(ram->hot);
    g_free(ram->warm);
}

static bool ram_add(SpecRam *ram, Error **errp)
{
    size_t size = ram->pages * POOL_PAGE_SIZE;
    bool is_hugetlb = qemu_ram_pagesize(ram->block) > POOL_PAGE_SIZE;
    int fd;

    if (!spec_config->rollback) {
        return true;
    }
    if (spec_config->mem_merge || spec_config->fork || is_hugetlb) {
        ram_map_init_private(&ram->map, ram->host, size, is_hugetlb);
        return true;
    }
    fd = qemu_memfd_create("speculation-ram", size, false, 0, 0, errp);
    if (fd < 0 || !ram_map_init(&ram->map, fd, ram->host, size, errp)) {
        return false;
    }
    ram->huge_pages = huge_pages_start(&ram->map);
    return true;
}

static void ram_remove(SpecRam *ram)
{
    if (ram->layers) {
        spec_ram_free_layers(ram);
    }
    g_clear_pointer(&ram->huge_pages, huge_pages_stop);
    if (ram->map.live) {
        ram_map_destroy(&ram->map);
    }
}

static int ram_discard(SpecRam *ram, size_t page, size_t count)
{
    int ret;

    /* A checkpoint needs the pages, and a balloon works without freeing. */
    if ((ram->layers && layers_depth(ram->layers)) ||
        ram_map_has_template(&ram->map)) {
        return 0;
    }
    ret =
        ram_map_zero(&ram->map, page * POOL_PAGE_SIZE, count * POOL_PAGE_SIZE);
    if (ram->huge_pages) {
        huge_pages_note_split(ram->huge_pages, page * POOL_PAGE_SIZE,
                              count * POOL_PAGE_SIZE);
    }
    if (!ret && ram->layers) {
        for (size_t i = page; i < page + count; i++) {
            layers_forget(ram->layers, i);
            ram->dirty.count -= test_and_clear_bit(i, ram->dirty.bits);
        }
        ram_mark_not_private(ram, page, count);
    }
    return ret;
}

/* What is written to the shared parts is in the base already. */
static void ram_collect_block(SpecRam *ram)
{
    size_t start = ram->map.private_start / POOL_PAGE_SIZE;
    size_t end = ram->map.private_end / POOL_PAGE_SIZE;

    spec_dirty_log_collect(ram, start, end, &ram->dirty);
    spec_dirty_log_collect(ram, 0, start, &(PageSet){});
    /* Otherwise remap.c clears the rest of the log, a slice at a time. */
    if (spec_ram_is_watched(ram) || !ram->layers) {
        spec_dirty_log_collect(ram, end, ram->pages, &(PageSet){});
    }
}

/* QEMU has one dirty log, so it is emptied for layers and watchers at once. */
static void ram_collect_all(void)
{
    SpecRam *ram;

    spec_dirty_log_sync();
    spec_hot_pages_begin_round();
    QLIST_FOREACH(ram, &spec_rams, next) {
        ram_collect_block(ram);
    }
    spec_hot_pages_end_round();
}

void spec_ram_collect_range(SpecRam *ram, size_t start, size_t end,
                            PageSet *pages)
{
    spec_hot_pages_begin_round();
    spec_dirty_log_collect(ram, start, end, pages);
    spec_hot_pages_end_round();
}

static size_t ram_count_uncollected(void)
{
    size_t pages = 0;
    SpecRam *ram;

    spec_dirty_log_sync();
    QLIST_FOREACH(ram, &spec_rams, next) {
        if (ram->unsent.bits || ram->layers) {
            pages += spec_dirty_log_count(ram->block);
        }
        /* The observer has yet to see what the background has collected. */
        pages += spec_page_observer ? ram->dirty.count : 0;
    }
    return pages;
}

size_t spec_ram_collect(void)
{
    size_t pages = 0;
    SpecRam *ram;

    ram_collect_all();
    FOREACH_LAYERED_RAM(ram) {
        pages += ram->dirty.count;
    }
    return pages;
}

size_t spec_ram_count_dirty(void)
{
    size_t pages = 0;
    SpecRam *ram;

    if (spec_remap_has_begun()) {
        spec_dirty_log_sync();
    }
    FOREACH_LAYERED_RAM(ram) {
        pages += ram->dirty.count + spec_dirty_log_count(ram->block);
    }
    return pages;
}

/* Takes up to @limit dirty pages from word *@next on, and says how many. */
static size_t ram_take_dirty(SpecRam *ram, size_t *next, size_t *pages,
                             size_t limit)
{
    size_t count = MIN(limit, ram->dirty.count);

    for (size_t i = 0; i < count; i++) {
        unsigned long *word = &ram->dirty.bits[*next];

        while (!*word) {
            word++;
        }
        *next = word - ram->dirty.bits;
        pages[i] = *next * BITS_PER_LONG + ctzl(*word);
        *word &= *word - 1;
        ram_mark_written(ram, pages[i]);
    }
    ram->dirty.count -= count;
    return count;
}

size_t spec_ram_capture(size_t limit)
{
    size_t pages[PAGE_COPY_BATCH];
    size_t captured = 0;
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        size_t next = 0, count;

        while ((count =
                    ram_take_dirty(ram, &next, pages,
                                   MIN(limit - captured, ARRAY_SIZE(pages))))) {
            layers_capture_pages(ram->layers, pages, count, ram->host);
            captured += count;
        }
    }
    return captured;
}

/* An unplugged DIMM's block may go at any time, so nobody gets to hold it. */
static const unsigned long *ram_dirty_bits(SpecRam *ram)
{
    return spec_ram_is_in_use(ram) ? ram->dirty.bits : NULL;
}

static void ram_borrow(SpecRam *ram, size_t page, const void *copy)
{
    clear_bit(page, ram->dirty.bits);
    ram->dirty.count--;
    ram_mark_written(ram, page);
    layers_borrow(ram->layers, page, copy);
}

static void ram_take_back(SpecRam *ram, size_t page, const void *copy)
{
    layers_give_back(ram->layers, page, copy);
}

static bool ram_seal(uint64_t id, Error **errp)
{
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        layers_seal(ram->layers, id);
    }
    return true;
}

static ssize_t ram_checkpoint(uint64_t id, Error **errp)
{
    size_t captured;

    if (!spec_remap_finish_private(errp)) {
        return -1;
    }
    captured = spec_ram_collect();
    if (spec_page_observer) {
        spec_page_observer(ram_dirty_bits, ram_borrow);
    }
    spec_ram_capture(SIZE_MAX);
    ram_seal(id, &error_abort);
    return captured;
}

static void ram_release(uint64_t id)
{
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        layers_release(ram->layers, id);
    }
}

static void ram_mark_dirty(size_t page, void *opaque)
{
    SpecRam *ram = opaque;

    ram->dirty.count += !test_and_set_bit(page, ram->dirty.bits);
}

/* Restores pages from @page up to @end at most, and returns where it got to. */
static size_t ram_restore_some(SpecRam *ram, PageCopier *copier, size_t page,
                               size_t end, bool may_unmap)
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
    page_copier_add(copier, spec_ram_live_page(ram, page),
                    layers_read(ram->layers, page));
    ram_mark_written(ram, page);
    return page + 1;
}

static size_t ram_restore_block(SpecRam *ram, uint64_t id)
{
    PageCopier copier = {};
    size_t restored;

    layers_rewind(ram->layers, id, ram_mark_dirty, ram);
    restored = ram->dirty.count;

    for (size_t end = 0; ram->dirty.count;) {
        size_t start = ram_next_dirty(ram, end);

        end = find_next_zero_bit(ram->dirty.bits, ram->pages, start);
        for (size_t page = start; page < end;) {
            page = ram_restore_some(ram, &copier, page, end,
                                    restored >= LARGE_ROLLBACK_PAGES &&
                                        !ram->map.is_private);
        }
        spec_dirty_log_invalidate(ram->block, start, end - start);
        bitmap_clear(ram->dirty.bits, start, end - start);
        ram->dirty.count -= end - start;
    }
    page_copier_flush(&copier);
    return restored;
}

static size_t ram_restore(uint64_t id)
{
    size_t restored = 0;
    SpecRam *ram;

    spec_ram_collect();
    /* Taken again for each run of pages, which is cheap only if nested. */
    RCU_READ_LOCK_GUARD();
    FOREACH_LAYERED_RAM(ram) {
        restored += ram_restore_block(ram, id);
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
    return page_pool_grow(&pool, POOL_SPARE_PAGES / 2);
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

/* Returns the number of pages if there is none from @page on. */
static size_t ram_next_cold(SpecRam *ram, size_t page)
{
    if (ram->map.is_private) {
        return ram->pages;
    }
    for (size_t word = BIT_WORD(page); word < BITS_TO_LONGS(ram->pages);
         word++) {
        unsigned long idle = ram->private.bits[word];

        if (!idle) {
            continue;
        }
        idle &= ~(ram->hot[word] | ram->warm[word] | ram->dirty.bits[word]);
        for (; idle; idle &= idle - 1) {
            size_t found = word * BITS_PER_LONG + ctzl(idle);

            if (found >= page && layers_page_is_base(ram->layers, found)) {
                return found;
            }
        }
    }
    return ram->pages;
}

bool spec_ram_may_have_cold(void)
{
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        if (ram_next_cold(ram, 0) < ram->pages) {
            return true;
        }
    }
    return false;
}

static size_t ram_drop_cold_of(SpecRam *ram, size_t limit)
{
    g_autofree RamRange *ranges = g_new(RamRange, limit);
    size_t count = 0, dropped = 0, end = SIZE_MAX, page = 0;

    while (dropped < limit && (page = ram_next_cold(ram, page)) < ram->pages) {
        if (page != end) {
            ranges[count++] = (RamRange){ .offset = page * POOL_PAGE_SIZE };
        }
        ranges[count - 1].length += POOL_PAGE_SIZE;
        ram_mark_not_private(ram, page, 1);
        end = ++page;
        dropped++;
    }
    ram_map_drop_ranges(&ram->map, ranges, count);
    return dropped;
}

size_t spec_ram_drop_cold(size_t limit)
{
    size_t dropped = 0;
    SpecRam *ram;

    spec_ram_collect();
    FOREACH_LAYERED_RAM(ram) {
        dropped += ram_drop_cold_of(ram, limit - dropped);
    }
    return dropped;
}

void spec_ram_update_base(SpecRam *ram, size_t start, size_t end)
{
    PageCopier copier = {};

    spec_ram_collect_range(ram, start, end, &ram->dirty);
    for (size_t word = BIT_WORD(start); word < BITS_TO_LONGS(end); word++) {
        unsigned long dirty = ram->dirty.bits[word];

        for (unsigned long left = dirty | ram->private.bits[word]; left;
             left &= left - 1) {
            size_t page = word * BITS_PER_LONG + ctzl(left);

            if (dirty & BIT_MASK(page) ||
                !layers_page_is_base(ram->layers, page)) {
                layers_forget(ram->layers, page);
                page_copier_add(&copier, ram->map.base + page * POOL_PAGE_SIZE,
                                spec_ram_live_page(ram, page));
            }
        }
        ram->dirty.count -= ctpopl(dirty);
        ram->dirty.bits[word] = 0;
    }
    page_copier_flush(&copier);
    ram_mark_not_private(ram, start, end - start);
}

void spec_ram_free_buffers(void)
{
    page_pool_trim(&pool, 0);
}

size_t spec_ram_private_pages(void)
{
    size_t pages = 0;
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        pages += ram->private.count;
    }
    return pages;
}

static size_t ram_pinned_pages(void)
{
    size_t pages = 0;
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        pages += layers_pinned_pages(ram->layers);
    }
    return pages;
}

static const void *ram_read(SpecRam *ram, uint64_t id, size_t page,
                            void *buffer, bool *changed)
{
    const void *contents = layers_read_at(ram->layers, id, page, changed);

    *changed |= test_bit(page, ram->dirty.bits);
    return contents;
}

static void ram_query(SpeculationMemoryInfo *info)
{
    info->copy_on_write = spec_remap_has_begun();
    info->private_bytes = spec_ram_private_pages() * POOL_PAGE_SIZE;
    info->layer_bytes = pool.pages_in_use * POOL_PAGE_SIZE;
}

const SpecRamBackend spec_ram_portable = {
    .add = ram_add,
    .remove = ram_remove,
    .discard = ram_discard,
    .prepare = spec_background_prepare,
    .checkpoint = ram_checkpoint,
    .restore = ram_restore,
    .keep = ram_seal,
    .release = ram_release,
    .take_back = ram_take_back,
    .notify = spec_background_notify,
    .pinned_pages = ram_pinned_pages,
    .settle = spec_background_share_now,
    .watch = spec_dirty_log_start,
    .unwatch = spec_dirty_log_stop,
    .collect = ram_collect_all,
    .count_uncollected = ram_count_uncollected,
    .read = ram_read,
    .query = ram_query,
};
