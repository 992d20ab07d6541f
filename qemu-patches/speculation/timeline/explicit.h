/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The explicit source: speculations that a controller begins and resolves.
 * Call from the main loop itself, as for a pause.  SpeculationInfo and the
 * commands in the schema document the effects.
 */
#ifndef SPECULATION_TIMELINE_EXPLICIT_H
#define SPECULATION_TIMELINE_EXPLICIT_H

#include "qapi/qapi-types-speculation.h"
#include "qemu/notify.h"
#include "speculation/timeline/checkpoint.h"

void spec_explicit_init(void);

/* Whether there is a checkpoint, be it only that of an epoch. */
bool spec_explicit_is_open(void);

/* Whether one waits for its owner, and so may stay open for long. */
bool spec_explicit_is_undecided(void);

/* Fails if so.  @action completes the sentence "Cannot ...". */
bool spec_explicit_check_decided(const char *action, Error **errp);

/* Of the oldest open speculation, or NULL.  All before it is real. */
const Checkpoint *spec_explicit_oldest(void);

/* The lowest id above @id that the VM can still go back to, or 0. */
uint64_t spec_explicit_checkpoint_after(uint64_t id);

/* How much of layer-limit is in use.  From 1 on, the VM waits. */
double spec_explicit_layer_share(void);

bool spec_explicit_can_begin(Error **errp);

/* Returns the id, or 0 on an error. */
uint64_t spec_explicit_begin(int64_t deadline_ms, Error **errp);

void spec_explicit_commit(uint64_t id, Error **errp);
void spec_explicit_fail(uint64_t id, SpeculationInput input, Error **errp);

bool spec_explicit_check_open(uint64_t id, Error **errp);

/* For verification; see verify/epochs.h. */

/* Any but the first can begin in every state of the VM. */
bool spec_explicit_begin_epoch(bool is_first, Error **errp);

/* The epochs up to @id are clean.  Commits those that are decided. */
void spec_explicit_pass(uint64_t id);

/* Goes back to where the oldest epoch began.  There is one. */
void spec_explicit_reject(SpeculationInput input, SpeculationFailReason reason);

/* The epoch at whose end the checkpoint of @id was taken. */
uint64_t spec_explicit_predecessor(uint64_t id);
void spec_explicit_foreach_predecessor(void (*visit)(uint64_t id, void *opaque),
                                       void *opaque);

/* For other owners. */

/* @id is open.  It is the operator's until this is called. */
void spec_explicit_set_owner(uint64_t id, SpeculationOwner owner);

/* Fails if @id is open, and not the operator's to commit. */
bool spec_explicit_check_operators(uint64_t id, Error **errp);

/* The id of the last speculation that has begun, whatever became of it. */
uint64_t spec_explicit_last_id(void);

typedef struct SpecRollback {
    uint64_t id; /* it has failed, and all later ones are undone */
    SpeculationFailReason reason;
} SpecRollback;

/*
 * @notifier gets a SpecRollback at every rollback, whoever has caused it.  The
 * VM is back, and the pause has not ended: it must not begin, commit or fail.
 */
void spec_explicit_add_rollback_notifier(Notifier *notifier);

/* The undecided ones.  The oldest comes first. */
SpeculationOpenInfoList *spec_explicit_list(void);

/* Fills in the members on open speculations and on timing. */
void spec_explicit_query(SpeculationInfo *info);

#endif
