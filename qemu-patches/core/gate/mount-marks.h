/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The marks of the guest's xsync mounts.  Not thread-safe.
 *
 * While the guest has such a mount, one generation is open, and output takes
 * it as its mark.  A generation goes through these states:
 *
 *   open -> closed     the guest is about to sync its mounts
 *        -> reported   that sync has ended, or a reset has lost it
 *        -> committed  so has all that the guest depended on when it reported
 *
 * A rollback takes a generation from reported back to closed.
 */
#ifndef SPECULATION_CORE_GATE_MOUNT_MARKS_H
#define SPECULATION_CORE_GATE_MOUNT_MARKS_H

#include <glib.h>

#include "speculation/core/gate/marks.h"

/* Beyond these, neighbours merge: more waits longer, or counts as lost. */
#define MOUNT_MAX_REPORTS 64
#define MOUNT_MAX_LOSSES 16

/* The generations after @after, up to @last.  Empty if @last is 0. */
typedef struct MountRange {
    uint64_t after;
    uint64_t last;
} MountRange;

/* All zero is a guest that has never had a mount. */
typedef struct MountMarks {
    bool open;
    uint64_t closed;
    uint64_t reported;  /* at most @closed */
    uint64_t committed; /* at most @reported */
    GQueue reports;     /* not committed yet, oldest first */
    MountRange losses[MOUNT_MAX_LOSSES];
    unsigned loss_count;
} MountMarks;

void mount_marks_clear(MountMarks *marks);

/* The mark that output takes now.  It never moves back. */
uint64_t mount_marks_current(const MountMarks *marks);

/* Returns the generation that a sync which begins now will cover. */
uint64_t mount_marks_close(MountMarks *marks);

/*
 * A sync that covers @generation has ended, in a VM that depends on @now.
 * Returns false, and changes nothing, if @generation is not closed.
 */
bool mount_marks_report(MountMarks *marks, uint64_t generation, Marks now);

/* Says whether the guest has mounts.  Unmounting the last has synced it. */
void mount_marks_set_open(MountMarks *marks, bool open, Marks now);

/* The guest has lost its mounts, and what it had not reported. */
void mount_marks_lose(MountMarks *marks, Marks now);

/* Forgets the reports since explicit speculation @id began. */
void mount_marks_roll_back(MountMarks *marks, uint64_t id);

/*
 * The guest is now one that had mounts or not, and that may yet report any
 * generation up to @closed.
 */
void mount_marks_load(MountMarks *marks, bool open, uint64_t closed);

/* Commits the reports that @committed covers.  Its mount mark is ignored. */
void mount_marks_advance(MountMarks *marks, Marks committed);

/* Whether output with this committed mark tells of writes that were lost. */
bool mount_marks_is_lost(const MountMarks *marks, uint64_t mark);

#endif
