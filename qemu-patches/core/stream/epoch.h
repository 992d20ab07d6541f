/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * An epoch on the wire: records of pages and disk writes, and an end record,
 * in payloads that are each compressed alone.  docs/replication.md describes
 * the bytes.  An encoder or receiver belongs to one thread and one link.
 */
#ifndef SPECULATION_CORE_STREAM_EPOCH_H
#define SPECULATION_CORE_STREAM_EPOCH_H

#include "speculation/core/journal/disk-write.h"
#include "speculation/core/stream/page-changes.h"
#include "speculation/core/stream/stream.h"

/* The records of one payload, uncompressed. */
#define EPOCH_MAX_CHUNK (1024 * 1024)

typedef enum EpochRecordType {
    EPOCH_RECORD_PAGE = 1,    /* a delta from zeroes */
    EPOCH_RECORD_PAGE_CHANGE, /* a delta from what the standby has */
    EPOCH_RECORD_DISK,
    EPOCH_RECORD_END,
} EpochRecordType;

typedef enum EpochFlags {
    /* The VM can run from here.  The epochs of a first sync are not whole. */
    EPOCH_WHOLE = 1,
    EPOCH_RAM_HASH = 2,
    EPOCH_DISK_HASH = 4,
    EPOCH_ALL_FLAGS = 7,
} EpochFlags;

typedef struct EpochEnd {
    uint64_t number; /* counts from 1 */
    uint32_t flags;
    uint64_t ram_hash;
    uint64_t disk_hash;
} EpochEnd;

typedef struct EpochEncoder EpochEncoder;

/* @last says that the payload has the end record. */
typedef void EpochEmit(const void *payload, size_t length, bool last,
                       void *opaque);

EpochEncoder *epoch_encoder_new(EpochEmit *emit, void *opaque);
void epoch_encoder_free(EpochEncoder *encoder);

void epoch_put_pages(EpochEncoder *encoder, const PageChanges *changes);
void epoch_put_write(EpochEncoder *encoder, const DiskWrite *write);
void epoch_put_end(EpochEncoder *encoder, const EpochEnd *end);

typedef struct EpochBlock {
    uint8_t *host;
    uint64_t pages;
} EpochBlock;

/* What epochs may touch.  The arrays must outlive the receiver. */
typedef struct EpochTarget {
    const EpochBlock *blocks;
    size_t block_count;
    const uint64_t *disk_sizes;
    size_t disk_count;
    uint64_t max_bytes; /* of the records of one epoch */
} EpochTarget;

typedef struct EpochReceiver EpochReceiver;

EpochReceiver *epoch_receiver_new(const EpochTarget *target);
void epoch_receiver_free(EpochReceiver *receiver);

/*
 * Checks a payload from an untrusted peer and keeps it; the blocks are not
 * touched.  With @last, fills in @end.  After an error, only free the receiver.
 */
bool epoch_receive(EpochReceiver *receiver, const void *payload, size_t length,
                   bool last, EpochEnd *end, GError **error);

/* New contents of pages, kept aside while the blocks must stay as they are. */
typedef GHashTable PageStage;

PageStage *page_stage_new(void);
void page_stage_free(PageStage *stage);

/* Writes them to their blocks, and frees @stage. */
void page_stage_commit(PageStage *stage);

/*
 * Follows the last payload of each epoch, and cannot fail.  Writes the pages to
 * @stage, or to the blocks if that is NULL.  Returns an array of DiskWrite that
 * owns them.
 */
GPtrArray *epoch_apply(EpochReceiver *receiver, PageStage *stage,
                       uint64_t *page_count);

#endif
