/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Verbs that hold memory, change it and sum it up. */

#include "agent.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

/* Prime, so that steps of it reach every page, in a scattered order. */
#define STRIDE 1000003

static uint64_t (*held)[PAGE / sizeof(uint64_t)];
static size_t held_pages;
static size_t cursor;
static uint64_t stamp;

/* hold MIB: frees what was held, and fills this much with random bytes. */
static int memory_hold(char **args, FILE *out)
{
    size_t size = (size_t)atol(args[0]) << 20;

    if (held_pages) {
        munmap(held, held_pages * PAGE);
        held_pages = 0;
    }
    if (!size) {
        return 0;
    }
    held = mmap(NULL, size, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (held == MAP_FAILED) {
        return complain(out, "mmap");
    }
    held_pages = size / PAGE;
    for (size_t i = 0; i < held_pages; i++) {
        fill_page(held[i], ++stamp);
    }
    return 0;
}
VERB("hold", 1, memory_hold)

/*
 * dirty PAGES [FROM]: changes a word in that many held pages.  Goes on where
 * the last call ended, or with FROM changes the same pages each time.
 */
static int memory_dirty(char **args, FILE *out)
{
    size_t count = atol(args[0]);

    if (count > held_pages) {
        fprintf(out, "only %zu pages are held\n", held_pages);
        return 1;
    }
    if (args[1]) {
        cursor = atol(args[1]);
    }
    for (size_t i = 0; i < count; i++) {
        held[cursor++ * STRIDE % held_pages][0] = ++stamp;
    }
    return 0;
}
VERB("dirty", 1, memory_dirty)

/* scribble SECONDS: changes a word in each held page, again and again. */
static int memory_scribble(char **args, FILE *out)
{
    double end = seconds(CLOCK_MONOTONIC) + atof(args[0]);
    long passes;

    for (passes = 0; seconds(CLOCK_MONOTONIC) < end; passes++) {
        for (size_t i = 0; i < held_pages; i++) {
            held[i][0] = ++stamp;
        }
    }
    fprintf(out, "%ld\n", passes);
    return 0;
}
VERB("scribble", 1, memory_scribble)

/* digest: prints a number that depends on each word that "dirty" changes. */
static int memory_digest(char **args, FILE *out)
{
    uint64_t digest = 0;

    (void)args;
    for (size_t i = 0; i < held_pages; i++) {
        digest += held[i][0];
        next_random(&digest);
    }
    fprintf(out, "%016" PRIx64 "\n", digest);
    return 0;
}
VERB("digest", 0, memory_digest)
