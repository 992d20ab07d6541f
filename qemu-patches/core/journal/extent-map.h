/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Maps disjoint byte ranges to the write that owns them.  Not thread-safe. */
#ifndef SPECULATION_CORE_JOURNAL_EXTENT_MAP_H
#define SPECULATION_CORE_JOURNAL_EXTENT_MAP_H

#include <glib.h>
#include <stdint.h>

/* The bytes from @start up to, but without, @end. */
typedef struct Extent {
    uint64_t start;
    uint64_t end;
    /* The owner.  The map only copies these two. */
    uint64_t sequence;
    const void *record;
} Extent;

typedef struct ExtentMap ExtentMap;

ExtentMap *extent_map_new(void);
void extent_map_free(ExtentMap *map);

/*
 * The lowest extent that overlaps the range, unclipped, or NULL.  Valid until
 * the map changes.
 */
const Extent *extent_map_first(ExtentMap *map, uint64_t start, uint64_t end);

/*
 * Unmaps the range.  Unless @displaced is NULL, what was mapped there is
 * appended to that array of Extent, which is created when first needed.
 */
void extent_map_clear(ExtentMap *map, uint64_t start, uint64_t end,
                      GArray **displaced);

/* Clears the range of @extent, which is not empty, and maps it. */
void extent_map_set(ExtentMap *map, Extent extent, GArray **displaced);

#endif
