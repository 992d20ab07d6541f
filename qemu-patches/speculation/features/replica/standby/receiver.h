/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What a standby does with one link, in that link's reader: it checks the
 * primary, acknowledges each epoch once it has all of it, and only then writes
 * it to RAM and disks.  There is one at a time.
 */
#ifndef SPECULATION_FEATURES_REPLICA_STANDBY_RECEIVER_H
#define SPECULATION_FEATURES_REPLICA_STANDBY_RECEIVER_H

#include "speculation/features/replica/session/hello.h"
#include "speculation/features/replica/link/link.h"

typedef struct ReceiverReport {
    bool accepted; /* on this link */
    Hello hello;   /* once accepted */
    bool synced; /* RAM, disks and state are one whole epoch, or about to be */
    bool old_copy; /* the disks are whole as they were before the sync */
    bool goodbye;  /* from a primary that may go on unasked */
    bool primary_quits;
    uint64_t consent;      /* the last request that the primary has answered */
    bool unloadable;       /* the devices have been left with half a state */
    int64_t last_epoch_ns; /* on the realtime clock */
    SpeculationReplicationCounters counters;
} ReceiverReport;

extern const LinkOps receiver_link_ops;

/*
 * Main loop, while there is no link.  Gives up any whole epoch, and is open to
 * any primary.  Calls @on_change from the main context whenever a flag in the
 * report has changed, and waits for that if the disks are about to.
 */
void receiver_reset(bool old_copy, void (*on_change)(void));
void receiver_free(void);

/* Main loop, before each link. */
void receiver_begin_link(void);

/* Whether only the primary of the last link may come, as with async. */
bool receiver_awaits_return(void);

#define RECEIVER_IS_TAKEN                                                 \
    "the standby has, or has had, another primary. To give that up, run " \
    "speculation-standby on it again"

/*
 * Main loop.  Asks the primary never to go on alone unasked.  Each @request has
 * a new number, and 0 withdraws it.  It travels in a heartbeat.
 */
void receiver_ask_consent(Link *link, uint64_t request);

/* Any time. */
ReceiverReport receiver_report(void);

#endif
