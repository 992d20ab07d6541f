/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Gathers the memfd of a RAM block into huge pages, as the guest fills it.
 *
 * By default Linux gives them to anonymous memory, but to no memfd.  From 6.1
 * on, it does so when asked for each.  A thread does that, for each block.
 */
#ifndef SPECULATION_STATE_RAM_HUGE_PAGES_H
#define SPECULATION_STATE_RAM_HUGE_PAGES_H

#include "speculation/state/ram/map.h"

typedef struct HugePages HugePages;

/* NULL if the block is too small to gain.  @map must outlast the result. */
HugePages *huge_pages_start(const RamMap *map);
void huge_pages_stop(HugePages *huge);

/* Whether all of that range is in huge pages.  @huge may be NULL. */
bool huge_pages_cover(const HugePages *huge, size_t offset, size_t length);

/* That range has been freed, so its huge pages are gone. */
void huge_pages_note_split(HugePages *huge, size_t offset, size_t length);

#endif
