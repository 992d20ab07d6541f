/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Chooses the backend, and gives it the VM's RAM blocks. */
#include "qemu/osdep.h"
#include "exec/memory.h"
#include "exec/ramblock.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "speculation/base/config.h"
#include "speculation/hooks.h"
#include "speculation/state/ram/blocks.h"

static bool uses_module(void)
{
    return spec_config->ram_backend == SPECULATION_RAM_BACKEND_MODULE;
}

const SpecRamBackend *spec_ram(void)
{
    return uses_module() ? &spec_ram_module : &spec_ram_portable;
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
    SpecRam *ram = spec_ram_find(block);

    if (ram) {
        QLIST_REMOVE(ram, next);
        spec_ram()->remove(ram);
        g_free(ram->unkept.bits);
        g_free(ram);
    }
}

bool speculation_ram_discard(RAMBlock *block, uint64_t start, size_t length,
                             int *ret)
{
    SpecRam *ram = spec_ram_find(block);

    if (!ram) {
        return false;
    }
    if (ram->unsent.bits) {
        *ret = 0; /* the standby would not hear of it */
    } else if (ram->map.live) {
        *ret = spec_ram()->discard(ram, start / POOL_PAGE_SIZE,
                                   length / POOL_PAGE_SIZE);
        if (ram->unkept.bits) {
            bitmap_set(ram->unkept.bits, start / POOL_PAGE_SIZE,
                       length / POOL_PAGE_SIZE);
        }
    } else {
        return false;
    }
    return true;
}
