/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The host mappings of one RAM block.
 *
 * The block lives in a memfd, the base.  While the guest's mapping is shared,
 * its writes go to the base.  While it is private, the host kernel copies a
 * page at its first write, and the base keeps the old contents.
 * A region of the host module takes the memfd's place, and stays shared.
 *
 * The guest's mapping can also be private for good: anonymous, so that KSM can
 * merge its pages, on top of a fork's template, or of hugetlbfs, where a copy
 * on write would need a spare huge page.  The base is then another mapping, of
 * small pages, which exists only for checkpoints and begins without copies.
 */
#ifndef SPECULATION_STATE_RAM_MAP_H
#define SPECULATION_STATE_RAM_MAP_H

typedef struct RamMap {
    uint8_t *live; /* the guest's mapping, which never moves */
    size_t size;
    int fd;       /* with @is_private: the template, or -1 */
    off_t offset; /* in @fd */
    bool is_private;
    bool is_hugetlb; /* with @is_private */

    /*
     * The private part of @live grows at its end, and later shrinks at its
     * start.  All of this is zero while the block is shared.
     */
    size_t private_start, private_end;
    uint8_t *base;  /* a shared mapping, from @private_start on */
    uint8_t *spare; /* the private mapping from @private_end on, as it grows */
    uint8_t *trash; /* takes the private mapping, as it shrinks */
} RamMap;

typedef struct RamRange {
    size_t offset, length;
} RamRange;

/* Replaces the untouched memory at @live with @fd, which it takes over. */
bool ram_map_init(RamMap *map, int fd, void *live, size_t size, Error **errp);

/* Leaves that memory as it is, and private for good. */
void ram_map_init_private(RamMap *map, void *live, size_t size,
                          bool is_hugetlb);

/*
 * For such a block that has no base: gives it the contents of @fd from @offset
 * on, which must never change.
 */
bool ram_map_use_template(RamMap *map, int fd, off_t offset, Error **errp);

static inline bool ram_map_has_template(const RamMap *map)
{
    return map->is_private && map->fd >= 0;
}

/* For such a block: sets the @bits of the pages that a new base would lack. */
void ram_map_find_copies(const RamMap *map, size_t first, size_t end,
                         unsigned long *bits);

/* For such a block: what ram_map_shrink_private() does for another. */
void ram_map_drop_base(RamMap *map);

/* Sets the @bits of those copies, and of the pages that the file has. */
void ram_map_find_data(const RamMap *map, unsigned long *bits);

/* Leaves the guest's mapping to its owner. */
void ram_map_destroy(RamMap *map);

/* Another shared mapping of the block, or NULL. */
void *ram_map_view(const RamMap *map);

/*
 * Makes @base and @spare, after which no step can fail.  Memory must not be
 * locked: that would fill @spare with copies, which then go stale.
 */
bool ram_map_prepare_private(RamMap *map, Error **errp);

/*
 * Each moves one end of the private part by up to @slice bytes, which is the
 * same in every call.  Nothing may write to the block meanwhile.  The first
 * needs @spare.  The second needs @base, with the private pages' contents.
 */
void ram_map_grow_private(RamMap *map, size_t slice);
void ram_map_shrink_private(RamMap *map, size_t slice);

/* Frees the private copies in a range, which then reads as the base does. */
void ram_map_drop_private(RamMap *map, size_t offset, size_t length);

/* The same for many ranges, with one flush of the TLB where Linux can. */
void ram_map_drop_ranges(RamMap *map, const RamRange *ranges, size_t count);

/* Frees a range in the base and the guest's mapping.  0 or -errno. */
int ram_map_zero(RamMap *map, size_t offset, size_t length);

#endif
