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
    bool accepted;
    Hello hello;  /* once accepted */
    bool synced;  /* RAM, disks and state are one whole epoch, or about to be */
    bool goodbye; /* from a primary that may go on unasked */
    bool primary_quits;
    uint64_t consent;      /* the last request that the primary has answered */
    bool unloadable;       /* the devices have been left with half a state */
    int64_t last_epoch_ns; /* on the realtime clock */
    SpeculationReplicationCounters counters;
} ReceiverReport;

extern const LinkOps receiver_link_ops;

/*
 * Main loop, while there is no link.  Clears RAM and the machine's state, and
 * then schedules @on_change whenever a flag in the report has changed.
 */
void receiver_reset(QEMUBH *on_change);
void receiver_free(void);

/*
 * Main loop.  Asks the primary never to go on alone unasked.  Each @request has
 * a new number, and 0 withdraws it.  It travels in a heartbeat.
 */
void receiver_ask_consent(Link *link, uint64_t request);

/* Any time. */
ReceiverReport receiver_report(void);

/* For machine_state_run(), once the link is closed. */
const uint8_t *receiver_machine_state(void);

#endif
