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

/* Returns NULL if there is nothing against @block. */
static const char *block_objection(RAMBlock *block)
{
    if (qemu_ram_is_shared(block)) {
        return "is shared, so it can be read past the output gate. Use "
               "share=off";
    }
    if (block->fd < 0 && !(block->flags & (RAM_PREALLOC | RAM_GUEST_MEMFD))) {
        return NULL;
    }
    if (uses_module()) {
        return "is backed by a file or huge pages, which the host module "
               "cannot keep. Use memory-backend-ram, or ram-backend=portable";
    }
    if (!spec_config->rollback) {
        return NULL;
    }
    if (block->page_size == POOL_PAGE_SIZE || block->flags & RAM_GUEST_MEMFD) {
        return "is backed by a file, and cannot be rolled back. Use "
               "memory-backend-ram, huge pages or rollback=off";
    }
    if (block->flags & RAM_NORESERVE) {
        return "may lack huge pages when a checkpoint reads them all. Use "
               "reserve=on";
    }
    return NULL;
}

bool speculation_ram_add(RAMBlock *block, Error **errp)
{
    const char *objection;
    SpecRam *ram;

    if (!spec_config) {
        return true;
    }
    objection = block_objection(block);
    if (objection) {
        error_setg(errp, "speculation: RAM '%s' %s",
                   memory_region_name(block->mr), objection);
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
