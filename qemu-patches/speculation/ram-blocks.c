/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's RAM blocks, and who wants to know of writes to them. */
#include "qemu/osdep.h"
#include "exec/memory.h"
#include "exec/ramblock.h"
#include "qapi/error.h"
#include "config.h"
#include "hooks.h"
#include "ram-blocks.h"

struct SpecRamList spec_rams;

static SpecRam *ram_find(RAMBlock *block)
{
    SpecRam *ram;

    QLIST_FOREACH(ram, &spec_rams, next) {
        if (ram->block == block) {
            return ram;
        }
    }
    return NULL;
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
    if (spec_config->rollback &&
        (block->fd >= 0 || block->flags & (RAM_PREALLOC | RAM_GUEST_MEMFD))) {
        error_setg(errp,
                   "speculation: RAM '%s' is backed by a file or huge pages, "
                   "and cannot be rolled back. Use memory-backend-ram, or "
                   "rollback=off",
                   name);
        return false;
    }

    ram = g_new0(SpecRam, 1);
    ram->block = block;
    ram->host = block->host;
    ram->pages = block->max_length / POOL_PAGE_SIZE;
    if (spec_config->rollback &&
        !ram_map_init(&ram->map, block->host, block->max_length, errp)) {
        g_free(ram);
        return false;
    }
    QLIST_INSERT_HEAD(&spec_rams, ram, next);
    return true;
}

void speculation_ram_remove(RAMBlock *block)
{
    SpecRam *ram = ram_find(block);

    if (ram) {
        QLIST_REMOVE(ram, next);
        if (ram->layers) {
            spec_ram_free_layers(ram);
        }
        if (ram->map.live) {
            ram_map_destroy(&ram->map);
        }
        g_free(ram);
    }
}

bool speculation_ram_discard(RAMBlock *block, uint64_t start, size_t length,
                             int *ret)
{
    SpecRam *ram = ram_find(block);

    if (!ram) {
        return false;
    }
    if (ram->unsent.bits) {
        *ret = 0; /* the standby would not hear of it */
    } else if (ram->layers) {
        *ret = spec_ram_discard_layered(ram, start / POOL_PAGE_SIZE,
                                        length / POOL_PAGE_SIZE);
    } else if (ram->map.live) {
        *ret = ram_map_zero(&ram->map, start, length);
    } else {
        return false;
    }
    return true;
}

bool spec_ram_is_in_use(const SpecRam *ram)
{
    return ram->adopted || qemu_ram_is_migratable(ram->block);
}

void spec_ram_adopt(RAMBlock *block)
{
    ram_find(block)->adopted = true;
}

void spec_rams_collect(void)
{
    SpecRam *ram;

    spec_dirty_log_sync();
    QLIST_FOREACH(ram, &spec_rams, next) {
        spec_dirty_log_collect(ram->block, &ram->dirty, &ram->unsent);
    }
}
