/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Copies records from the ring to the images, for write-back and recovery. */
#ifndef SPECULATION_CORE_JOURNAL_STORE_APPLY_H
#define SPECULATION_CORE_JOURNAL_STORE_APPLY_H

#include "speculation/core/journal/store/format.h"

/* Asked before each few MiB go to the images.  A refusal need be no fault. */
typedef struct JournalPermit JournalPermit;
struct JournalPermit {
    bool (*ask)(JournalPermit *permit, JournalFault *fault);
};

/*
 * Brings the images to the state after @records, an ordered array of
 * JournalRecord.  Each byte is written once, in the order of
 * the disk, and neighbours share a request.  It can be repeated after a failure
 * or a cut.  Adds the bytes of data that it wrote to @written.
 */
bool journal_apply_writes(JournalFile *file, const JournalHeader *header,
                          JournalImages *images, const GArray *records,
                          JournalPermit *permit, uint64_t *written,
                          JournalFault *fault);

/* Flushes the images that @records are for. */
bool journal_apply_flushes(const JournalHeader *header, JournalImages *images,
                           const GArray *records, JournalFault *fault);

/* Encrypts or decrypts data at @position, if @disk has a key. */
static inline void journal_crypt(const JournalHeader *header,
                                 JournalImages *images, uint32_t disk,
                                 uint8_t *data, size_t length,
                                 uint64_t position)
{
    if (journal_disk(header, disk)->key_check) {
        images->crypt(images, disk, data, length, position);
    }
}

/* Runs @requests, and describes the first that failed in @fault. */
bool journal_run_requests(JournalImages *images, JournalRequest *requests,
                          size_t count, JournalFault *fault);

#endif
