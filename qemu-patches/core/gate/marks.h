/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Marks: how far into each source's speculations something depends. */
#ifndef SPECULATION_CORE_GATE_MARKS_H
#define SPECULATION_CORE_GATE_MARKS_H

#include <stdbool.h>
#include <stdint.h>

/* Room for the sources below, and for some that only the host knows of. */
#define MARK_SOURCES 6

typedef unsigned MarkSource;

/* Those that a guest knows of too, by the same numbers. */
enum {
    MARK_EXPLICIT,
    MARK_DISK,
    MARK_REPLICA,
    MARK_MOUNT,
};

/*
 * Each source numbers its speculations in rising order, so one number stands
 * for a speculation and all before it.  Zero depends on nothing.
 */
typedef struct Marks {
    uint64_t of[MARK_SOURCES];
} Marks;

/* Whether everything that @needed depends on is in @committed. */
static inline bool marks_cover(Marks committed, Marks needed)
{
    for (int source = 0; source < MARK_SOURCES; source++) {
        if (needed.of[source] > committed.of[source]) {
            return false;
        }
    }
    return true;
}

static inline bool marks_equal(Marks a, Marks b)
{
    return marks_cover(a, b) && marks_cover(b, a);
}

#endif
