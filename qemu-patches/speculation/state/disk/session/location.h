/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Where the journal's file is.  Main loop only. */
#ifndef SPECULATION_STATE_DISK_SESSION_LOCATION_H
#define SPECULATION_STATE_DISK_SESSION_LOCATION_H

/*
 * The absolute path, which stays once it is chosen.  NULL while the object
 * names none and there is no writable image file.
 */
const char *location_choose(void);

/* What has been chosen so far, or NULL. */
const char *location_path(void);

/* Chooses, and fails without a path unless all @backends are temporary. */
bool location_check_disks(GPtrArray *backends, Error **errp);

/* Whether a session could open the chosen path. */
bool location_check_access(Error **errp);

#endif
