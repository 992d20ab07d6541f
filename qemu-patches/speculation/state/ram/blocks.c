/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's RAM blocks, and the backend that keeps them. */
#include "qemu/osdep.h"
#include "exec/memory.h"
#include "exec/ramblock.h"
#include "qapi/error.h"
#include "speculation/base/config.h"
#include "speculation/hooks.h"
#include "speculation/state/ram/blocks.h"

#define PRECOPY_ROUNDS 4

struct SpecRamList spec_rams;

static bool uses_module(void)
{
    return spec_config->ram_backend == SPECULATION_RAM_BACKEND_MODULE;
}

const SpecRamBackend *spec_ram(void)
{
    return uses_module() ? &spec_ram_module : &spec_ram_portable;
}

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
    if ((spec_config->rollback || uses_module()) &&
        (block->fd >= 0 || block->flags & (RAM_PREALLOC | RAM_GUEST_MEMFD))) {
        error_setg(errp,
                   "speculation: RAM '%s' is backed by a file or huge pages, "
                   "and cannot be rolled back. Use memory-backend-ram, or "
                   "rollback=off%s",
                   name, uses_module() ? " and ram-backend=portable" : "");
        return false;
    }

    ram = g_new0(SpecRam, 1);
    ram->block = block;
    ram->host = block->host;
    ram->pages = block->max_length / POOL_PAGE_SIZE;
    if (!spec_ram()->add(ram, errp)) {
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
        spec_ram()->remove(ram);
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
    } else if (ram->map.live) {
        *ret = spec_ram()->discard(ram, start / POOL_PAGE_SIZE,
                                   length / POOL_PAGE_SIZE);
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
