/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Pages that KVM need not write-protect again. */
#include "qemu/osdep.h"
#include "qemu/bitops.h"
#include "speculation/core/ram/page-pool.h"
#include "speculation/hooks.h"
#include "speculation/state/ram/hot-pages.h"

/* A hot page faults, and a cooled one is found out, in one of so many rounds.
 */
#define PROBE_ROUNDS 8
/* Upkeep makes rounds too, so a hot page need not be dirty in each. */
#define ERA_ROUNDS 4
/* Each lengthens the pause, whether it was written or not. */
#define MAX_SPARED_PAGES 2048

#define WORD_BYTES (BITS_PER_LONG * POOL_PAGE_SIZE)

/* What was dirty in one era of rounds, and in the era before. */
typedef struct WordHistory {
    uint64_t era;
    unsigned long dirty;
    unsigned long dirty_before;
} WordHistory;

typedef struct SparedWord {
    size_t word;
    unsigned long pages;
} SparedWord;

static GArray *history; /* of WordHistory, by word */
static GArray *spared;  /* of SparedWord */
static size_t spared_pages;
static uint64_t this_round;

void spec_hot_pages_begin_round(void)
{
    if (!history) {
        history = g_array_new(false, true, sizeof(WordHistory));
        spared = g_array_new(false, false, sizeof(SparedWord));
    }
    this_round++;
}

void spec_hot_pages_note(size_t word, unsigned long dirty)
{
    uint64_t era = this_round / ERA_ROUNDS;
    WordHistory *past;
    SparedWord hot = { .word = word };

    if (word >= history->len) {
        g_array_set_size(history, word + 1);
    }
    past = &g_array_index(history, WordHistory, word);
    if (past->era != era) {
        *past = (WordHistory){
            .era = era,
            .dirty_before = past->era + 1 == era ? past->dirty : 0,
        };
    }
    /* Words take turns, so that no round has all the faults. */
    if ((this_round + word) % PROBE_ROUNDS) {
        hot.pages = dirty & (past->dirty | past->dirty_before);
    }
    past->dirty |= dirty;

    if (hot.pages && spared_pages + ctpopl(hot.pages) <= MAX_SPARED_PAGES) {
        spared_pages += ctpopl(hot.pages);
        g_array_append_val(spared, hot);
    }
}

void spec_hot_pages_end_round(void)
{
    g_array_set_size(spared, 0);
    spared_pages = 0;
}

void speculation_spare_hot_pages(uint64_t start, uint64_t size,
                                 unsigned long *to_protect)
{
    /* The few slots that begin within a word are small. */
    if (!spared_pages || start % WORD_BYTES) {
        return;
    }
    for (guint i = 0; i < spared->len; i++) {
        SparedWord *hot = &g_array_index(spared, SparedWord, i);
        size_t index = hot->word - start / WORD_BYTES;

        if (index < size / WORD_BYTES) {
            to_protect[index] &= ~hot->pages;
        }
    }
}
