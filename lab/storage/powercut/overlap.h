/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Linux locks a FUSE file for the length of an fsync, so no write can overlap
 * it as on a real file system.  That would slow writers, and hide the mistake
 * of taking a sync as proof for a write that came while it ran.  An ioctl takes
 * no lock, so overlap.c, preloaded into a program, turns its syncs into one.
 */
#ifndef POWERCUT_OVERLAP_H
#define POWERCUT_OVERLAP_H

#include <sys/ioctl.h>

#define POWERCUT_IOCTL_SYNC _IO(0xdc, 0x51)

#endif
