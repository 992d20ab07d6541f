/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The explicit source: it begins, commits and fails speculations.  Call from
 * the main loop itself, as for a pause.  SpeculationInfo and the commands in
 * the schema document the effects.
 */
#ifndef SPECULATION_TIMELINE_EXPLICIT_H
#define SPECULATION_TIMELINE_EXPLICIT_H

#include "speculation/timeline/open.h"

void spec_explicit_init(void);

/* How much of layer-limit is in use.  From 1 on, the VM waits. */
double spec_explicit_layer_share(void);

bool spec_explicit_can_begin(Error **errp);

/* Returns the id, or 0 on an error. */
uint64_t spec_explicit_begin(SpeculationOwner owner, int64_t deadline_ms,
                             Error **errp);

void spec_explicit_commit(uint64_t id, Error **errp);
void spec_explicit_fail(uint64_t id, SpeculationInput input, Error **errp);

/* Fails @speculation, be it decided or not. */
void spec_explicit_roll_back(Speculation *speculation, SpeculationInput input,
                             SpeculationFailReason reason);

/*
 * For one who will put another state in the place of an undecided @speculation.
 * Rolls it back, but leaves it open and the devices reset.  The vCPUs must
 * wait. Returns false if the checkpoint could not be kept, and it has just
 * failed.
 */
bool spec_explicit_clear(Speculation *speculation, SpeculationInput input);

/* Call after checkpoint_end_reading(). */
void spec_explicit_notify_ram(void);

/*
 * For one who checks all that the VM does.  While @required, each speculation
 * that opens must also pass, and a rollback opens a new one at its checkpoint.
 */
void spec_explicit_require_pass(bool required);

/*
 * Begins a speculation that has no owner, and only needs to pass.  Any but the
 * first can begin in every state of the VM.
 */
bool spec_explicit_cut(bool is_first, Error **errp);

/* Those up to @id have passed.  Commits the ones that are decided. */
void spec_explicit_pass(uint64_t id);

/* Fills in the members on open speculations and on timing. */
void spec_explicit_query(SpeculationInfo *info);

#endif
