/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The disk source, and the open speculations.  Main loop only. */
#ifndef SPECULATION_STATE_DISK_MARKS_H
#define SPECULATION_STATE_DISK_MARKS_H

void disk_marks_init(void);

/* The id of the oldest open explicit speculation, or 0. */
uint64_t disk_marks_oldest_open(void);

#endif
