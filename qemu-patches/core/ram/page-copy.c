/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Copies scattered pages in batches. */
#include "speculation/core/ram/page-copy.h"

#include <string.h>

#include "speculation/core/ram/page-pool.h"

#ifdef __SSE2__
#include <emmintrin.h>

#define LINE_SIZE 64

/*
 * Fetches @upcoming meanwhile.  The stores pass the cache by: nothing reads the
 * old contents, and the guest's working set stays in it.
 */
static void copy_page(char *to, const char *from, const char *upcoming)
{
    for (size_t line = 0; line < POOL_PAGE_SIZE; line += LINE_SIZE) {
        const __m128i *source = (const __m128i *)(from + line);
        __m128i *target = (__m128i *)(to + line);

        _mm_prefetch(upcoming + line, _MM_HINT_T1);
        _mm_stream_si128(target, _mm_loadu_si128(source));
        _mm_stream_si128(target + 1, _mm_loadu_si128(source + 1));
        _mm_stream_si128(target + 2, _mm_loadu_si128(source + 2));
        _mm_stream_si128(target + 3, _mm_loadu_si128(source + 3));
    }
}

/* Such stores are otherwise not ordered with the ones that publish them. */
static void finish_stores(void)
{
    _mm_sfence();
}
#else
static void copy_page(char *to, const char *from, const char *upcoming)
{
    __builtin_prefetch(upcoming);
    memcpy(to, from, POOL_PAGE_SIZE);
}

static void finish_stores(void)
{
}
#endif

void page_copier_add(PageCopier *copier, void *to, const void *from)
{
    copier->to[copier->count] = to;
    copier->from[copier->count] = from;
    if (++copier->count == PAGE_COPY_BATCH) {
        page_copier_flush(copier);
    }
}

void page_copier_flush(PageCopier *copier)
{
    size_t last = copier->count - 1;

    for (size_t i = 0; i < copier->count; i++) {
        /* The walk of the page tables comes before the fetch. */
        __builtin_prefetch(copier->from[MIN(i + 4, last)]);
        copy_page(copier->to[i], copier->from[i],
                  copier->from[MIN(i + 2, last)]);
    }
    finish_stores();
    copier->count = 0;
}
