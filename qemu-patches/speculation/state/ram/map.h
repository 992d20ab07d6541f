/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The host mappings of one RAM block.
 *
 * The block lives in a memfd, the base.  While the guest's mapping is shared,
 * its writes go to the base.  While it is private, the host kernel copies a
 * page at its first write, and the base keeps the old contents.
 * A region of the host module takes the memfd's place, and stays shared.
 */
#ifndef SPECULATION_STATE_RAM_MAP_H
#define SPECULATION_STATE_RAM_MAP_H

typedef struct RamMap {
    uint8_t *live; /* the guest's mapping, which never moves */
    uint8_t *base; /* a shared mapping while @live is private, else NULL */
    size_t size;
    int fd;
} RamMap;

typedef struct RamRange {
    size_t offset, length;
} RamRange;

/* Replaces the untouched memory at @live with @fd, which it takes over. */
bool ram_map_init(RamMap *map, int fd, void *live, size_t size, Error **errp);

/* Leaves the guest's mapping to its owner. */
void ram_map_destroy(RamMap *map);

/*
 * Both take about the same time at any size.  Nothing may write to the block
 * meanwhile.  Before sharing, the base must have the private pages' contents.
 */
bool ram_map_make_private(RamMap *map, Error **errp);
void ram_map_make_shared(RamMap *map);

/* Frees the private copies in a range, which then reads as the base does. */
void ram_map_drop_private(RamMap *map, size_t offset, size_t length);

/* The same for many ranges, with one flush of the TLB where Linux can. */
void ram_map_drop_ranges(RamMap *map, const RamRange *ranges, size_t count);

/* Frees a range in the base and the guest's mapping.  0 or -errno. */
int ram_map_zero(RamMap *map, size_t offset, size_t length);

#endif
