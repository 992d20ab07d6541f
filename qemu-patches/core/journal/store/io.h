/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * All that the journal asks of storage: its own file, and the images.  Every
 * call blocks, and returns 0 or a negative errno.
 */
#ifndef SPECULATION_CORE_JOURNAL_STORE_IO_H
#define SPECULATION_CORE_JOURNAL_STORE_IO_H

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct JournalFile JournalFile;

/* Reads may come from many threads at once, beside one that writes. */
struct JournalFile {
    int (*read)(JournalFile *file, void *data, size_t length, uint64_t offset);
    int (*write)(JournalFile *file, const void *data, size_t length,
                 uint64_t offset);
    /* After a failure, no write since the last success may be relied on. */
    int (*sync)(JournalFile *file);
    int (*resize)(JournalFile *file, uint64_t size);
    int64_t (*size)(JournalFile *file);
    /* Optional: skips a hole at @offset.  UINT64_MAX if only holes follow. */
    uint64_t (*next_data)(JournalFile *file, uint64_t offset);
    /* Optional: what is synced in this range is unlikely to be read again. */
    void (*uncache)(JournalFile *file, uint64_t offset, uint64_t length);
    /* Optional: begins to write this range, which shortens the next sync. */
    void (*start_sync)(JournalFile *file, uint64_t offset, uint64_t length);
    /* Optional: frees this range if it can.  It will not be read again. */
    void (*punch)(JournalFile *file, uint64_t offset, uint64_t length);
    /* Optional: by how many bytes it could grow. */
    uint64_t (*room)(JournalFile *file);
    /*
     * Optional, for the one that writes.  If the file has lost its name, gives
     * that to a durable copy and goes on with the copy.
     */
    int (*put_back)(JournalFile *file);
};

/* The first four are stored in records. */
typedef enum JournalAction {
    JOURNAL_WRITE = 1,
    JOURNAL_ZERO = 2,
    JOURNAL_ZERO_UNMAP = 3,
    JOURNAL_DISCARD = 4,
    JOURNAL_READ,
    JOURNAL_FLUSH,
    /* Durably: the image may lack writes, or it no longer does. */
    JOURNAL_FLAG,
    JOURNAL_UNFLAG,
    /* Shortens @length to a part that is all known to be zero (1), or not. */
    JOURNAL_PROBE,
} JournalAction;

typedef struct JournalRequest {
    JournalAction action;
    uint32_t disk;
    uint64_t offset;
    uint64_t length;
    void *data; /* for JOURNAL_WRITE and JOURNAL_READ */
    int result;
} JournalRequest;

typedef struct JournalImages JournalImages;
typedef struct JournalGuard JournalGuard;

/* One who needs the images' old contents.  The first two get the lock. */
struct JournalGuard {
    /* Whether it has to see @write, which then cannot go straight. */
    bool (*covers)(JournalGuard *guard, const JournalRequest *write);
    /*
     * The images have all writes below @sequence, and no other.  Returns the
     * next sequence number at which it has to hear that.
     */
    uint64_t (*reach)(JournalGuard *guard, uint64_t sequence);
    /* @writes, which have no data here, are about to reach @images. */
    int (*save)(JournalGuard *guard, JournalImages *images,
                const JournalRequest *writes, size_t count);
};

struct JournalImages {
    /* Runs the requests in any order, or all at once, and sets each result. */
    void (*run)(JournalImages *images, JournalRequest *requests, size_t count);
    /* For a disk with an inode: its mtime in nanoseconds. */
    int64_t (*written_at)(JournalImages *images, uint32_t disk);
    /* For a disk with a key: encrypts or decrypts data at a ring's position. */
    void (*crypt)(JournalImages *images, uint32_t disk, uint8_t *data,
                  size_t length, uint64_t position);
    JournalGuard *guard; /* or NULL */
};

/* Stands for the journal's own file where a disk is named. */
#define JOURNAL_ITSELF UINT32_MAX
/* And this for the guard's. */
#define JOURNAL_GUARD (UINT32_MAX - 1)

typedef enum JournalOperation {
    JOURNAL_OP_READ,
    JOURNAL_OP_WRITE,
    JOURNAL_OP_FLUSH,
} JournalOperation;

/* What went wrong with storage. */
typedef struct JournalFault {
    int error; /* a positive errno, or 0 if all is well */
    uint32_t disk;
    JournalOperation operation;
    bool permanent; /* data was lost of which there is no copy */
} JournalFault;

/* Fills in @fault if @result is negative.  Returns whether all went well. */
static inline bool journal_check(int result, uint32_t disk,
                                 JournalOperation operation,
                                 JournalFault *fault)
{
    if (result < 0) {
        *fault = (JournalFault){ -result, disk, operation, false };
    }
    return result >= 0;
}

#endif
