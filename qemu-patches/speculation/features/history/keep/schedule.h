/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Keeps points at an interval.  Main loop. */
#ifndef SPECULATION_FEATURES_HISTORY_KEEP_SCHEDULE_H
#define SPECULATION_FEATURES_HISTORY_KEEP_SCHEDULE_H

void schedule_init(void);

/* Why the last periodic point could not be kept, or NULL. */
const char *schedule_error(void);

#endif
