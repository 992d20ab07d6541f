/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Seeded decisions of a power cut. */
#include "fate.h"

#include <xxhash.h>

#define TORN_SHARE 0.3

enum {
    ASK_KEPT,
    ASK_TORN,
    ASK_FIRST_SECTOR
};

/* Uniform in [0, 1). */
static double fate_draw(const Fate *fate, uint64_t change, uint64_t question)
{
    uint64_t key[] = { change, question };

    return (XXH64(key, sizeof(key), fate->seed) >> 11) * 0x1p-53;
}

uint64_t fate_next_change(void)
{
    static uint64_t last;

    return ++last;
}

bool fate_keeps(const Fate *fate, uint64_t change)
{
    return fate_draw(fate, change, ASK_KEPT) < fate->keep;
}

bool fate_keeps_sector(const Fate *fate, uint64_t change, uint64_t sector)
{
    if (fate_keeps(fate, change)) {
        return true;
    }
    return fate->keep > 0 && fate_draw(fate, change, ASK_TORN) < TORN_SHARE &&
           fate_draw(fate, change, ASK_FIRST_SECTOR + sector) < 0.5;
}
