/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * memcpy HELD_PAGES PAGES ROUNDS: prints the nanoseconds that memcpy() takes
 * for PAGES scattered pages, a line for each round.
 *
 * As in the guest of the checkpoint benchmark, a word in each has just been
 * changed.  The buffer is huge pages that are faulted in.
 */
#include <err.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define PAGE 4096
#define HUGE_PAGE (2 << 20)
/* Prime, so that steps of it reach every page. */
#define STRIDE 1000003

/* The C library's, and not what the compiler would put in its place. */
static void *(*volatile copy)(void *, const void *, size_t) = memcpy;

static int64_t now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static char *allocate(size_t pages, int advice)
{
    char *memory = aligned_alloc(HUGE_PAGE, pages * PAGE);

    if (!memory) {
        err(1, "cannot allocate %zu pages", pages);
    }
    madvise(memory, pages * PAGE, advice);
    return memset(memory, 1, pages * PAGE);
}

static int compare(const void *a, const void *b)
{
    size_t left = *(const size_t *)a, right = *(const size_t *)b;

    return (left > right) - (left < right);
}

int main(int argc, char **argv)
{
    size_t held_pages, count, cursor = 0, *pages;
    char *held, *buffer;

    if (argc != 4) {
        errx(2, "usage: memcpy HELD_PAGES PAGES ROUNDS");
    }
    held_pages = atol(argv[1]);
    count = atol(argv[2]);
    held = allocate(held_pages, MADV_NOHUGEPAGE);
    buffer = allocate(count, MADV_HUGEPAGE);
    pages = calloc(count, sizeof(*pages));

    for (int round = atoi(argv[3]); round > 0; round--) {
        int64_t started;

        for (size_t i = 0; i < count; i++) {
            pages[i] = cursor++ * STRIDE % held_pages;
            held[pages[i] * PAGE]++;
        }
        qsort(pages, count, sizeof(*pages), compare);
        started = now_ns();
        for (size_t i = 0; i < count; i++) {
            copy(buffer + i * PAGE, held + pages[i] * PAGE, PAGE);
        }
        printf("%lld\n", (long long)(now_ns() - started));
    }
    return 0;
}
