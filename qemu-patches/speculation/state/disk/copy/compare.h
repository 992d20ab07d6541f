/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Finds the blocks that a standby has already.  A question is a row of ranges,
 * and its answer the hash of each of their blocks.
 */
#ifndef SPECULATION_STATE_DISK_COPY_COMPARE_H
#define SPECULATION_STATE_DISK_COPY_COMPARE_H

#include "speculation/state/disk/copy/block-set.h"

#define COMPARE_HASH_BYTES 16
/* Of the ranges of one question. */
#define COMPARE_MAX_BYTES (4 * MiB)

/*
 * Appends the hash of each block of @data.  The guest does not know @seed, so
 * it cannot make two blocks look alike.  Any thread.
 */
void compare_hash(const uint8_t *data, size_t length, uint64_t seed,
                  GByteArray *hashes);

/* Checks @question, and reads @backends.  Main loop, outside coroutines. */
bool compare_answer(GPtrArray *backends, ByteReader question, uint64_t seed,
                    GByteArray *hashes, Error **errp);

/* No more questions are expected.  Any thread, while none is answered. */
void compare_rest(void);

#endif
