/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Write-back: copies committed and durable entries to the images, flushes
 * those, has the syncer move the header past the entries, and only then
 * retires them.  Until then a replay would repeat them, so they stay in the
 * view and keep later writes from going straight to the image.
 */
#include <errno.h>

#include "speculation/core/journal/store/apply.h"
#include "speculation/core/journal/internal.h"

/* Waiting lets overwrites merge and image flushes be shared. */
#define MERGE_DELAY (5 * G_TIME_SPAN_SECOND)
#define TRANSIENT_DELAY (100 * G_TIME_SPAN_MILLISECOND)
#define START_BYTES (64 * JOURNAL_MIB)

#define UNCACHE_BYTES (4 * JOURNAL_MIB)
#define TURN_BYTES (256 * JOURNAL_MIB)
#define TURN_ENTRIES 65536
#define TURN_PARTS 64
/* Guest requests and checkpoints get the lock after this many entries. */
#define LOCKED_ENTRIES 128

/* Whether the header is still to be told of the last turn. */
static bool write_back_is_waiting(Journal *j)
{
    return j->new_applied != j->header.applied || j->new_tail != j->header.tail;
}

static bool write_back_has_work(Journal *j)
{
    return !write_back_is_waiting(j) && !j->resize.capacity &&
           (j->retired != j->header.applied ||
            journal_may_copy(j, journal_oldest(j)) ||
            journal_needed_from(j) != j->header.tail);
}

static void write_back_let_others_in(Journal *j, unsigned done)
{
    if (done % LOCKED_ENTRIES == 0) {
        g_mutex_unlock(&j->lock);
        g_thread_yield();
        g_mutex_lock(&j->lock);
    }
}

static void write_back_retire_oldest(Journal *j)
{
    Entry *entry = g_queue_pop_head_link(&j->entries)->data;
    const JournalRecord *record = &entry->record;
    ExtentMap *view = j->disks[record->disk].view;
    uint64_t at = record->offset, end = at + record->length;
    const Extent *extent;

    while ((extent = extent_map_first(view, at, end))) {
        at = extent->end;
        if (extent->sequence == record->sequence) {
            extent_map_clear(view, extent->start, extent->end, NULL);
        }
    }
    j->retired = record->sequence + 1;
    journal_entry_unref(entry);
}

static void write_back_retire(Journal *j)
{
    for (unsigned done = 1; j->retired != j->header.applied; done++) {
        write_back_retire_oldest(j);
        write_back_let_others_in(j, done);
    }
    /* A commit that has no room, a flag or a resize may have waited for it. */
    g_cond_signal(&j->syncer.wake);
}

/* Whether a crash must not leave any of @next without all of @last. */
static bool write_back_is_barrier(Journal *j, const Entry *last,
                                  const Entry *next)
{
    return journal_is_through(j) && next->record.sequence >= j->through.from &&
           next->flushes != last->flushes;
}

/* The images have all below @sequence.  Returns where write-back must stop. */
static uint64_t write_back_tell_guard(Journal *j, uint64_t sequence)
{
    JournalGuard *guard = j->options.images->guard;

    return guard ? guard->reach(guard, sequence) : UINT64_MAX;
}

bool journal_reach(Journal *j, uint64_t mark)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);
    uint64_t copied = journal_copied(j);

    write_back_tell_guard(j, MIN(copied, j->next));
    if (copied < mark || j->durable < mark) {
        journal_want_write_back(j, mark);
        return false;
    }
    return true;
}

/*
 * Takes the entries from @next on that can be written in any order, and returns
 * the last.  Committed ones leave the list only here, so it may drop the lock.
 */
static GList *write_back_collect(Journal *j, GList *next, GArray *records)
{
    uint64_t stop =
        write_back_tell_guard(j, ((Entry *)next->data)->record.sequence);
    uint64_t bytes = 0;
    GList *last;

    /* The guard may want to stop anywhere in what commits meanwhile. */
    stop = MIN(stop, j->recorded);

    do {
        Entry *entry = next->data;

        g_array_append_val(records, entry->record);
        bytes += journal_entry_bytes(entry);
        write_back_let_others_in(j, records->len);
        last = next;
        next = last->next;
    } while (next && journal_may_copy(j, next->data) && bytes < TURN_BYTES &&
             records->len < TURN_ENTRIES &&
             ((Entry *)next->data)->record.sequence < stop &&
             !write_back_is_barrier(j, last->data, next->data));
    return last;
}

typedef struct Permit {
    JournalPermit permit;
    Journal *journal;
} Permit;

/* Waits for the lease, if a syncer is there to renew it. */
static bool write_back_ask(JournalPermit *permit, JournalFault *fault)
{
    Journal *j = ((Permit *)permit)->journal;
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    journal_check_length(j);
    while (!journal_lease_allows(j) && j->syncer.has_thread && !j->stopping &&
           !j->lost.error) {
        g_cond_wait(&j->write_back.wake, &j->lock);
    }
    return journal_lease_allows(j) && !j->lost.error;
}

/* Bulk writes would otherwise fill the host's page cache a second time. */
static void write_back_uncache(JournalFile *file, uint64_t capacity,
                               const GArray *records)
{
    uint64_t start = g_array_index(records, JournalRecord, 0).position;
    uint64_t end =
        g_array_index(records, JournalRecord, records->len - 1).position;

    while (file->uncache && end - start >= UNCACHE_BYTES) {
        uint64_t length = MIN(end - start, capacity - start % capacity);

        file->uncache(file, JOURNAL_RING_OFFSET + start % capacity, length);
        start += length;
    }
}

