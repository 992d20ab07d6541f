/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Blocks of a VM on their way between the store, the VM and its forks. */
#ifndef SPECULATION_FEATURES_HISTORY_ARCHIVE_CHUNK_H
#define SPECULATION_FEATURES_HISTORY_ARCHIVE_CHUNK_H

#include "speculation/core/history/store.h"

/* A step in the main loop handles one, in a fraction of a millisecond. */
#define CHUNK_BLOCKS 256

/*
 * Outside the store, a key's space is a place in spec_ram_list() or in
 * disks_list(), as the two functions below make it.
 */
typedef struct Chunk {
    uint64_t count;
    uint64_t keys[CHUNK_BLOCKS];
    uint8_t data[CHUNK_BLOCKS][STORE_BLOCK];
} Chunk;

static inline uint64_t key_of_ram(unsigned place, uint64_t page)
{
    return key_make(2 * place, page);
}

static inline uint64_t key_of_disk(unsigned place, uint64_t block)
{
    return key_make(2 * place + 1, block);
}

static inline unsigned key_place(uint64_t key)
{
    return key_space(key) / 2;
}

/* The bytes of @chunk that are in use. */
static inline size_t chunk_size(const Chunk *chunk)
{
    return offsetof(Chunk, data) + chunk->count * STORE_BLOCK;
}

#endif
