/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The reader: finds what a journal file holds.  It trusts none of its bytes. */
#ifndef SPECULATION_CORE_JOURNAL_STORE_SCAN_H
#define SPECULATION_CORE_JOURNAL_STORE_SCAN_H

#include "speculation/core/journal/store/format.h"

typedef struct JournalScan {
    JournalHeader header;
    unsigned header_copy; /* the one that counts */
    bool headers_agree;

    /* JournalRecord, in order: committed, and not known to be in the images */
    GArray *records;
    uint64_t uncommitted; /* records that never replay */

    uint64_t head;   /* position after the last whole batch */
    uint64_t synced; /* up to here the ring is known to have been durable */
    bool torn;       /* part of an unfinished sync follows @head */
} JournalScan;

/* Never writes.  A torn tail is no error; damage to synced data is. */
JournalScan *journal_scan(JournalFile *file, GError **error);
void journal_scan_free(JournalScan *scan);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(JournalScan, journal_scan_free)

/* How many of scan->records are for @disk. */
uint64_t journal_scan_count(const JournalScan *scan, uint32_t disk);

#endif
