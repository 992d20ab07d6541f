/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The VM's writable disks and their journal: the disk source, and the disk
 * half of a checkpoint.  Main loop, outside coroutines.  Every function works
 * in a VM without writable disks.
 */
#ifndef SPECULATION_STATE_DISK_DISK_H
#define SPECULATION_STATE_DISK_DISK_H

#include "qapi/qapi-types-speculation-disk.h"
#include "qemu/notify.h"

/* Called once spec_config is set, before any disk exists. */
void spec_disk_init(void);

/* Whether the disks allow a speculation now.  The vCPUs may be running. */
bool spec_disk_can_begin(Error **errp);

/* Later writes belong to speculation @id.  The disks are drained. */
void spec_disk_begin(uint64_t id);

/*
 * No speculation up to @id is open any more, so their writes that were not
 * aborted are real.  If any is open, @id + 1 is.  The guest may be running.
 */
void spec_disk_commit(uint64_t id);

/* Undoes every write since spec_disk_begin(@id).  The disks are drained. */
void spec_disk_abort(uint64_t id);

/*
 * Makes the images whole for migration, savevm or loadvm.  No speculation is
 * open; the guest may be running.
 */
bool spec_disk_prepare_migration(Error **errp);

/*
 * Bracket a monitor command that suspends the journal.  It stays suspended in
 * between, also if the command lets the main loop run.
 */
void spec_disk_command_begin(void);
void spec_disk_command_end(void);

/*
 * As spec_disk_suspend(), for a command that leaves what the guest reads from
 * its disks as it is.  So a primary allows it.
 */
bool spec_disk_suspend_unchanged(const char *action, Error **errp);

/* Rises with each command that may have changed a medium. */
uint64_t spec_disk_generation(void);

/*
 * Drains the journal when QEMU exits, after the VM has stopped and before the
 * disks close.  Writes of speculations that are still open are dropped.
 */
void spec_disk_shutdown(void);

/* For speculation-disable, after the drain.  Its data is an Error **. */
void spec_disk_add_disable_notifier(Notifier *notifier);

/* NULL if there is no journal. */
SpeculationJournalInfo *spec_disk_query(void);

#endif
