/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Brings a standby up to the first whole epoch of a link.  Main loop. */
#ifndef SPECULATION_FEATURES_REPLICA_PRIMARY_FIRST_SYNC_H
#define SPECULATION_FEATURES_REPLICA_PRIMARY_FIRST_SYNC_H

#define SYNC_MIN_BANDWIDTH 65536

/* The standby has accepted.  A @bandwidth of 0 is no limit. */
bool first_sync_start(uint64_t bandwidth, Error **errp);

/*
 * Returns true once it has cut the first whole epoch.  Until then, it may lower
 * @next_ns to when it wants to be called again.
 */
bool first_sync_step(int64_t *next_ns, Error **errp);

/* In bytes, about. */
uint64_t first_sync_remaining(void);

/*
 * The link has ended, at any time after the start.  From here on, what the
 * standby lacks is tracked for the next sync.
 */
void first_sync_stop_streams(void);

#endif
