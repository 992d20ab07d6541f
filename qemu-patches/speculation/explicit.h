/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The explicit source: speculations that a controller begins and resolves.
 * Call from the main loop itself, as for a pause.  SpeculationInfo and the
 * commands in the schema document the effects.
 */
#ifndef SPECULATION_EXPLICIT_H
#define SPECULATION_EXPLICIT_H

#include "qapi/qapi-types-speculation.h"
#include "checkpoint.h"

void spec_explicit_init(void);

bool spec_explicit_is_open(void);

/* Of the oldest open speculation, or NULL.  All before it is real. */
const Checkpoint *spec_explicit_oldest(void);

bool spec_explicit_can_begin(Error **errp);

/* Returns the id, or 0 on an error. */
uint64_t spec_explicit_begin(int64_t deadline_ms, Error **errp);

void spec_explicit_commit(uint64_t id, Error **errp);
void spec_explicit_fail(uint64_t id, SpeculationInput input, Error **errp);

/* Fills in the members on open speculations and on timing. */
void spec_explicit_query(SpeculationInfo *info);

#endif
