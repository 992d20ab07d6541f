/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The block filter between a guest device and its image. */
#ifndef SPECULATION_DISK_FILTER_H
#define SPECULATION_DISK_FILTER_H

#include "speculation/disk/image-io.h"

/*
 * Puts a filter under @blk, as disk @disk of @io, whose child it fills in.  The
 * filter comes drained: end that once @io has its journal.  Main loop.
 */
BlockDriverState *filter_insert(BlockBackend *blk, ImageIO *io, uint32_t disk,
                                Error **errp);

/* Takes a drained filter out, ends the drain, and frees it.  Main loop. */
void filter_remove(BlockDriverState *filter);

/* The mark of the latest flush that completed early.  Any thread. */
uint64_t filter_current_mark(void);

/* While any of these holds, flushes complete early. */
typedef enum FilterEarly {
    FILTER_EARLY_XSYNC = 1,
    FILTER_EARLY_CHECKPOINT = 2,
    FILTER_EARLY_SPECULATION = 4,
    FILTER_EARLY_FAULT = 8,
} FilterEarly;

/* Any thread, as is the next. */
void filter_set_early(FilterEarly reason, bool early);

/* Lets the requests that wait for the journal look at it again. */
void filter_wake(void);

#endif
