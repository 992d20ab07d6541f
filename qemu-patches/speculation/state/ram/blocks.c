/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's RAM blocks, and what both backends share. */
#include "qemu/osdep.h"
#include "exec/cpu-common.h"
#include "exec/ramblock.h"
#include "qemu/bitmap.h"
#include "qemu/rcu.h"
#include "speculation/state/ram/blocks.h"

#define PRECOPY_ROUNDS 4

struct SpecRamList spec_rams;
SpecPageObserver *spec_page_observer;

bool spec_precopy_next_round(SpecPrecopy *precopy, size_t dirty)
{
    if (dirty <= SPEC_PAUSE_PAGES || precopy->rounds == PRECOPY_ROUNDS ||
        (precopy->rounds && dirty > precopy->last_dirty / 2)) {
        return false;
    }
    precopy->rounds++;
    precopy->last_dirty = dirty;
    return true;
}

SpecRam *spec_ram_find(RAMBlock *block)
{
    SpecRam *ram;

    QLIST_FOREACH(ram, &spec_rams, next) {
        if (ram->block == block) {
            return ram;
        }
    }
    return NULL;
}

bool spec_ram_is_in_use(const SpecRam *ram)
{
    return ram->adopted || qemu_ram_is_migratable(ram->block);
}

static int compare_names(const void *a, const void *b)
{
    return strcmp((*(SpecRam **)a)->block->idstr,
                  (*(SpecRam **)b)->block->idstr);
}

GPtrArray *spec_ram_list(void)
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

void spec_ram_clear_holes(SpecRam *ram, unsigned long *bits)
{
    g_autofree unsigned long *used = NULL;

    if (!ram->map.live) {
        return;
    }
    used = bitmap_new(ram->pages);
    ram_map_find_data(&ram->map, used);
    /* What is a hole in the base may have been written above it. */
    if (ram->layers) {
        bitmap_or(used, used, ram->private.bits, ram->pages);
        bitmap_or(used, used, ram->dirty.bits, ram->pages);
    }
    bitmap_and(bits, bits, used, ram->pages);
}

void spec_ram_write(SpecRam *ram, size_t page, size_t count, const void *data)
{
    RCU_READ_LOCK_GUARD();
    memcpy(spec_ram_live_page(ram, page), data, count * POOL_PAGE_SIZE);
    spec_dirty_log_mark(ram->block, page * POOL_PAGE_SIZE,
                        count * POOL_PAGE_SIZE);
    spec_dirty_log_invalidate(ram->block, page, count);
    /* The log leaves out what is beyond a block's present size. */
    for (size_t i = page; i < page + count; i++) {
        spec_ram_note_written(ram, BIT_WORD(i), BIT_MASK(i));
    }
}

void spec_ram_adopt(RAMBlock *block)
{
    spec_ram_find(block)->adopted = true;
}
