/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The state that a journal's front, its syncer and its write-back share. */
#ifndef SPECULATION_CORE_JOURNAL_INTERNAL_H
#define SPECULATION_CORE_JOURNAL_INTERNAL_H

#include "disk-queue.h"
#include "extent-map.h"
#include "journal.h"

#define JOURNAL_MIB (UINT64_C(1) << 20)
#define JOURNAL_NEVER INT64_MAX
#define JOURNAL_RETRY_DELAY (500 * G_TIME_SPAN_MILLISECOND)

/*
 * A record that is neither aborted nor retired.  It is first pending, then
 * placed (in the round that is being written), then synced.
 */
typedef struct Entry {
    JournalRecord record;
    uint64_t
        unit;   /* sequence from which it should replay whole or not at all */
    GList link; /* in Journal.entries */
    unsigned refs; /* that list, and the round */
    bool placed;   /* stays set once it is synced */
    bool synced;
    uint64_t batch;    /* position of its batch, once placed */
    void *data;        /* until synced: a failed sync means writing it again */
    GArray *displaced; /* Extent: what an abort puts back into the view */
} Entry;

typedef struct DiskState {
    /* The newest entry for each byte that has one. */
    ExtentMap *view;
    /* Counts of writes that went straight to the image. */
    uint64_t direct;
    uint64_t direct_flushing;
    uint64_t direct_flushed;
    unsigned direct_under_way;
    uint64_t failed_flushes;
} DiskState;

typedef struct Speculation {
    uint64_t id;
    uint64_t first;    /* sequence number */
    uint64_t streamed; /* the end of Journal.stream when it began */
} Speculation;

/* The writes that one sync makes durable.  Repeated as it is until it works. */
typedef struct Round {
    GArray *batches;    /* JournalBatch */
    GPtrArray *entries; /* of all batches, in order */
    bool with_header;
    unsigned header_copy;
    /* What holds once it is synced. */
    uint64_t head;
    uint64_t recorded;
    uint64_t durable;
} Round;

/* How many early flushes the guest makes between one output and the next. */
typedef struct Rhythm {
    unsigned flushes; /* since the last output */
    unsigned before;  /* the last output */
    unsigned repeats; /* of that number in a row */
} Rhythm;

typedef struct Worker {
    GCond wake;
    JournalFault fault;
    int64_t retry_at; /* after a fault */
    int64_t since;    /* when there was first something to do, or NEVER */
} Worker;

struct Journal {
    /* Constant */
    JournalOptions options;
    uint64_t capacity;
    uint64_t max_entries;
    uint64_t sync_bytes; /* this much in memory starts a round */

    GMutex lock; /* for all below; never held during I/O */
    JournalCounters counters;
    DiskState *disks;
    GQueue entries;       /* oldest first */
    GList *first_pending; /* in @entries, or NULL */
    uint64_t memory;      /* bytes of entries that are not synced */
    GArray *open;         /* Speculation, oldest first */
    int64_t last_open;    /* when the last one ended */

    /* Sequence numbers, and marks */
    uint64_t next;
    uint64_t acknowledged; /* the guest believes that this is durable */
    uint64_t wanted;       /* something waits for this */
    uint64_t durable;
    uint64_t recorded; /* the file says: committed below this */
    uint64_t
        aborted; /* placed records from here are dead; not yet in a batch */
    uint64_t retired; /* entries below this are in the images, and gone */

    uint64_t streak; /* bytes written since the last guest flush */

    Rhythm rhythm;

    DiskQueue *stream;     /* for a standby, or NULL */
    uint64_t stream_first; /* sequence number */

    /* The ring holds header.tail up to @head, and then the round. */
    JournalHeader header; /* as both copies have it; its disks are constant */
    uint64_t head;
    bool no_room; /* for the first pending entry */

    /* Write-back asks for these to be stored in the header. */
    uint64_t new_tail;
    uint64_t new_applied;
    JournalHeader storing; /* on its way, while @copies_left */
    unsigned copies_left;

    Worker syncer;
    Round round;
    bool round_open;
    int64_t receipt_at;
    uint64_t
        filled; /* the syncer's own: no hole is left before this position */
    uint8_t *buffer; /* the syncer's own: one batch */

    Worker write_back;
    uint64_t urged; /* something waits for the entries below this to retire */

    JournalFault lost; /* permanent */
    uint64_t failures;
    bool draining;
    bool stopping;
};

/* All of these need the lock. */

static inline Entry *journal_oldest(Journal *j)
{
    return g_queue_peek_head(&j->entries);
}

/* Writes below this sequence number can no longer be aborted. */
static inline uint64_t journal_committed(Journal *j)
{
    return j->open->len ? g_array_index(j->open, Speculation, 0).first
                        : j->next;
}

/* Whether records are the exception, and should leave the journal soon. */
static inline bool journal_is_transient(Journal *j)
{
    return !j->options.xsync && !j->stream;
}

/* The position before which no entry needs the ring. */
static inline uint64_t journal_needed_from(Journal *j)
{
    Entry *oldest = journal_oldest(j);

    return oldest && oldest->synced ? oldest->batch : j->head;
}

static inline uint64_t journal_entry_bytes(const Entry *entry)
{
    return JOURNAL_RECORD_HEAD + journal_record_data_bytes(&entry->record);
}

void journal_entry_unref(Entry *entry);

/* Has the entries below @mark synced and written back without delay. */
void journal_urge_write_back(Journal *j, uint64_t mark);

/* Wakes write-back if it is due, or has to start its clock. */
void journal_wake_write_back(Journal *j);

/* Notes how a worker's turn ended. */
void journal_end_turn(Journal *j, Worker *worker, const JournalFault *fault);

/*
 * Calls @step whenever the time from @due has come, until journal_stop(). Takes
 * the lock itself, and holds it for @due but not for @step.
 */
void journal_run_worker(Journal *j, Worker *worker, int64_t (*due)(Journal *),
                        void (*step)(Journal *));

#endif
