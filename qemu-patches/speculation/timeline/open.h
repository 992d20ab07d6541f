/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The one list of open speculations.  Call with the BQL.
 *
 * A speculation is open until its owner has decided it and, where that is
 * required, it has passed.  Output and disk writes wait for the oldest.
 */
#ifndef SPECULATION_TIMELINE_OPEN_H
#define SPECULATION_TIMELINE_OPEN_H

#include "qemu/timer.h"
#include "speculation/timeline/checkpoint.h"

#define SPEC_SLOTS 4

/* Only timeline/ changes it, but for @slots. */
typedef struct Speculation {
    uint64_t id;
    Checkpoint *checkpoint; /* a reference to where it began */
    bool needs_pass;
    bool is_undecided; /* the next four count only while it is */
    SpeculationOwner owner;
    int64_t began_ms;
    int64_t deadline_ms;
    QEMUTimer deadline;
    void *slots[SPEC_SLOTS];
    QTAILQ_ENTRY(Speculation) next;
} Speculation;

/* The oldest comes first. */
extern QTAILQ_HEAD(SpeculationList, Speculation) spec_open;

/*
 * Gives a feature an index into the slots, for what it keeps of each
 * speculation.  @clear gets any that is not NULL when its speculation closes.
 */
int spec_open_add_slot(GDestroyNotify clear);

int spec_open_count(void);

/* NULL unless it is open. */
Speculation *spec_open_lookup(uint64_t id);

/* Fails unless it is undecided too. */
Speculation *spec_open_find(uint64_t id, Error **errp);

/* The id of the newest, or 0. */
uint64_t spec_open_newest_id(void);

/* The lowest id above @id that the VM can still go back to, or 0. */
uint64_t spec_open_id_after(uint64_t id);

/* The oldest one's checkpoint, or NULL.  No rollback undoes what is before. */
Checkpoint *spec_open_oldest_checkpoint(void);

/* The id of the last speculation that has begun, whatever became of it. */
uint64_t spec_open_last_id(void);

/* Whether one waits for its owner, and so may stay open for long. */
bool spec_open_has_undecided(void);

/* Fails if one does.  @action completes the sentence "Cannot ...". */
bool spec_open_check_decided(const char *action, Error **errp);

/* The undecided ones. */
SpeculationOpenInfoList *spec_open_query(void);

/* For explicit.c. */

/* Takes the reference.  The speculation has no owner to wait for. */
Speculation *open_add(Checkpoint *checkpoint);
void open_set_undecided(Speculation *speculation, bool is_undecided);
void open_remove(Speculation *speculation);

#endif
