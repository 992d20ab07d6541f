/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The XOR of two versions of a page, without its zeroes. */
#include "speculation/core/stream/page-delta.h"

#define LINES 64
#define LINE_WORDS 8

G_STATIC_ASSERT(sizeof(uint64_t[LINES][LINE_WORDS]) == POOL_PAGE_SIZE);

size_t page_delta_encode(uint8_t *delta, const void *before, const void *after)
{
    static const uint64_t zeroes[LINES * LINE_WORDS];
    const uint64_t *old = before ? before : zeroes, *new = after;
    uint64_t words[LINES * LINE_WORDS + 1], line_mask = 0;
    uint8_t *word_masks = delta + sizeof(line_mask);
    size_t word_count = 0;

    for (int line = 0; line < LINES; line++) {
        uint64_t any = 0;
        unsigned mask = 0;

        for (int i = 0; i < LINE_WORDS; i++) {
            any |= old[i] ^ new[i];
        }
        if (any) {
            /* No branch for each word: which of them differ is random. */
            for (int i = 0; i < LINE_WORDS; i++) {
                uint64_t word = old[i] ^ new[i];

                words[word_count] = word;
                word_count += word != 0;
                mask |= (unsigned)(word != 0) << i;
            }
            *word_masks++ = mask;
            line_mask |= UINT64_C(1) << line;
        }
        old += LINE_WORDS;
        new += LINE_WORDS;
    }
    bytes_put(delta, line_mask, sizeof(line_mask));
    memcpy(word_masks, words, word_count * sizeof(*words));
    return word_masks - delta + word_count * sizeof(*words);
}

void page_delta_read(ByteReader *reader, void *page)
{
    uint64_t line_mask = bytes_get(reader, sizeof(line_mask));
    int lines = __builtin_popcountll(line_mask);
    const uint8_t *word_masks = bytes_take(reader, lines);
    const uint8_t *words;
    size_t word_count = 0;

    for (int i = 0; word_masks && i < lines; i++) {
        word_count += __builtin_popcount(word_masks[i]);
    }
    words = bytes_take(reader, word_count * sizeof(uint64_t));
    if (!page || reader->overrun) {
        return;
    }
    for (; line_mask; line_mask &= line_mask - 1) {
        uint64_t *line =
            (uint64_t *)page + __builtin_ctzll(line_mask) * LINE_WORDS;

        for (unsigned mask = *word_masks++; mask; mask &= mask - 1) {
            uint64_t word;

            memcpy(&word, words, sizeof(word));
            words += sizeof(word);
            line[__builtin_ctz(mask)] ^= word;
        }
    }
}
