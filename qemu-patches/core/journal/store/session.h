/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The life of a journal file.  A session is one use of it, with one set of
 * disks; between sessions it is drained.  Each step here may be cut short at
 * any point and run again.
 */
#ifndef SPECULATION_CORE_JOURNAL_STORE_SESSION_H
#define SPECULATION_CORE_JOURNAL_STORE_SESSION_H

#include "speculation/core/journal/store/scan.h"

/* How far ahead a header allows writes to the images; see ../lease.c. */
#define JOURNAL_LEASE (4 * G_TIME_SPAN_SECOND)
#define JOURNAL_LEASE_RENEW_BEFORE (3 * G_TIME_SPAN_SECOND)

static inline uint64_t journal_capacity_of(uint64_t size)
{
    return (size - JOURNAL_RING_OFFSET) / JOURNAL_BLOCK * JOURNAL_BLOCK;
}

/* Turns a blank file into a drained journal of about @size bytes. */
bool journal_create(JournalFile *file, uint64_t size, JournalFault *fault);

/*
 * Starts a session in the drained journal of @scan.  @header brings the
 * disks, a random session and salt, and the first sequence number in both
 * @applied and @committed; and @drained if the session starts by writing
 * through.  The rest is filled in.
 */
bool journal_start_session(JournalFile *file, JournalScan *scan,
                           JournalHeader *header, JournalFault *fault);

/*
 * Makes @header the next generation in both copies, one after the other.  Only
 * then may anything rely on it: either copy alone has to be right.
 */
bool journal_store_header(JournalFile *file, JournalHeader *header,
                          JournalFault *fault);

/*
 * Copies the ring's bytes between two positions to where they belong in a ring
 * of @capacity.  Does not sync.
 */
bool journal_copy_ring(JournalFile *file, const JournalHeader *header,
                       uint64_t capacity, uint64_t start, uint64_t end,
                       JournalFault *fault);

/*
 * Notes in @header the latest mtime of a disk that can be our own: its present
 * one or, with @writes, that at the end of a lease that starts now.
 */
void journal_note_mtime(JournalHeader *header, JournalImages *images,
                        uint32_t index, bool writes);

/* Writes one copy, and syncs. */
bool journal_store_copy(JournalFile *file, const JournalHeader *header,
                        unsigned copy, JournalFault *fault);

/* Writes one copy, and does not sync. */
bool journal_write_header(JournalFile *file, const JournalHeader *header,
                          unsigned copy, JournalFault *fault);

bool journal_sync_file(JournalFile *file, JournalFault *fault);

#endif
