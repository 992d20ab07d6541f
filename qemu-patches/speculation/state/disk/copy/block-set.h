/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Some of the blocks of the VM's writable disks.  Not thread-safe. */
#ifndef SPECULATION_STATE_DISK_COPY_BLOCK_SET_H
#define SPECULATION_STATE_DISK_COPY_BLOCK_SET_H

#include "qemu/units.h"
#include "speculation/core/bytes.h"

/* The unit in which disks are tracked and compared.  The last may be short. */
#define COPY_BLOCK (16 * KiB)

typedef struct BlockRange {
    uint32_t disk;
    uint64_t offset;
    uint64_t length;
} BlockRange;

typedef struct BlockSet BlockSet;

/* An empty one, whose disks have no size yet. */
BlockSet *block_set_new(uint32_t disks);
BlockSet *block_set_new_like(const BlockSet *model);
void block_set_free(BlockSet *set);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(BlockSet, block_set_free)

void block_set_resize(BlockSet *set, uint32_t disk, uint64_t size);
uint64_t block_set_size(const BlockSet *set, uint32_t disk);

/* Adds each block that @range touches, as far as the disk goes. */
void block_set_add(BlockSet *set, BlockRange range);
void block_set_add_all(BlockSet *set);
void block_set_merge(BlockSet *set, const BlockSet *other);

/* @range is of whole blocks. */
void block_set_remove(BlockSet *set, BlockRange range);

uint64_t block_set_bytes(const BlockSet *set);

/* Moves @range to the first run of blocks after it.  Begin with all zero. */
bool block_set_next(const BlockSet *set, BlockRange *range);

void block_range_encode(BlockRange range, GByteArray *bytes);
BlockRange block_range_decode(ByteReader *reader);

/* A count and ranges, which cover more than the set if that is scattered. */
void block_set_encode(const BlockSet *set, GByteArray *bytes);

/* Adds them.  Returns false if the bytes are cut short. */
bool block_set_decode(BlockSet *set, ByteReader *reader);

#endif
