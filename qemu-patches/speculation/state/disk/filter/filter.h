/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The block filter between a guest device and its image. */
#ifndef SPECULATION_STATE_DISK_FILTER_FILTER_H
#define SPECULATION_STATE_DISK_FILTER_FILTER_H

#include "speculation/state/disk/image/image-io.h"

/*
 * Puts a filter under @blk, as disk @disk of @io, whose child it fills in.  The
 * filter comes drained: end that once @io has its journal.  Main loop.
 */
BlockDriverState *filter_insert(BlockBackend *blk, ImageIO *io, uint32_t disk,
                                Error **errp);

/* Takes a drained filter out, ends the drain, and frees it.  Main loop. */
void filter_remove(BlockDriverState *filter);

/* The filter's own child if @child leads to one, or else @child. */
BdrvChild *GRAPH_RDLOCK filter_skip(BdrvChild *child);

#endif
