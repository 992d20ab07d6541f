/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Where a standby puts its epochs: RAM, the machine's state and the disks.  It
 * outlasts links.  For the reader of a link, or the main loop while that waits
 * or there is none.
 */
#ifndef SPECULATION_FEATURES_REPLICA_STANDBY_TARGET_H
#define SPECULATION_FEATURES_REPLICA_STANDBY_TARGET_H

#include "speculation/core/stream/epoch.h"

/* Main loop.  Keeps what there is. */
void target_open(void);
void target_close(void);

/* Main loop.  For one link. */
EpochReceiver *target_new_receiver(void);

/* Main loop.  After a change of a disk's size. */
void target_measure_disks(void);

/* Whether RAM has what earlier epochs have brought, as a resync may assume. */
bool target_has_ram(void);

/* Main loop.  A sync from nothing leaves out what is zero. */
void target_clear_ram(void);

/*
 * As epoch_apply().  With @aside, the pages reach RAM only with the next call
 * without it, so that the last whole epoch can still run.
 */
GPtrArray *target_apply(EpochReceiver *receiver, bool aside, uint64_t *pages);

uint64_t target_hash_ram(void);

const uint8_t *target_machine_state(void);

#endif
