/* SPDX-License-Identifier: GPL-2.0-or-later */
/* QEMU's log of the pages that have been written.  Call with the BQL. */
#ifndef SPECULATION_STATE_RAM_DIRTY_LOG_H
#define SPECULATION_STATE_RAM_DIRTY_LOG_H

#include "exec/cpu-common.h"
#include "qemu/host-utils.h"

struct SpecRam;

typedef struct PageSet {
    unsigned long *bits; /* one for each page of a block; NULL if not in use */
    size_t count;
} PageSet;

static inline void page_set_add_word(PageSet *set, size_t word,
                                     unsigned long bits)
{
    if (set->bits) {
        set->count += ctpopl(bits & ~set->bits[word]);
        set->bits[word] |= bits;
    }
}

/* The log is on while any start has not had its stop. */
bool spec_dirty_log_start(Error **errp);
void spec_dirty_log_stop(void);

/* By us or by a migration.  Any thread may ask. */
bool spec_dirty_log_is_wanted(void);

/* Logs a write to a block that QEMU itself does not log. */
void spec_dirty_log_mark(RAMBlock *block, size_t offset, size_t length);

/* Fetches what the accelerator knows, for all blocks. */
void spec_dirty_log_sync(void);

/*
 * Moves the log of the pages from @start up to @end into @pages, and tells the
 * block's watchers.  Each is a multiple of 64, or past the block.  The vCPUs
 * must be paused: TCG can lose a write that races with this.  Within a round of
 * hot-pages.h.
 */
void spec_dirty_log_collect(struct SpecRam *ram, size_t start, size_t end,
                            PageSet *pages);

/* How many of the block's pages the log holds, as of the last sync. */
size_t spec_dirty_log_count(RAMBlock *block);

/* Tells TCG and the display of pages that were changed behind the log. */
void spec_dirty_log_invalidate(RAMBlock *block, size_t page, size_t count);

#endif
