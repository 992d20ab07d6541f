/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The state that a journal's front, its syncer and its write-back share. */
#ifndef SPECULATION_CORE_JOURNAL_INTERNAL_H
#define SPECULATION_CORE_JOURNAL_INTERNAL_H

#include "speculation/core/journal/disk-queue.h"
#include "speculation/core/journal/extent-map.h"
#include "speculation/core/journal/journal.h"

#define JOURNAL_MIB (UINT64_C(1) << 20)
#define JOURNAL_MIN_ENTRIES 16384
#define JOURNAL_NEVER INT64_MAX
#define JOURNAL_RETRY_DELAY (500 * G_TIME_SPAN_MILLISECOND)

/*
 * A record that is neither aborted nor retired.  It is first pending, then
 * placed (in the round that is being written), then synced.
 */
typedef struct Entry {
    JournalRecord record;
    uint64_t unit;    /* records from here replay with it, or not at all */
    uint64_t flushes; /* how many the guest had made before it */
    GList link;       /* in Journal.entries */
    unsigned refs;    /* that list, and the round */
    bool placed;      /* stays set once it is synced */
    bool synced;
    uint64_t batch;    /* position of its batch, once placed */
    void *data;        /* until synced: a failed sync means writing it again */
    GArray *displaced; /* Extent: what an abort puts back into the view */
} Entry;

typedef struct DiskWitnesses {
    unsigned count;
    unsigned chosen;    /* so far */
    unsigned late_left; /* to choose before the next write-back */
    JournalWitness now[JOURNAL_WITNESSES];
    /* The offsets that a header may still have. */
    uint64_t before[JOURNAL_WITNESSES];
} DiskWitnesses;

