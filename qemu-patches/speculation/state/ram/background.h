/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The portable backend's work outside checkpoints, to keep their pauses
 * short and their memory small.  Main loop only.
 */
#ifndef SPECULATION_STATE_RAM_BACKGROUND_H
#define SPECULATION_STATE_RAM_BACKGROUND_H

#include "speculation/state/ram/ram.h"

/* These are the backend's notify and prepare. */
void spec_background_notify(void);
bool spec_background_prepare(SpecPrecopy *precopy);

/* Ends copy-on-write now.  No speculation may be open. */
bool spec_background_share_now(Error **errp);

#endif
