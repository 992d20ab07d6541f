/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The standby's side of replication.  Call from the main loop itself. */
#ifndef SPECULATION_FEATURES_REPLICA_STANDBY_STANDBY_H
#define SPECULATION_FEATURES_REPLICA_STANDBY_STANDBY_H

#include "qapi/qapi-types-speculation-replica.h"

void standby_init(void);

/* speculation-standby and speculation-takeover in the schema say what for. */
void standby_start(const SpeculationStandbyOptions *options, Error **errp);

typedef struct TakeoverTerms {
    bool only_in_session;   /* not after a goodbye from one that goes on */
    bool only_with_consent; /* from standby_await_consent(), or it has ended */
} TakeoverTerms;

/* Asks a primary that has a link.  standby_take_over() must follow. */
void coroutine_fn standby_await_consent(void);
void standby_take_over(const TakeoverTerms *terms, Error **errp);

/* A primary that goes on alone need not wait until we have heard of it. */
void coroutine_fn standby_await_goodbye(void);

void standby_shutdown(void);

#endif
