/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A journal in use: the ordered writes of all disks of a VM that are not in
 * their images yet.  A write becomes a record in memory at once; the syncer
 * puts records into the ring, and write-back copies the committed and durable
 * ones to the images.
 *
 * Writes are numbered in one sequence.  A disk mark is such a number, and is
 * durable when every write below it is committed and would survive a power
 * cut, or was aborted.  While the journal writes through, that takes the images
 * themselves.
 *
 * Thread-safe.  No function waits for storage unless it says so.
 */
#ifndef SPECULATION_CORE_JOURNAL_JOURNAL_H
#define SPECULATION_CORE_JOURNAL_JOURNAL_H

#include "speculation/core/journal/disk-queue.h"
#include "speculation/core/journal/store/format.h"

typedef struct Journal Journal;

typedef struct JournalCounters {
    uint64_t guest_flushes;
    uint64_t early_flushes;
    uint64_t syncs;
    uint64_t image_flushes;
    uint64_t direct_bytes;
    uint64_t journalled_bytes;
    uint64_t written_back_bytes;
} JournalCounters;

typedef struct JournalOptions {
    JournalFile *file;
    /* Has to bracket each flush with journal_image_flush_begin() and _end(). */
    JournalImages *images;
    bool xsync;
    bool eager;               /* sync after each early flush, asked or not */
    bool may_grow;            /* for a speculation that does not fit */
    bool flushes_write;       /* a flush can change an image's mtime */
    JournalCounters counters; /* to go on from */

    /*
     * The status may have changed, or a write may no longer have to wait.
     * Called from any function here, without the journal's lock.
     */
    void (*changed)(void);

    /*
     * Optional.  The syncer has written @records in @bytes of the ring and
     * synced, or has failed with the errno @error.  Called without the lock.
     */
    void (*synced)(unsigned records, uint64_t bytes, int64_t microseconds,
                   int error);
} JournalOptions;

/*
 * @header is that of a session that has just started, on flushed images without
 * flags.  If it is drained, the journal writes through.
 */
Journal *journal_new(const JournalOptions *options,
                     const JournalHeader *header);

/* The workers have returned.  Writes nothing: end it empty and whole. */
void journal_free(Journal *journal);

typedef struct JournalStatus {
    uint64_t next;      /* sequence number */
    uint64_t durable;   /* mark */
    uint64_t committed; /* mark: no open speculation has a write below it */
    uint64_t size;      /* of the file */
    uint64_t used;      /* bytes of the ring, and those waiting to enter it */
    uint64_t pending;   /* bytes in memory */
    bool empty;         /* the images hold every write */
    bool full;          /* until a speculation commits or fails */
    bool through;       /* it writes through, or is about to */
    bool whole;         /* and the images need no recovery, and say so */
    bool misplaced;     /* the file has lost its name, so it writes through */
    JournalFault fault;
    uint64_t failures; /* attempts that ended in a fault */
    JournalCounters counters;
} JournalStatus;

JournalStatus journal_status(Journal *journal);

/*
 * Writing through is for images that may be used without the journal.  Write-
 * back then starts at once and keeps the order of the guest's flushes, so that
 * a crash leaves what it would leave of ordinary disks.  Nothing is replayed.
 */
void journal_write_through(Journal *journal, bool through);

/*
 * Whether the images have all writes below @mark for good.  If so, their guard
 * has heard of it.  If not, hurries them.
 */
bool journal_reach(Journal *journal, uint64_t mark);

/* Speculations.  No request may be under way at begin and abort. */

void journal_begin(Journal *journal, uint64_t id);
/* Commits the open speculations up to @id. */
void journal_commit(Journal *journal, uint64_t id);
/* Undoes the open speculations from @id on. */
void journal_abort(Journal *journal, uint64_t id);

/* Writes */

typedef enum JournalRoute {
    JOURNAL_ROUTE_IMAGE,  /* write it there, then call journal_wrote_image() */
    JOURNAL_ROUTE_APPEND, /* call journal_append() */
    JOURNAL_ROUTE_WAIT,   /* ask again after a change, which is sure to come */
    JOURNAL_ROUTE_REFUSE, /* it cannot wait, and no more may be kept */
} JournalRoute;

