/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Makes a sync rest as long as the guest needs to keep most of its speed. */
#ifndef SPECULATION_FEATURES_REPLICA_PRIMARY_COURTESY_H
#define SPECULATION_FEATURES_REPLICA_PRIMARY_COURTESY_H

void courtesy_start(void);

/*
 * When the sync may go on, or INT64_MAX if that is not known before all that it
 * has begun @is_done.  Main loop.
 */
int64_t courtesy_due_ns(bool is_done);

#endif
