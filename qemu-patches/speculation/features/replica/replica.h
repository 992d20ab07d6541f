/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Replication, as the rest of the subsystem sees it.  Main loop only.
 *
 * The replica source's mark is a place in the VM's history.  It moves on at
 * each checkpoint and epoch, and commits when the standby has the VM's state
 * from that place or a later one.
 */
#ifndef SPECULATION_FEATURES_REPLICA_REPLICA_H
#define SPECULATION_FEATURES_REPLICA_REPLICA_H

#include "speculation/features/replica/session/status.h"

void spec_replica_init(void);

/* Called after the disks' set-up, so that it sees the images before they do. */
void spec_replica_init_ahead_of_disks(void);

/* Keeps the VM from running if its disks may belong to a run that has moved. */
bool spec_replica_read_pair_file(Error **errp);

/* QEMU exits: sends the last epoch and a goodbye, while the disks are open. */
void spec_replica_shutdown(void);
void spec_replica_disks_closed(void);

#endif