/* Where @write has to go.  Its data is not looked at. */
JournalRoute journal_route(Journal *journal, const JournalRequest *write,
                           bool may_wait);

/* Also after a failure, since part of it may have arrived. */
void journal_wrote_image(Journal *journal, const JournalRequest *write);

/* The most data that one record can hold. */
size_t journal_max_write(Journal *journal);

/* Takes ownership of write->data, which is from g_malloc(). */
void journal_append(Journal *journal, const JournalRequest *write);

/* Reads */

typedef struct JournalPiece {
    uint64_t start;
    uint64_t end;
    bool in_ring; /* journal_read_fetch() has yet to bring it */
    uint64_t sequence;
    uint64_t position;
} JournalPiece;

/* What the journal lays over the image in one range. */
typedef struct JournalRead {
    Journal *journal;
    uint32_t disk;
    uint64_t capacity; /* of the ring, after this many resizes */
    uint64_t resizes;
    uint64_t offset;
    uint8_t *data;  /* for the whole range; only the pieces are filled in */
    GArray *pieces; /* JournalPiece, in order */
    bool needs_fetch;
    /* Encloses all that the pieces leave open.  May be empty. */
    uint64_t image_start;
    uint64_t image_end;
} JournalRead;

/* If not, the image has all of the range. */
bool journal_overlaps(Journal *journal, uint32_t disk, uint64_t offset,
                      uint64_t length);

/* Read the image only afterwards. */
JournalRead *journal_read_new(Journal *journal, uint32_t disk, uint64_t offset,
                              size_t length);

/* Waits for storage.  -EAGAIN: a piece has moved; start over. */
int journal_read_fetch(JournalRead *read);

void journal_read_free(JournalRead *read);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(JournalRead, journal_read_free)

/* Flushes */

/*
 * Counts a guest's flush, and returns the mark that covers it.  Sets
 * @image_suffices if flushing the disk's image would do as well.
 */
uint64_t journal_flush(Journal *journal, bool *image_suffices);

/* The guest is about to hear that its flush is done, durable or not. */
void journal_acknowledge(Journal *journal, uint64_t mark);

/* Something waits for @mark: stop batching. */
void journal_hurry(Journal *journal, uint64_t mark);

/*
 * The VM has produced output, held or not.  A guest that keeps answering after
 * the same number of flushes has its sync started at the last of them.
 */
void journal_note_output(Journal *journal);

/*
 * Bracket every flush of an image, one at a time for each disk.  @reported says
 * that a guest gets the result.  If none does, a failure loses for good what
 * went straight to the image.  Returns false if there was such data; all else
 * is written again.
 */
void journal_image_flush_begin(Journal *journal, uint32_t disk);
bool journal_image_flush_end(Journal *journal, uint32_t disk, int result,
                             bool reported);

/* A request has failed with @result, and no flush will ever succeed again. */
void journal_image_broken(Journal *journal, uint32_t disk, int result);

/*
 * The stream for a standby; see disk-queue.h.  While it is on, every write is
 * journalled, and a discard zeroes.
 */

/* No request may be under way at the start.  The caller owns @queue. */
void journal_stream_start(Journal *journal, DiskQueue *queue);
void journal_stream_stop(Journal *journal);

/* The point in the queue up to which no speculation can take writes back. */
uint64_t journal_stream_committed(Journal *journal);

/* Whether the images have the writes below @mark.  Hurries them. */
bool journal_stream_may_copy(Journal *journal, uint64_t mark);

/* Workers.  Each needs a thread, and returns after journal_stop(). */

void journal_run_syncer(Journal *journal);
void journal_run_write_back(Journal *journal);
void journal_stop(Journal *journal);

/* While set, the workers hold nothing back, and try again without delay. */
void journal_set_draining(Journal *journal, bool draining);

/*
 * One turn of a worker, due or not, for callers that have no threads.  Waits
 * for storage.  Returns whether there was anything to do.
 */
bool journal_sync_step(Journal *journal);
bool journal_write_back_step(Journal *journal);
/* What write-back does between its turns. */
bool journal_witness_step(Journal *journal);
/* What the syncer does when it falls idle. */
void journal_write_receipt(Journal *journal);

#endif
