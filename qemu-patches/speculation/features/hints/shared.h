/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The guest's memory that the device uses: the shared page, and the flow table.
 * Both are ordinary RAM, so they go back and move together with the sockets and
 * tasks that they describe.  Call with the BQL.
 */
#ifndef SPECULATION_FEATURES_HINTS_SHARED_H
#define SPECULATION_FEATURES_HINTS_SHARED_H

#include "speculation/core/net/hint-table.h"

void shared_init(void);

/* Address 0 is none.  So is one that is invalid; these then return false. */
bool shared_set_page(uint64_t address);
bool shared_set_table(uint64_t address, uint64_t buckets);

bool shared_has_page(void);
const HintTable *shared_table(void);

/* The guest is about to depend on @mark.  Any thread. */
void shared_raise(MarkSource source, uint64_t mark);

/* Returns whether more has committed since the last call. */
bool shared_publish(uint64_t incarnation);

/* The highest marks that the guest can have seen, as it sees them. */
Marks shared_latest(void);

/* The guest comes from elsewhere, where all up to @latest has committed. */
void shared_rebase(Marks latest);

#endif
