/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The VM's RAM blocks, and who wants to know of writes to them.  QEMU has one
 * dirty log, so it is emptied for checkpoints and the standby at once.  BQL.
 */
#ifndef SPECULATION_RAM_BLOCKS_H
#define SPECULATION_RAM_BLOCKS_H

#include "qemu/queue.h"
#include "core/layers.h"
#include "dirty-log.h"
#include "ram-map.h"

typedef struct SpecRam {
    RAMBlock *block;
    uint8_t *host;
    size_t pages;
    RamMap map; /* all zero with rollback=off */
    bool adopted;
    QLIST_ENTRY(SpecRam) next;

    /* Set only while the block is copy-on-write; ram.c's. */
    Layers *layers;
    PageSet dirty;       /* collected, not yet captured */
    PageSet private;     /* known to have a private copy */
    unsigned long *hot;  /* written since spec_ram_age() */
    unsigned long *warm; /* written in the period before */

    /* Set only while there is a standby: it may lack these pages. */
    PageSet unsent;
} SpecRam;

extern QLIST_HEAD(SpecRamList, SpecRam) spec_rams;

static inline uint8_t *spec_ram_live_page(SpecRam *ram, size_t page)
{
    return ram->host + page * POOL_PAGE_SIZE;
}

/* Whether the block is a part of the guest's state. */
bool spec_ram_is_in_use(const SpecRam *ram);

/*
 * Makes it one although migration does not carry it.  Writes to it need
 * spec_dirty_log_mark().
 */
void spec_ram_adopt(RAMBlock *block);

/* Empties the dirty log into each block's sets.  The vCPUs must be paused. */
void spec_rams_collect(void);

/* What ram.c does for a block with layers that goes, or is discarded from. */
void spec_ram_free_layers(SpecRam *ram);
int spec_ram_discard_layered(SpecRam *ram, size_t page, size_t count);

#endif
