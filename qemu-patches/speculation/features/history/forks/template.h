/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What forks share: a file with RAM that they map privately, and layers of the
 * disks.  Each is made once from some point.  Forks of other points get it too,
 * with what differs, for as long as that is little.  For jobs.
 */
#ifndef SPECULATION_FEATURES_HISTORY_FORKS_TEMPLATE_H
#define SPECULATION_FEATURES_HISTORY_FORKS_TEMPLATE_H

#include "speculation/features/history/keep/source.h"

/* Returns a descriptor, or -1.  Adds the pages that differ to @chunks. */
int template_get_ram(const Source *source, GPtrArray *chunks, Error **errp);

/* For each disk, an array of DiskLayer that has all of it, the newest first. */
GPtrArray *template_get_disks(const Source *source, Error **errp);

/* Lets go of both.  Forks keep theirs. */
void template_drop(void);

#endif
