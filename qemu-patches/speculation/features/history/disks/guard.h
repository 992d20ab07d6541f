/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Saves the disks' blocks for the newest cut before they change.  Any thread.
 */
#ifndef SPECULATION_FEATURES_HISTORY_DISKS_GUARD_H
#define SPECULATION_FEATURES_HISTORY_DISKS_GUARD_H

#include "speculation/core/history/store.h"

/*
 * Makes the cut @id once the images have the writes below @mark, none of which
 * has committed yet.  Marks never fall from call to call.
 */
void guard_plan_cut(Store *store, uint64_t id, uint64_t mark);

/* The images have them; which the journal tells too, if there is one. */
void guard_reach(uint64_t mark);

/* Gives the cut up, whether it has been made or not.  Waits for storage. */
void guard_abandon_cut(Store *store, uint64_t id);

#endif
