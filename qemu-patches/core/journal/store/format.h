/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The bytes of a journal file: two copies of a header, then a ring
 * of batches.  docs/journal.md describes them.
 *
 * A position counts the bytes that were ever put into the ring, so it tells
 * laps apart.  A sequence number orders the writes of all disks.
 */
#ifndef SPECULATION_CORE_JOURNAL_STORE_FORMAT_H
#define SPECULATION_CORE_JOURNAL_STORE_FORMAT_H

#include "speculation/core/journal/store/io.h"

#define JOURNAL_VERSION 2
#define JOURNAL_BLOCK 4096
#define JOURNAL_HEADER_ROOM (128 * 1024)
#define JOURNAL_RING_OFFSET (2 * JOURNAL_HEADER_ROOM)
#define JOURNAL_MIN_CAPACITY (16 * JOURNAL_BLOCK)
#define JOURNAL_MAX_CAPACITY (UINT64_C(1) << 44)
#define JOURNAL_MAX_BATCH (4 * 1024 * 1024)
#define JOURNAL_BATCH_HEAD 64
#define JOURNAL_RECORD_HEAD 32
#define JOURNAL_SESSION_BYTES 16

#define JOURNAL_ERROR journal_error_quark()
GQuark journal_error_quark(void);

/* Each message goes on from "journal 'PATH' ". */
typedef enum JournalError {
    JOURNAL_ERROR_IO,
    JOURNAL_ERROR_MISSING,
    JOURNAL_ERROR_LOCKED,
    JOURNAL_ERROR_BLANK, /* its creation was cut short */
    JOURNAL_ERROR_FOREIGN,
    JOURNAL_ERROR_NEWER,
    JOURNAL_ERROR_DAMAGED,
    JOURNAL_ERROR_MISMATCH,
} JournalError;

typedef enum JournalDiskKind {
    JOURNAL_DISK_FILE,      /* known by its marker */
    JOURNAL_DISK_ADDRESS,   /* known by its location: NBD, a block device */
    JOURNAL_DISK_TEMPORARY, /* gone with the process: never recovered */
} JournalDiskKind;

#define JOURNAL_WITNESSES 48 /* of one disk */
#define JOURNAL_WITNESS_SECTORS 8

/* What a block of an image holds; see witness.h. */
typedef struct JournalWitness {
    uint64_t offset; /* beyond the disk's end if the place is free */
    uint32_t hashes[JOURNAL_WITNESS_SECTORS]; /* 0 if unknown */
} JournalWitness;

typedef struct JournalDisk {
    JournalDiskKind kind;
    uint64_t size;
    uint64_t stamp;     /* see journal_file_stamp() */
    uint64_t key_check; /* 0 unless the data of its records is encrypted */

    /* Unless 0: the file whose mtime tells of another program's writes. */
    uint64_t inode;
    uint64_t written_from;  /* no earlier mtime is the session's */
    uint64_t written_until; /* unless 0, nor is a later one */
    bool has_bit; /* the image has a flag as long as it lacks a record */

    uint32_t witness_count;
    JournalWitness *witnesses;

    char *name;
    char *format;
    char *location;
} JournalDisk;

/* An empty array of JournalDisk that owns their strings. */
GArray *journal_disks_new(void);

typedef struct JournalHeader {
    uint32_t version;    /* as read; it is always written as the newest */
    uint64_t generation; /* the copy with the higher one counts */
    uint8_t session[JOURNAL_SESSION_BYTES];
    uint64_t salt;           /* seeds the checksums of this session's batches */
    uint64_t capacity;       /* of the ring */
    uint64_t usual_capacity; /* to which it returns after it has grown */
    uint64_t tail;           /* position of the first batch that is needed */
    uint64_t synced;    /* the ring is whole at least up to this position */
    uint64_t applied;   /* records below this sequence are in the images */
    uint64_t committed; /* records below this sequence are committed */
    bool drained;       /* the images need nothing from the ring */
    GArray *disks;
} JournalHeader;

static inline JournalDisk *journal_disk(const JournalHeader *header,
                                        uint32_t index)
{
    return &g_array_index(header->disks, JournalDisk, index);
}

/* NULL if it needs more than JOURNAL_HEADER_ROOM. */
GByteArray *journal_header_encode(const JournalHeader *header);

/* On success the caller owns header->disks. */
bool journal_header_decode(const uint8_t *bytes, size_t length,
                           JournalHeader *header, GError **error);

typedef struct JournalRecord {
    uint64_t sequence;
    uint64_t offset;
    uint64_t length;
    uint32_t disk;
    JournalAction action;
    uint64_t position; /* of a write's data; follows from the batch */
} JournalRecord;

static inline uint64_t journal_record_data_bytes(const JournalRecord *record)
{
    return record->action == JOURNAL_WRITE ? record->length : 0;
}

typedef struct JournalBatch {
    uint64_t position;
    uint32_t length; /* unpadded; 0 in a receipt, which ends the ring */
    uint32_t count;  /* of records */
    uint64_t synced; /* the ring was durable up to here before this batch */
    uint64_t committed;
    uint64_t aborted; /* unless 0, undoes earlier records from this sequence */
    uint64_t body_checksum;
} JournalBatch;

static inline uint64_t journal_padded(uint64_t length)
{
    return (length + JOURNAL_BLOCK - 1) / JOURNAL_BLOCK * JOURNAL_BLOCK;
}

/*
 * Each record of a batch is a head and then its data.  Returns the bytes used
 * at @bytes.
 */
size_t journal_record_encode(uint8_t *bytes, const JournalRecord *record,
                             const void *data);
void journal_record_decode(const uint8_t *bytes, JournalRecord *record);

/* Puts head, checksums and padding around the records that @bytes holds. */
void journal_batch_seal(uint8_t *bytes, const JournalBatch *batch,
                        uint64_t salt);

/* Whether @bytes begins with the head of a batch of this session. */
bool journal_batch_decode(const uint8_t *bytes, uint64_t salt,
                          JournalBatch *batch);
bool journal_batch_is_whole(const uint8_t *bytes, const JournalBatch *batch,
                            uint64_t salt);

/* I/O by position, around the end of the ring if need be. */
int journal_ring_read(JournalFile *file, uint64_t capacity, void *data,
                      size_t length, uint64_t position);
int journal_ring_write(JournalFile *file, uint64_t capacity, const void *data,
                       size_t length, uint64_t position);

#endif
