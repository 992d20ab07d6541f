/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A bitmap for each disk. */
#include "qemu/osdep.h"

#include "qemu/hbitmap.h"
#include "speculation/state/disk/copy/block-set.h"

/* Keeps an encoded set well within one frame. */
#define MAX_ENCODED_RANGES 32768

struct BlockSet {
    uint32_t count;
    struct {
        HBitmap *bits;
        uint64_t size;
    } disks[];
};

BlockSet *block_set_new(uint32_t disks)
{
    BlockSet *set = g_malloc0(sizeof(*set) + disks * sizeof(set->disks[0]));

    set->count = disks;
    for (uint32_t disk = 0; disk < disks; disk++) {
        set->disks[disk].bits = hbitmap_alloc(0, ctz32(COPY_BLOCK));
    }
    return set;
}

BlockSet *block_set_new_like(const BlockSet *model)
{
    BlockSet *set = block_set_new(model->count);

    for (uint32_t disk = 0; disk < set->count; disk++) {
        block_set_resize(set, disk, model->disks[disk].size);
    }
    return set;
}

void block_set_free(BlockSet *set)
{
    for (uint32_t disk = 0; disk < set->count; disk++) {
        hbitmap_free(set->disks[disk].bits);
    }
    g_free(set);
}

void block_set_resize(BlockSet *set, uint32_t disk, uint64_t size)
{
    HBitmap **bits = &set->disks[disk].bits;

    /* A new one takes memory only where it is used. */
    if (hbitmap_empty(*bits)) {
        hbitmap_free(*bits);
        *bits = hbitmap_alloc(size, ctz32(COPY_BLOCK));
    } else {
        hbitmap_truncate(*bits, size);
    }
    set->disks[disk].size = size;
}

uint64_t block_set_size(const BlockSet *set, uint32_t disk)
{
    return set->disks[disk].size;
}

void block_set_add(BlockSet *set, BlockRange range)
{
    uint64_t size = range.disk < set->count ? set->disks[range.disk].size : 0;

    if (range.offset < size) {
        hbitmap_set(set->disks[range.disk].bits, range.offset,
                    MIN(range.length, size - range.offset));
    }
}

void block_set_add_all(BlockSet *set)
{
    for (uint32_t disk = 0; disk < set->count; disk++) {
        block_set_add(set, (BlockRange){ disk, 0, UINT64_MAX });
    }
}

void block_set_merge(BlockSet *set, const BlockSet *other)
{
    for (BlockRange range = {}; block_set_next(other, &range);) {
        block_set_add(set, range);
    }
}

void block_set_remove(BlockSet *set, BlockRange range)
{
    hbitmap_reset(set->disks[range.disk].bits, range.offset, range.length);
}

uint64_t block_set_bytes(const BlockSet *set)
{
    uint64_t bytes = 0;

    for (uint32_t disk = 0; disk < set->count; disk++) {
        bytes +=
            MIN(hbitmap_count(set->disks[disk].bits), set->disks[disk].size);
    }
    return bytes;
}

bool block_set_next(const BlockSet *set, BlockRange *range)
{
    uint64_t from = range->offset + range->length;
    int64_t offset, length;

    for (uint32_t disk = range->disk; disk < set->count; disk++, from = 0) {
        /* The limit bounds the search for the end of a run. */
        if (hbitmap_next_dirty_area(set->disks[disk].bits, from,
                                    set->disks[disk].size, GiB, &offset,
                                    &length)) {
            *range = (BlockRange){ disk, offset, length };
            return true;
        }
    }
    return false;
}

void block_range_encode(BlockRange range, GByteArray *bytes)
{
    bytes_append(bytes, range.disk, 4);
    bytes_append(bytes, range.offset, 8);
    bytes_append(bytes, range.length, 8);
}

BlockRange block_range_decode(ByteReader *reader)
{
    BlockRange range;

    range.disk = bytes_get(reader, 4);
    range.offset = bytes_get(reader, 8);
    range.length = bytes_get(reader, 8);
    return range;
}

void block_set_encode(const BlockSet *set, GByteArray *bytes)
{
    guint start = bytes->len;
    uint32_t count = 0;

    bytes_append(bytes, 0, 4);
    for (BlockRange range = {}; block_set_next(set, &range); count++) {
        if (count >= MAX_ENCODED_RANGES) {
            range.length = set->disks[range.disk].size - range.offset;
        }
        block_range_encode(range, bytes);
    }
    bytes_put(bytes->data + start, count, 4);
}

bool block_set_decode(BlockSet *set, ByteReader *reader)
{
    BlockRange last = {};

    for (uint32_t left = bytes_get(reader, 4); left; left--) {
        BlockRange range = block_range_decode(reader);

        /* In order, so that no block costs time twice. */
        if (reader->overrun || range.length > INT64_MAX ||
            range.offset > INT64_MAX || range.disk < last.disk ||
            (range.disk == last.disk &&
             range.offset < last.offset + last.length)) {
            return false;
        }
        block_set_add(set, range);
        last = range;
    }
    return !reader->overrun;
}
