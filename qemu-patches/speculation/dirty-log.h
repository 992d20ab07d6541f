/* SPDX-License-Identifier: GPL-2.0-or-later */
/* QEMU's log of the pages that have been written.  Call with the BQL. */
#ifndef SPECULATION_DIRTY_LOG_H
#define SPECULATION_DIRTY_LOG_H

#include "exec/cpu-common.h"

bool spec_dirty_log_start(Error **errp);
void spec_dirty_log_stop(void);

/* Fetches what the accelerator knows, for all blocks. */
void spec_dirty_log_sync(void);

/*
 * Moves the block's part of the log into @dirty, a bit for each page, and
 * returns how many bits were new there.  The vCPUs must be paused: TCG can
 * lose a write that races with this.
 */
size_t spec_dirty_log_collect(RAMBlock *block, unsigned long *dirty);

/* How many of the block's pages the log holds, as of the last sync. */
size_t spec_dirty_log_count(RAMBlock *block);

/* Tells TCG and the display of pages that were changed behind the log. */
void spec_dirty_log_invalidate(RAMBlock *block, size_t page, size_t count);

#endif