typedef struct DiskState {
    /* The newest entry for each byte that has one. */
    ExtentMap *view;
    /* Counts of writes that went straight to the image. */
    uint64_t direct;
    uint64_t direct_flushing;
    uint64_t direct_flushed;
    unsigned direct_under_way;
    uint64_t failed_flushes;
    DiskWitnesses witnesses; /* only write-back changes them */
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
typedef struct FlushPattern {
    unsigned flushes; /* since the last output */
    unsigned before;  /* the last output */
    unsigned repeats; /* of that number in a row */
} FlushPattern;

typedef struct Worker {
    GCond wake;
    JournalFault fault;
    int64_t retry_at; /* after a fault */
    bool has_thread;
    int64_t since; /* when there was first something to do, or NEVER */
} Worker;

typedef enum FlagState {
    FLAGS_CLEAR,
    FLAGS_MIXED, /* while they change, and after a failure */
    FLAGS_SET,
} FlagState;

/* See through.c. */
typedef struct Through {
    bool asked;
    bool misplaced;
    uint64_t from;    /* output may rely on the ring for entries below this */
    uint64_t reached; /* the highest mark that journal_releasable() has given */
    FlagState flags;
    int64_t flags_idle_since; /* they are no longer needed; or NEVER */
    int64_t check_place_at;
} Through;

/* See lease.c.  Times are monotonic. */
typedef struct Lease {
    bool needed; /* some disk has an inode */
    /* In both copies of the header, and in the one on its way.  0: none. */
    int64_t until;
    int64_t storing_until;
    bool described; /* the header's disks say what @storing_until means */
    /* For how long each kind of writer wants it. */
    int64_t straight_until;
    int64_t write_back_until;
} Lease;

/* See resize.c. */
typedef struct Resize {
    uint64_t capacity; /* the new one, while the ring moves; or 0 */
    bool copied;       /* there is no way back: a header may have it */
    int64_t retry_at;  /* storage has refused the last one; or 0 */
    uint64_t count;
} Resize;

/* See witness-choice.c. */
typedef struct WitnessChoice {
    bool needed;   /* some disk has places for them */
    bool unstored; /* no header has the last ones */
    GList *last;   /* the entry that was considered last, or NULL */
    int64_t not_before;
} WitnessChoice;

struct Journal {
    /* Constant */
    JournalOptions options;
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
    uint64_t durable;  /* with the help of the ring; see journal_releasable() */
    uint64_t recorded; /* the file says: committed below this */
    uint64_t aborted;  /* placed records from here, for the next batch */
    uint64_t retired;  /* entries below this are in the images, and gone */

    uint64_t since_flush; /* bytes written since the last guest flush */

    FlushPattern pattern;

    Through through;
    Lease lease;
    Resize resize;
    WitnessChoice choice;

    DiskQueue *stream; /* for a standby, or NULL */

    /* The ring holds header.tail up to @head, and then the round. */
    JournalHeader header; /* as both copies have it */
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
    uint64_t filled; /* the syncer's own: no hole is before this position */
    uint8_t *buffer; /* the syncer's own: one batch */

    Worker write_back;
    bool copying;            /* it is reading the ring */
    uint64_t begun;          /* it has tried to copy the entries below this */
    uint64_t wanted_retired; /* something waits for the entries below this to
                                retire */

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

/* The position before which no entry needs the ring. */
static inline uint64_t journal_needed_from(Journal *j)
{
    Entry *oldest = journal_oldest(j);

    return oldest && oldest->synced ? oldest->batch : j->head;
}

static inline uint64_t journal_max_entries(uint64_t capacity)
{
    return MAX(capacity / JOURNAL_BLOCK, JOURNAL_MIN_ENTRIES);
}

/* Whether the entries have reached one in @parts of their limit. */
static inline bool journal_has_entries(Journal *j, unsigned parts)
{
    return j->entries.length >= journal_max_entries(j->header.capacity) / parts;
}

static inline bool journal_may_copy(Journal *j, const Entry *entry)
{
    return entry && entry->synced && entry->record.sequence < j->recorded;
}

/* Whether write-back has copied every entry. */
static inline bool journal_is_copied(Journal *j)
{
    Entry *newest = g_queue_peek_tail(&j->entries);

    return !newest || newest->record.sequence < j->new_applied;
}

/* The images have every entry below this. */
static inline uint64_t journal_copied(Journal *j)
{
    return journal_is_copied(j)
               ? UINT64_MAX
               : MAX(j->new_applied, journal_oldest(j)->record.sequence);
}

/* Whether only the end of a speculation can make room in this ring. */
static inline bool journal_is_out_of_room(Journal *j)
{
    Entry *oldest = journal_oldest(j);

    if (!oldest || oldest->record.sequence < journal_committed(j)) {
        return false;
    }
    return journal_has_entries(j, 1) ||
           (j->no_room && journal_needed_from(j) == j->header.tail);
}

/* Whether records are the exception, and should leave the journal soon. */
static inline bool journal_is_transient(Journal *j)
{
    return !j->options.xsync && !j->stream;
}

static inline uint64_t journal_entry_bytes(const Entry *entry)
{
    return JOURNAL_RECORD_HEAD + journal_record_data_bytes(&entry->record);
}

void journal_entry_unref(Entry *entry);

/* worker.c */

/* Has the writes below @mark synced without delay. */
void journal_want(Journal *j, uint64_t mark);

/* Has the entries below @mark synced and written back without delay. */
void journal_want_write_back(Journal *j, uint64_t mark);

/* Notes how a worker's turn ended. */
void journal_end_turn(Journal *j, Worker *worker, const JournalFault *fault);

/*
 * Calls @step whenever the time from @due has come, until journal_stop(). Takes
 * the lock itself, and holds it for @due but not for @step.
 */
void journal_run_worker(Journal *j, Worker *worker, int64_t (*due)(Journal *),
                        void (*step)(Journal *));

/* write-back.c */

/* Wakes write-back if it is due, or has to start its clock. */
void journal_wake_write_back(Journal *j);

/*
 * Each of the following files has a function that says when its work is due,
 * and one that does it.  Those that can fail drop the lock while they wait.
 */

/* through.c */

bool journal_is_through(Journal *j);
/* The mark up to which output may leave. */
uint64_t journal_releasable(Journal *j);
/* What the next header has to say. */
bool journal_wants_drained(Journal *j);
int64_t journal_flags_due(Journal *j);
bool journal_update_flags(Journal *j, JournalFault *fault);
/* Puts a file back that has lost its name.  Drops the lock. */
void journal_check_place(Journal *j);
/* Takes a file that was truncated for lost.  Drops the lock. */
void journal_check_length(Journal *j);

/* lease.c */

/* Each asks for the lease, and returns whether writing may begin now. */
bool journal_lease_straight(Journal *j, uint32_t disk);
bool journal_lease_write_back(Journal *j);
bool journal_lease_allows(Journal *j);
/* Write-back has only its flushes left. */
void journal_lease_flushing(Journal *j);
int64_t journal_lease_due(Journal *j);
/* For j->storing: decides; and later, after the round's flushes, fills in. */
void journal_lease_plan(Journal *j);
void journal_lease_describe(Journal *j); /* needs no lock */

/* resize.c */

bool journal_may_grow(Journal *j);
int64_t journal_resize_due(Journal *j);
void journal_resize(Journal *j, JournalFault *fault);

/* witness-choice.c */

void journal_witness_init(Journal *j);
/* Whether @write touches one, and so has to become a record. */
bool journal_witness_guards(Journal *j, const JournalRequest *write);
int64_t journal_witness_due(Journal *j);
/* @records are in the images.  Drops the lock before it changes anything. */
void journal_witness_follow(Journal *j, const GArray *records);
/* For a header with j->new_applied. */
void journal_witness_describe(Journal *j);

#endif
