/* SPDX-License-Identifier: GPL-2.0-or-later */
/* An extent map, as a balanced tree ordered by start. */
#include "speculation/core/journal/extent-map.h"

struct ExtentMap {
    GTree *tree; /* each Extent is both key and value */
};

typedef struct Search {
    uint64_t start;
    Extent *lowest; /* that ends after @start, of those seen so far */
} Search;

static int extent_compare(const void *a, const void *b, void *unused)
{
    const Extent *left = a, *right = b;

    return (left->start > right->start) - (left->start < right->start);
}

/* A lower bound; g_tree_lower_bound() is newer than the GLib QEMU allows. */
static int extent_descend(const void *key, const void *opaque)
{
    Extent *extent = (Extent *)key;
    Search *search = (Search *)opaque;

    if (extent->end <= search->start) {
        return 1;
    }
    search->lowest = extent;
    return extent->start <= search->start ? 0 : -1;
}

static Extent *extent_find(ExtentMap *map, uint64_t start, uint64_t end)
{
    Search search = { .start = start };

    if (start >= end) {
        return NULL;
    }
    g_tree_search(map->tree, extent_descend, &search);
    return search.lowest && search.lowest->start < end ? search.lowest : NULL;
}

static void extent_insert(ExtentMap *map, Extent extent)
{
    Extent *copy = g_new(Extent, 1);

    *copy = extent;
    g_tree_insert(map->tree, copy, copy);
}

ExtentMap *extent_map_new(void)
{
    ExtentMap *map = g_new(ExtentMap, 1);

    map->tree = g_tree_new_full(extent_compare, NULL, g_free, NULL);
    return map;
}

void extent_map_free(ExtentMap *map)
{
    g_tree_destroy(map->tree);
    g_free(map);
}

const Extent *extent_map_first(ExtentMap *map, uint64_t start, uint64_t end)
{
    return extent_find(map, start, end);
}

void extent_map_clear(ExtentMap *map, uint64_t start, uint64_t end,
                      GArray **displaced)
{
    Extent *extent;

    while ((extent = extent_find(map, start, end))) {
        Extent old = *extent;

        if (displaced) {
            Extent part = old;

            part.start = MAX(old.start, start);
            part.end = MIN(old.end, end);
            if (!*displaced) {
                *displaced = g_array_sized_new(FALSE, FALSE, sizeof(part), 1);
            }
            g_array_append_val(*displaced, part);
        }

        /* Shrinking an extent keeps its place in the order. */
        if (old.start < start) {
            extent->end = start;
            if (old.end > end) {
                old.start = end;
                extent_insert(map, old);
            }
        } else if (old.end > end) {
            extent->start = end;
        } else {
            g_tree_remove(map->tree, extent);
        }
        start = old.end;
    }
}

void extent_map_set(ExtentMap *map, Extent extent, GArray **displaced)
{
    g_assert(extent.start < extent.end);
    extent_map_clear(map, extent.start, extent.end, displaced);
    extent_insert(map, extent);
}
