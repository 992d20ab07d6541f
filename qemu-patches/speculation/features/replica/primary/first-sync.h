/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Brings a blank standby up to the primary's first whole epoch. */
#ifndef SPECULATION_FEATURES_REPLICA_PRIMARY_FIRST_SYNC_H
#define SPECULATION_FEATURES_REPLICA_PRIMARY_FIRST_SYNC_H

/* Starts the streams of RAM and disks, which last for the whole session. */
bool first_sync_start(Error **errp);

/* Once every epoch has been freed. */
void first_sync_stop_streams(void);

/* Sends some more.  Returns true when it has cut the first whole epoch. */
bool first_sync_step(Error **errp);

/* In bytes, about. */
uint64_t first_sync_remaining(void);

#endif
