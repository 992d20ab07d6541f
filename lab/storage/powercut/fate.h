/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What a power cut does to each change that was not synced.  Changes are
 * numbered in the order in which they were made, and a fate is a function of
 * the seed and that number alone: the same history and seed give the same
 * result, and the parts of one change (the two names of a rename) share it.
 */
#ifndef POWERCUT_FATE_H
#define POWERCUT_FATE_H

#include <stdbool.h>
#include <stdint.h>

typedef struct Fate {
    uint64_t seed;
    double keep; /* chance that a change is kept whole, from 0 to 1 */
} Fate;

/* The number of the next change. */
uint64_t fate_next_change(void);

/* For a change that happens entirely or not at all. */
bool fate_keeps(const Fate *fate, uint64_t change);

/* For a write.  Of those not kept whole, some are torn, unless keep is 0. */
bool fate_keeps_sector(const Fate *fate, uint64_t change, uint64_t sector);

#endif
