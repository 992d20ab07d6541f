/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's RAM blocks, and what both backends share. */
#include "qemu/osdep.h"
#include "exec/cpu-common.h"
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

void spec_ram_adopt(RAMBlock *block)
{
    spec_ram_find(block)->adopted = true;
}
