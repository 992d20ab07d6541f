/* SPDX-License-Identifier: GPL-2.0-or-later */
/* specvm-guest mounts.  /proc/mounts shows only the file system below. */
#ifndef SPECVM_LIST_H
#define SPECVM_LIST_H

/* Prints the device of each xsync mount, and returns an exit status. */
int list_mounts(void);

#endif
