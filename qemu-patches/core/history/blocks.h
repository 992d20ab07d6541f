/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The contents of a store: each distinct block once, packed, in the segments of
 * one file.  A block is counted, and NULL stands for one of zeroes.
 *
 * Thread-safe.  What can fail returns 0 or a negative errno.
 */
#ifndef SPECULATION_CORE_HISTORY_BLOCKS_H
#define SPECULATION_CORE_HISTORY_BLOCKS_H

#include "speculation/core/history/codec.h"
#include "speculation/core/journal/store/io.h"

/* How the index names a block: its hash, and its place or 0 for zeroes. */
#define BLOCK_NAME_BYTES (CODEC_HASH_BYTES + 8)

typedef struct Blocks Blocks;
typedef struct Block Block;

/* What a write must keep to. */
typedef struct BlockRoom {
    uint64_t limit;   /* of blocks_size(); else -EFBIG */
    uint64_t reserve; /* that stays free in the file system; else -ENOSPC */
} BlockRoom;

/* Both must outlive it. */
Blocks *blocks_new(JournalFile *file, Codec *codec);
void blocks_free(Blocks *blocks);

/* Writes fail from now on. */
void blocks_close(Blocks *blocks);

/* The bytes that the file takes, dead ones among them. */
uint64_t blocks_size(Blocks *blocks);

/*
 * Gives a reference for each of @count blocks at @data, and adds the bytes that
 * it had to write to @added.  After a failure it gives none.
 */
int blocks_put(Blocks *blocks, const uint8_t *data, size_t count,
               BlockRoom room, Block **results, uint64_t *added);

/* After a failure, the blocks that were put since the last one are lost. */
int blocks_sync(Blocks *blocks);
bool block_is_lost(Blocks *blocks, const Block *block);

/* Whether it has a place that the index has not been told of. */
bool block_is_new(Blocks *blocks, const Block *block);

/* -EBADMSG: a block is damaged.  Putting its contents again mends it. */
int blocks_read(Blocks *blocks, Block *const *wanted, size_t count,
                uint8_t *data);

void block_name(Blocks *blocks, const Block *block,
                uint8_t name[BLOCK_NAME_BYTES]);

/*
 * A reference to the block that the index calls @name.  With @moves, that is
 * where it now is.  Returns false if the name is invalid.
 */
bool blocks_find(Blocks *blocks, const uint8_t name[BLOCK_NAME_BYTES],
                 bool moves, Block **result);

Block *block_ref(Blocks *blocks, Block *block);
void block_unref(Blocks *blocks, Block *block);

/*
 * Copies some blocks out of the segments that are mostly dead, durably, and
 * appends their new names.  Unless @eager, only while much is dead.  Until the
 * names are found with @moves, there must be no trim.
 */
int blocks_move(Blocks *blocks, bool eager, GByteArray *names);

/* Frees the segments that are all dead.  No durable index may need them. */
void blocks_trim(Blocks *blocks);

#endif
