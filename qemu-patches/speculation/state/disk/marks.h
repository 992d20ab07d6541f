/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The disk source, and the open speculations.  Main loop only. */
#ifndef SPECULATION_STATE_DISK_MARKS_H
#define SPECULATION_STATE_DISK_MARKS_H

void disk_marks_init(void);

/* Whether an explicit speculation is open, decided or not. */
bool disk_marks_is_speculating(void);

#endif
