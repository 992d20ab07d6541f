/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Copies records from the ring to the images, for write-back and recovery. */
#ifndef SPECULATION_CORE_JOURNAL_APPLY_H
#define SPECULATION_CORE_JOURNAL_APPLY_H

#include "journal-format.h"

/*
 * Brings the images to the state after @records, an ordered array of
 * JournalRecord, and flushes them.  Each byte is written once, in the order of
 * the disk, and neighbours share a request.  It can be repeated after a failure
 * or a cut.  Adds the bytes of data that it wrote to @written.
 */
bool journal_apply(JournalFile *file, const JournalHeader *header,
                   JournalImages *images, const GArray *records,
                   uint64_t *written, JournalFault *fault);

/* Runs @requests, and describes the first that failed in @fault. */
bool journal_run_requests(JournalImages *images, JournalRequest *requests,
                          size_t count, JournalFault *fault);

#endif
