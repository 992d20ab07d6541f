/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What disk.c offers to the two sides of replication.  Main loop only. */
#ifndef SPECULATION_STATE_DISK_DISKS_H
#define SPECULATION_STATE_DISK_DISKS_H

/*
 * The BlockBackends of the writable disks, in the journal's order.  Release the
 * array with g_ptr_array_unref().
 */
GPtrArray *disks_list(void);

/*
 * Keeps the set of disks as it is until disks_release().  A @standby also keeps
 * a session, although its migration is incoming.
 */
bool disks_hold(bool standby, Error **errp);
void disks_release(void);

bool disks_are_held(void);

#endif
