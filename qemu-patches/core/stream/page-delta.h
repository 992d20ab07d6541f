/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The XOR of two versions of a page, without its zeroes: 8 bytes with a bit
 * for each 64-byte line that differs, a byte for each such line with a bit for
 * each 8-byte word that differs, and then those words.
 */
#ifndef SPECULATION_CORE_STREAM_PAGE_DELTA_H
#define SPECULATION_CORE_STREAM_PAGE_DELTA_H

#include "speculation/core/bytes.h"
#include "speculation/core/ram/page-pool.h"

#define PAGE_DELTA_MAX_BYTES (8 + 64 + POOL_PAGE_SIZE)

/* A NULL @before stands for zeroes in these two. */

/* A bit for each line that differs.  Stops once it has more than @limit. */
uint64_t page_delta_lines(const void *before, const void *after, int limit);

/* Of those @lines.  Returns the bytes used at @delta. */
size_t page_delta_encode(uint8_t *delta, const void *before, const void *after,
                         uint64_t lines);

/* Reads a delta, and XORs it into @page unless that is NULL. */
void page_delta_read(ByteReader *reader, void *page);

/*
 * Whether a sample of the two has no word in common.  Their XOR would then be
 * no shorter than @after, and compress worse.
 */
bool page_delta_is_futile(const void *before, const void *after);

#endif
