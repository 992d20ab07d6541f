/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The work on RAM that is done outside checkpoints, to keep their pauses
 * short and their memory small.  Main loop only.
 */
#ifndef SPECULATION_RAM_UPKEEP_H
#define SPECULATION_RAM_UPKEEP_H

void spec_upkeep_init(void);

/* The set of open speculations has changed. */
void spec_upkeep_notify(void);

typedef struct SpecPrecopy {
    int rounds;
    size_t last_dirty;
} SpecPrecopy;

/*
 * Does a slice of copying a large dirty set ahead of a checkpoint.  Start with
 * all zero, and let the main loop run between calls.  Returns false when the
 * checkpoint should be taken.
 */
bool spec_upkeep_precopy(SpecPrecopy *precopy);

/* Ends copy-on-write now.  No speculation may be open. */
void spec_upkeep_share_now(void);

#endif
