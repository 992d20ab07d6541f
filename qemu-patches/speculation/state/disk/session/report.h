/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Tells the operator what is wrong with the journal or with storage. */
#ifndef SPECULATION_STATE_DISK_SESSION_REPORT_H
#define SPECULATION_STATE_DISK_SESSION_REPORT_H

#include "qapi/qapi-types-speculation-disk.h"
#include "speculation/core/journal/store/io.h"

/* Sets @errp from an error of core/ about @journal.  Returns false. */
bool report_journal_error(const char *journal, const GError *error,
                          Error **errp);

/* What to call the file of a @fault that is no disk's. */
const char *report_own_file(const char *journal, const JournalFault *fault);

/* Sets @errp from @fault, which happened to @file.  Returns false. */
bool report_fault(const char *file, const JournalFault *fault, Error **errp);

SpeculationStorageError *report_describe_fault(const char *file,
                                               const JournalFault *fault);

/*
 * Makes the VM wait and sends the event, unless @error is the same as the last.
 * NULL ends the wait.  Takes ownership.  Any thread.
 */
void report_storage_error(SpeculationStorageError *error);

/* A copy of the error that the VM waits for, or NULL. */
SpeculationStorageError *report_current_error(void);

#endif
