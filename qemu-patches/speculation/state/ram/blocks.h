/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's RAM blocks, and what each backend keeps for them.  BQL. */
#ifndef SPECULATION_STATE_RAM_BLOCKS_H
#define SPECULATION_STATE_RAM_BLOCKS_H

#include "qemu/queue.h"
#include "speculation/core/ram/layers.h"
#include "speculation/state/ram/dirty-log.h"
#include "speculation/state/ram/map.h"
#include "speculation/state/ram/ram.h"

struct SpecRam {
    RAMBlock *block;
    uint8_t *host;
    size_t pages;
    RamMap map; /* all zero if the block is ordinary memory */
    bool adopted;
    QLIST_ENTRY(SpecRam) next;

    struct HugePages *huge_pages; /* of the portable backend, or NULL */

    /* The portable backend's, set only while the block is copy-on-write. */
    Layers *layers;
    PageSet dirty;       /* collected, not yet captured */
    PageSet private;     /* known to have a private copy */
    unsigned long *hot;  /* written since spec_ram_age() */
    unsigned long *warm; /* written in the period before */

    /* The module backend's: what the module last said had changed. */
    unsigned long *changed;

    /* Written pages are added to each of these that has its bits. */
    PageSet unsent; /* a standby may lack them */
    PageSet unkept; /* they may differ from the newest restore point */
};

extern QLIST_HEAD(SpecRamList, SpecRam) spec_rams;

static inline uint8_t *spec_ram_live_page(SpecRam *ram, size_t page)
{
    return ram->host + page * POOL_PAGE_SIZE;
}

static inline bool spec_ram_is_watched(const SpecRam *ram)
{
    return ram->unsent.bits || ram->unkept.bits;
}

static inline void spec_ram_note_written(SpecRam *ram, size_t word,
                                         unsigned long bits)
{
    page_set_add_word(&ram->unsent, word, bits);
    page_set_add_word(&ram->unkept, word, bits);
}

/* The guest's blocks, in the order of their names. */
GPtrArray *spec_ram_list(void);

/* Clears the @bits of pages that have never been written.  A read would. */
void spec_ram_clear_holes(SpecRam *ram, unsigned long *bits);

/* Changes the guest's RAM as a device would. */
void spec_ram_write(SpecRam *ram, size_t page, size_t count, const void *data);

/* NULL if it is none of ours. */
SpecRam *spec_ram_find(RAMBlock *block);

/* Whether the block is a part of the guest's state. */
bool spec_ram_is_in_use(const SpecRam *ram);

/*
 * Makes it one although migration does not carry it.  Writes to it need
 * spec_dirty_log_mark().
 */
void spec_ram_adopt(RAMBlock *block);

#endif
