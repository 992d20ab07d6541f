/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Tracks the pages that may differ from the newest point, for a while after a
 * keep.  A later keep compares all of RAM instead, so that a VM which is left
 * alone gets its huge pages back.  Main loop.
 */
#ifndef SPECULATION_FEATURES_HISTORY_KEEP_UNKEPT_H
#define SPECULATION_FEATURES_HISTORY_KEEP_UNKEPT_H

#include "speculation/state/ram/blocks.h"

/* Takes the bitmap of those pages, and begins an empty one.  NULL on an error.
 */
unsigned long *unkept_take(SpecRam *ram, Error **errp);

/* After this, all pages count. */
void unkept_stop(void);

/* Stops unless the next take comes soon. */
void unkept_linger(void);

#endif
