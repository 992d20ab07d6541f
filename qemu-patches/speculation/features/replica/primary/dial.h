/* SPDX-License-Identifier: GPL-2.0-or-later */
/* How a primary reaches its standby, as often as it has to.  Main loop. */
#ifndef SPECULATION_FEATURES_REPLICA_PRIMARY_DIAL_H
#define SPECULATION_FEATURES_REPLICA_PRIMARY_DIAL_H

#include "qapi/qapi-types-speculation-replica.h"
#include "speculation/features/replica/link/transport.h"

/* Keeps the address and credentials.  Returns the address as a URI. */
char *dial_configure(const SpeculationReplicateOptions *options, Error **errp);
void dial_forget(void);

/* @done is not called after a cancel. */
void dial_start(TransportDone *done);
void dial_cancel(void);

#endif