/* Drops the lock while it waits. */
static bool write_back_copy(Journal *j, GArray *records, JournalFault *fault)
{
    JournalHeader header = j->header;
    g_autofree uint64_t *failed = g_new(uint64_t, header.disks->len);
    Permit permit = { { write_back_ask }, j };
    uint64_t written = 0;
    bool ok;

    for (unsigned disk = 0; disk < header.disks->len; disk++) {
        failed[disk] = j->disks[disk].failed_flushes;
    }
    g_mutex_unlock(&j->lock);
    ok = journal_apply_writes(j->options.file, &header, j->options.images,
                              records, &permit.permit, &written, fault);
    write_back_uncache(j->options.file, header.capacity, records);
    g_mutex_lock(&j->lock);
    j->counters.written_back_bytes += written;
    journal_lease_flushing(j);
    g_mutex_unlock(&j->lock);
    ok =
        ok && journal_apply_flushes(&header, j->options.images, records, fault);
    g_mutex_lock(&j->lock);

    /* Someone else's flush may have lost our writes, and taken the error. */
    for (unsigned disk = 0; ok && disk < header.disks->len; disk++) {
        if (failed[disk] != j->disks[disk].failed_flushes) {
            ok = journal_check(-EIO, disk, JOURNAL_OP_FLUSH, fault);
        }
    }
    return ok;
}

/* Returns the entry behind a barrier if the turn can go on there, or NULL. */
static GList *write_back_part(Journal *j, GList *first, JournalFault *fault)
{
    g_autoptr(GArray) records =
        g_array_new(FALSE, FALSE, sizeof(JournalRecord));
    GList *last = write_back_collect(j, first, records);
    Entry *next;

    j->begun = MAX(j->begun, ((Entry *)last->data)->record.sequence + 1);
    if (!write_back_copy(j, records, fault)) {
        return NULL;
    }
    journal_witness_follow(j, records);
    next = last->next ? last->next->data : NULL;
    j->new_tail = next && next->synced ? next->batch : j->head;
    j->new_applied = ((Entry *)last->data)->record.sequence + 1;
    return journal_may_copy(j, next) &&
                   write_back_is_barrier(j, last->data, next)
               ? last->next
               : NULL;
}

static void write_back_advance(Journal *j, JournalFault *fault)
{
    GList *next = j->entries.head;

    j->write_back.since = JOURNAL_NEVER;
    if (!journal_may_copy(j, journal_oldest(j))) {
        /* Aborted records alone were in the way. */
        j->new_tail = journal_needed_from(j);
    } else if (journal_lease_write_back(j)) {
        j->copying = true;
        for (unsigned left = TURN_PARTS; next && left; left--) {
            next = journal_lease_write_back(j) ? write_back_part(j, next, fault)
                                               : NULL;
        }
        j->copying = false;
        /* After a fault it stays wanted, so that the next try need not wait. */
        j->lease.write_back_until = fault->error ? JOURNAL_NEVER : 0;
    }
    g_cond_signal(&j->syncer.wake);
}

bool journal_write_back_step(Journal *j)
{
    JournalFault fault = { 0 };
    bool worked;

    g_mutex_lock(&j->lock);
    worked = !j->lost.error && write_back_has_work(j);
    if (worked && j->retired != j->header.applied) {
        write_back_retire(j);
    } else if (worked) {
        write_back_advance(j, &fault);
    }
    journal_end_turn(j, &j->write_back, &fault);
    g_mutex_unlock(&j->lock);

    j->options.changed();
    return worked;
}

static int64_t write_back_due(Journal *j)
{
    Worker *worker = &j->write_back;
    Entry *oldest = journal_oldest(j);
    uint64_t start_bytes = MIN(j->header.capacity / 4, START_BYTES);

    if (!write_back_has_work(j)) {
        worker->since = JOURNAL_NEVER;
        return JOURNAL_NEVER;
    }
    if (j->lease.write_back_until) {
        return journal_lease_allows(j) ? 0 : JOURNAL_NEVER;
    }
    if (j->retired != j->header.applied || j->draining || j->no_room ||
        journal_is_through(j) ||
        (oldest && oldest->record.sequence < j->wanted_retired) ||
        j->head - j->header.tail >= start_bytes || journal_has_entries(j, 4)) {
        return 0;
    }
    if (worker->since == JOURNAL_NEVER) {
        worker->since = g_get_monotonic_time();
    }
    return worker->since +
           (journal_is_transient(j) ? TRANSIENT_DELAY : MERGE_DELAY);
}

void journal_wake_write_back(Journal *j)
{
    bool clock_ran = j->write_back.since != JOURNAL_NEVER;
    int64_t due = write_back_due(j);

    if (!due || (!clock_ran && due != JOURNAL_NEVER) ||
        !journal_witness_due(j)) {
        g_cond_signal(&j->write_back.wake);
    }
}

static int64_t write_back_turn_due(Journal *j)
{
    int64_t step = write_back_due(j), witness = journal_witness_due(j);

    return MIN(step, witness);
}

static void write_back_turn(Journal *j)
{
    bool witness;

    g_mutex_lock(&j->lock);
    witness = !journal_witness_due(j);
    g_mutex_unlock(&j->lock);
    if (witness) {
        journal_witness_step(j);
    } else {
        journal_write_back_step(j);
    }
}

void journal_run_write_back(Journal *j)
{
    journal_run_worker(j, &j->write_back, write_back_turn_due, write_back_turn);
}
