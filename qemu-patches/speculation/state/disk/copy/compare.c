/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Finds the blocks that a standby has already. */
#include "qemu/osdep.h"

#include <xxhash.h>

#include "block/block-io.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/memalign.h"
#include "speculation/state/disk/copy/compare.h"
#include "speculation/state/disk/session/session.h"
#include "system/block-backend.h"

/* It stays between questions, since a new one costs a fault for each page. */
static uint8_t *buffer;

void compare_rest(void)
{
    g_clear_pointer(&buffer, qemu_vfree);
}

void compare_hash(const uint8_t *data, size_t length, uint64_t seed,
                  GByteArray *hashes)
{
    for (size_t at = 0; at < length; at += COPY_BLOCK) {
        XXH128_hash_t hash = XXH3_128bits_withSeed(
            data + at, MIN(length - at, COPY_BLOCK), seed);

        bytes_append(hashes, hash.low64, 8);
        bytes_append(hashes, hash.high64, 8);
    }
}

/* To read it would fill the host's cache with zeroes. */
static bool compare_is_hole(BlockBackend *blk, BlockRange range)
{
    int64_t length;
    int ret;

    if (!session_journal() || journal_overlaps(session_journal(), range.disk,
                                               range.offset, range.length)) {
        return false;
    }
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    ret = bdrv_block_status_above(blk_bs(blk), NULL, range.offset, range.length,
                                  &length, NULL, NULL);
    return ret >= 0 && ret & BDRV_BLOCK_ZERO && length == range.length;
}

static void compare_hash_hole(size_t length, uint64_t seed, GByteArray *hashes)
{
    static const uint8_t zeroes[COPY_BLOCK];

    for (size_t at = 0; at < length; at += COPY_BLOCK) {
        compare_hash(zeroes, MIN(length - at, COPY_BLOCK), seed, hashes);
    }
}

bool compare_answer(GPtrArray *backends, ByteReader question, uint64_t seed,
                    GByteArray *hashes, Error **errp)
{
    uint64_t total = 0;

    buffer =
        buffer ?: qemu_memalign(qemu_real_host_page_size(), COMPARE_MAX_BYTES);
    while (question.left) {
        BlockRange range = block_range_decode(&question);
        int ret;

        total += MAX(range.length, COPY_BLOCK);
        if (question.overrun || range.disk >= backends->len ||
            range.offset > BDRV_MAX_LENGTH ||
            range.length > COMPARE_MAX_BYTES || total > COMPARE_MAX_BYTES) {
            error_setg(errp, "the peer sent an invalid question");
            return false;
        }
        if (compare_is_hole(backends->pdata[range.disk], range)) {
            compare_hash_hole(range.length, seed, hashes);
            continue;
        }
        /* Through the journal, which may still have the last epochs. */
        ret = blk_pread(backends->pdata[range.disk], range.offset, range.length,
                        buffer, 0);
        if (ret < 0) {
            error_setg_errno(errp, -ret, "the standby cannot read disk %u",
                             range.disk);
            return false;
        }
        compare_hash(buffer, range.length, seed, hashes);
    }
    return true;
}
