/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The replica source: it holds output, and cuts the epochs that release it. */
#ifndef SPECULATION_FEATURES_REPLICA_PRIMARY_EPOCHS_H
#define SPECULATION_FEATURES_REPLICA_PRIMARY_EPOCHS_H

#include "qemu/units.h"

/* The longest time between two epochs. */
#define EPOCH_CEILING_MS 1000

/* A backlog that is worth an epoch, and one at which the guest must wait. */
#define BACKLOG_TO_CUT (32 * MiB)
#define BACKLOG_TO_WAIT (64 * MiB)

/* No guest waits for a far standby.  This backlog is left to a resync. */
#define BACKLOG_TO_RESYNC (256 * MiB)

void epochs_init(void);

/* For a new link.  With @fixed_ms, epochs come at that interval alone. */
void epochs_reset(int64_t fixed_ms, bool with_hashes);

/* Output waits for the standby from now on.  The next epoch is of a later
 * state. */
void epochs_start_holding(void);
void epochs_stop_holding(void);

/* Whether a state of the VM that no speculation can undo is in no epoch yet. */
bool epochs_have_news(void);

/*
 * Sends the newest such state as a whole epoch.  Fails without an error while a
 * block job keeps requests back.
 */
bool epochs_cut(Error **errp);

/* Asks for an epoch of the present, and returns the mark that it will cover. */
uint64_t epochs_demand(void);

/*
 * Cuts an epoch if one is due, after a look at the backlog with @measure.
 * Returns when it wants to be called again, at the latest.
 */
int64_t epochs_step(bool measure, Error **errp);

#endif
