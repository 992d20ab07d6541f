/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The XOR of two versions of a page, without its zeroes. */
#include "speculation/core/stream/page-delta.h"

#define LINES 64
#define LINE_WORDS 8
#define WHOLE_LINE 0xff

G_STATIC_ASSERT(sizeof(uint64_t[LINES][LINE_WORDS]) == POOL_PAGE_SIZE);

typedef uint64_t Pair __attribute__((vector_size(16), aligned(8), may_alias));

static const uint64_t zeroes[LINES * LINE_WORDS];

uint64_t page_delta_lines(const void *before, const void *after, int limit)
{
    const Pair *old = before ?: zeroes, *new = after;
    uint64_t lines = 0;

    for (int line = 0; line < LINES && limit >= 0; line++, old += 4, new += 4) {
        Pair any = (old[0] ^ new[0]) | (old[1] ^ new[1]) | (old[2] ^ new[2]) |
                   (old[3] ^ new[3]);
        bool differs = any[0] | any[1];

        lines |= (uint64_t)differs << line;
        limit -= differs;
    }
    return lines;
}

bool page_delta_is_futile(const void *before, const void *after)
{
    const uint64_t *old = before, *new = after;

    for (int line = LINES / 8; line < LINES; line += LINES / 4) {
        for (int i = line * LINE_WORDS; i < (line + 1) * LINE_WORDS; i++) {
            if (old[i] == new[i]) {
                return false;
            }
        }
    }
    return true;
}

size_t page_delta_encode(uint8_t *delta, const void *before, const void *after,
                         uint64_t lines)
{
    const uint64_t *old = before ?: zeroes, *new = after;
    uint8_t *word_masks = bytes_put(delta, lines, sizeof(lines));
    uint8_t *words = word_masks + __builtin_popcountll(lines);

    for (; lines; lines &= lines - 1) {
        int first = __builtin_ctzll(lines) * LINE_WORDS;
        unsigned mask = 0;

        /* No branch for each word: which of them differ is random. */
#pragma GCC unroll 8
        for (int i = 0; i < LINE_WORDS; i++) {
            uint64_t word = old[first + i] ^ new[first + i];

            memcpy(words, &word, sizeof(word));
            words += (word != 0) * sizeof(word);
            mask |= (unsigned)(word != 0) << i;
        }
        *word_masks++ = mask;
    }
    return words - delta;
}

void page_delta_read(ByteReader *reader, void *page)
{
    uint64_t line_mask = bytes_get(reader, sizeof(line_mask));
    int lines = __builtin_popcountll(line_mask);
    const uint8_t *word_masks = bytes_take(reader, lines);
    const uint8_t *words;
    size_t word_count = 0;

    for (int i = 0; word_masks && i < lines; i++) {
        word_count += word_masks[i] == WHOLE_LINE
                          ? LINE_WORDS
                          : __builtin_popcount(word_masks[i]);
    }
    words = bytes_take(reader, word_count * sizeof(uint64_t));
    if (!page || reader->overrun) {
        return;
    }
    for (; line_mask; line_mask &= line_mask - 1) {
        uint64_t *line =
            (uint64_t *)page + __builtin_ctzll(line_mask) * LINE_WORDS;
        unsigned mask = *word_masks++;

        if (mask == WHOLE_LINE) {
            Pair whole[LINE_WORDS / 2];

            memcpy(whole, words, sizeof(whole));
            words += sizeof(whole);
            for (int i = 0; i < LINE_WORDS / 2; i++) {
                ((Pair *)line)[i] ^= whole[i];
            }
            continue;
        }
        for (; mask; mask &= mask - 1) {
            uint64_t word;

            memcpy(&word, words, sizeof(word));
            words += sizeof(word);
            line[__builtin_ctz(mask)] ^= word;
        }
    }
}
