/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The syncer: the only writer of a journal file in use.  It works in rounds:
 *
 *   1. plan: put all pending entries that fit into batches;
 *   2. flush the images that took writes straight, so that no batch can be
 *      found after a cut without the writes that came before it;
 *   3. flag the images, if they are about to lack committed writes;
 *   4. write the batches, and one copy of the header if that has changed;
 *   5. sync, and see that the file still has its name.
 *
 * The guest fills the next round meanwhile.  A round that failed is written
 * again, byte for byte, before the sync is tried again.
 */
#include "speculation/core/journal/store/apply.h"
#include "speculation/core/journal/internal.h"
#include "speculation/core/journal/store/session.h"

/* With the time that a round takes, this keeps the promise of 5 s. */
#define SYNC_DELAY (4 * G_TIME_SPAN_SECOND)
#define RECEIPT_DELAY (20 * G_TIME_SPAN_MILLISECOND)
#define FILL_BYTES JOURNAL_MIB
#define FILL_FOR_ROUNDS_BELOW (FILL_BYTES / 16)

static uint64_t sync_room(Journal *j, uint64_t position)
{
    return j->header.tail + j->header.capacity - position;
}

static uint64_t sync_first_pending(Journal *j)
{
    return j->first_pending ? ((Entry *)j->first_pending->data)->record.sequence
                            : j->next;
}

/*
 * How far the file may call the placed entries committed.  A speculation
 * replays whole or not at all, unless the ring cannot hold it.
 */
static uint64_t sync_commit_point(Journal *j)
{
    uint64_t point;

    if (!j->first_pending) {
        return journal_committed(j);
    }
    point = MAX(((Entry *)j->first_pending->data)->unit, j->recorded);
    if (journal_oldest(j)->record.sequence >= point &&
        journal_needed_from(j) == j->header.tail) {
        return journal_committed(j);
    }
    return MIN(point, journal_committed(j));
}

/* The mark that is durable once all placed entries are. */
static uint64_t sync_reachable(Journal *j)
{
    return MIN(sync_commit_point(j), sync_first_pending(j));
}

static bool sync_can_place(Journal *j)
{
    return j->first_pending && !j->no_room;
}

static bool sync_header_is_stale(Journal *j)
{
    return j->copies_left || j->new_tail != j->header.tail ||
           j->new_applied != j->header.applied || j->choice.unstored ||
           journal_wants_drained(j) != j->header.drained ||
           journal_lease_due(j) <= g_get_monotonic_time();
}

static bool sync_has_work(Journal *j)
{
    return j->round_open || sync_can_place(j) || sync_header_is_stale(j) ||
           j->durable < sync_reachable(j) ||
           journal_flags_due(j) <= g_get_monotonic_time();
}

/* Whether a record in the ring is committed, and the file does not say so. */
static bool sync_commit_is_unrecorded(Journal *j)
{
    GList *last = j->first_pending ? j->first_pending->prev : j->entries.tail;

    return last && ((Entry *)last->data)->record.sequence >= j->recorded &&
           sync_commit_point(j) > j->recorded;
}

/* Whether the batch holds an entry, or was wanted empty. */
static bool sync_plan_batch(Journal *j, bool even_if_empty)
{
    Round *round = &j->round;
    uint64_t room = MIN(sync_room(j, round->head), JOURNAL_MAX_BATCH);
    JournalBatch batch = {
        .position = round->head,
        .length = JOURNAL_BATCH_HEAD,
        .synced = j->head,
        .committed = j->recorded,
        .aborted = j->aborted,
    };

    for (; j->first_pending; j->first_pending = j->first_pending->next) {
        Entry *entry = j->first_pending->data;

        if (batch.length + journal_entry_bytes(entry) > room) {
            break;
        }
        entry->refs++;
        entry->placed = true;
        entry->batch = batch.position;
        entry->record.position =
            batch.position + batch.length + JOURNAL_RECORD_HEAD;
        g_ptr_array_add(round->entries, entry);
        batch.length += journal_entry_bytes(entry);
        batch.count++;
    }
    if (!room || (!batch.count && !even_if_empty)) {
        return false;
    }

    g_array_append_val(round->batches, batch);
    round->head += journal_padded(batch.length);
    j->aborted = 0;
    return true;
}

static void sync_start_header(Journal *j, uint64_t committed)
{
    j->storing = j->header;
    j->storing.generation++;
    j->storing.tail = j->new_tail;
    j->storing.applied = j->new_applied;
    j->storing.synced = j->head;
    j->storing.committed = committed;
    j->storing.drained = journal_wants_drained(j);
    j->copies_left = 2;
    journal_lease_plan(j);
    journal_witness_describe(j);
}

static void sync_plan(Journal *j)
{
    Round *round = &j->round;
    GArray *batches = round->batches;
    bool unrecorded;

    round->head = j->head;
    round->recorded = j->recorded;
    while (sync_plan_batch(j, false)) {
    }
    j->no_room = j->first_pending != NULL;
    round->durable = sync_reachable(j);

    /* Only the last batch commits, so that a cut round counts for nothing. */
    unrecorded = sync_commit_is_unrecorded(j);
    if (unrecorded && (batches->len || sync_plan_batch(j, true))) {
        round->recorded = sync_commit_point(j);
        g_array_index(batches, JournalBatch, batches->len - 1).committed =
            round->recorded;
        unrecorded = false;
    }

    if (unrecorded) {
        /*
         * The ring is full, and only this commit can empty it.  The header
         * carries it instead, short of any abort that no batch has told yet.
         */
        if (!j->copies_left) {
            sync_start_header(
                j, MIN(sync_commit_point(j), j->aborted ?: UINT64_MAX));
        }
        if (j->copies_left == 1) {
            round->recorded = MAX(j->recorded, j->storing.committed);
        }
        round->durable = MIN(round->durable, round->recorded);
    } else if (!j->copies_left && sync_header_is_stale(j)) {
        sync_start_header(j, j->recorded);
    }
    round->with_header = j->copies_left;
    round->header_copy = j->copies_left == 1;

    j->round_open = true;
    j->syncer.since = JOURNAL_NEVER;
}

/* Drops the lock while it waits. */
static bool sync_flush_images(Journal *j, JournalFault *fault)
{
    g_autofree JournalRequest *flushes =
        g_new(JournalRequest, j->header.disks->len);
    size_t count = 0;
    bool ok;

    for (unsigned disk = 0; disk < j->header.disks->len; disk++) {
        if (j->disks[disk].direct != j->disks[disk].direct_flushed) {
            flushes[count++] =
                (JournalRequest){ .action = JOURNAL_FLUSH, .disk = disk };
        }
    }
    if (!count) {
        return true;
    }
    g_mutex_unlock(&j->lock);
    ok = journal_run_requests(j->options.images, flushes, count, fault);
    g_mutex_lock(&j->lock);
    return ok;
}

static bool sync_write_batch(Journal *j, const JournalBatch *batch,
                             JournalFault *fault)
{
    size_t length = journal_padded(MAX(batch->length, JOURNAL_BATCH_HEAD));

    journal_batch_seal(j->buffer, batch, j->header.salt);
    return journal_check(journal_ring_write(j->options.file, j->header.capacity,
                                            j->buffer, length, batch->position),
                         JOURNAL_ITSELF, JOURNAL_OP_WRITE, fault);
}

/*
 * Syncing a block that was a hole makes the host's file system commit its own
 * journal too.  So in the first lap, small rounds pay that once for many.
 */
static void sync_fill_ahead(Journal *j)
{
    JournalFile *file = j->options.file;
    uint64_t start = j->round.head, offset = JOURNAL_RING_OFFSET + start;
    size_t length;

    if (!file->next_data || start >= j->header.capacity || start < j->filled ||
        start - j->head >= FILL_FOR_ROUNDS_BELOW) {
        return;
    }
    length = MIN(j->header.capacity - start, FILL_BYTES);
    j->filled = start + length;
    /* The first block may hold a receipt of an earlier session. */
    if (file->next_data(file, offset + JOURNAL_BLOCK) >= offset + length) {
        memset(j->buffer, 0, length);
        /* Nothing depends on it. */
        file->write(file, j->buffer, length, offset);
    }
}

/* Needs no lock: only the syncer changes what it reads. */
static bool sync_write_round(Journal *j, JournalFault *fault)
{
    Round *round = &j->round;
    unsigned next = 0;

    for (unsigned i = 0; i < round->batches->len; i++) {
        JournalBatch *batch = &g_array_index(round->batches, JournalBatch, i);
        uint8_t *at = j->buffer + JOURNAL_BATCH_HEAD;

        for (unsigned left = batch->count; left; left--) {
            Entry *entry = round->entries->pdata[next++];
            const JournalRecord *record = &entry->record;
            size_t length = journal_record_encode(at, record, entry->data);

            journal_crypt(&j->header, j->options.images, record->disk,
                          at + JOURNAL_RECORD_HEAD,
                          length - JOURNAL_RECORD_HEAD, record->position);
            at += length;
        }
        if (!sync_write_batch(j, batch, fault)) {
            return false;
        }
    }
    if (round->with_header) {
        journal_lease_describe(j);
        if (!journal_write_header(j->options.file, &j->storing,
                                  round->header_copy, fault)) {
            return false;
        }
    }
    if (round->batches->len) {
        sync_fill_ahead(j);
    }
    return journal_sync_file(j->options.file, fault);
}

static bool sync_write_and_report(Journal *j, JournalFault *fault)
{
    int64_t start = g_get_monotonic_time();
    bool ok = sync_write_round(j, fault);

    if (j->options.synced) {
        j->options.synced(j->round.entries->len, j->round.head - j->head,
                          g_get_monotonic_time() - start, fault->error);
    }
    return ok;
}

/* Moves the entries' data to @garbage, to be freed without the lock. */
static void sync_complete(Journal *j, GPtrArray *garbage)
{
    Round *round = &j->round;

    for (unsigned i = 0; i < round->entries->len; i++) {
        Entry *entry = round->entries->pdata[i];

        entry->synced = true;
        j->memory -= journal_entry_bytes(entry);
        g_ptr_array_add(garbage, g_steal_pointer(&entry->data));
    }
    if (round->with_header && !--j->copies_left) {
        j->no_room &= j->storing.tail == j->header.tail;
        j->header.generation = j->storing.generation;
        j->header.tail = j->storing.tail;
        j->header.applied = j->storing.applied;
        j->header.drained = j->storing.drained;
        j->lease.until = j->lease.storing_until;
    }
    if (round->batches->len) {
        j->receipt_at = g_get_monotonic_time() + RECEIPT_DELAY;
    }
    j->head = round->head;
    j->recorded = round->recorded;
    j->durable = MAX(j->durable, round->durable);

    g_ptr_array_set_size(round->entries, 0);
    g_array_set_size(round->batches, 0);
    j->round_open = false;
}

/* Drops the lock while it waits. */
static void sync_round(Journal *j, GPtrArray *garbage, JournalFault *fault)
{
    bool ok;

    if (!j->round_open) {
        sync_plan(j);
    }

    /* A guest's own flush may have failed first, and made ours look good. */
    ok = sync_flush_images(j, fault) && journal_update_flags(j, fault) &&
         !j->lost.error;
    if (ok && (j->round.batches->len || j->round.with_header)) {
        j->counters.syncs++;
        g_mutex_unlock(&j->lock);
        ok = sync_write_and_report(j, fault);
        g_mutex_lock(&j->lock);
        if (ok) {
            journal_check_place(j);
            ok = !j->lost.error;
        }
    }
    if (ok) {
        sync_complete(j, garbage);
    }
}

bool journal_sync_step(Journal *j)
{
    g_autoptr(GPtrArray) garbage = g_ptr_array_new_with_free_func(g_free);
    JournalFault fault = { 0 };
    bool resize, worked;

    g_mutex_lock(&j->lock);
    resize = journal_resize_due(j) <= g_get_monotonic_time();
    worked = !j->lost.error && (resize || sync_has_work(j));
    if (worked && resize) {
        journal_resize(j, &fault);
    } else if (worked) {
        sync_round(j, garbage, &fault);
    }
    if (worked) {
        journal_end_turn(j, &j->syncer, &fault);
        journal_wake_write_back(j);
    }
    g_mutex_unlock(&j->lock);

    if (worked) {
        j->options.changed();
    }
    return worked;
}

/*
 * Only a later batch can show that the last one was synced.  A receipt does
 * that until the next batch overwrites it.  It is never synced or relied on.
 */
void journal_write_receipt(Journal *j)
{
    JournalBatch receipt = { 0 };
    JournalFault ignored;
    bool possible;

    g_mutex_lock(&j->lock);
    j->receipt_at = JOURNAL_NEVER;
    receipt.position = receipt.synced = j->head;
    possible = !j->round_open && sync_room(j, j->head);
    g_mutex_unlock(&j->lock);

    if (possible) {
        sync_write_batch(j, &receipt, &ignored);
    }
}

/*
 * A guest that has just committed is likely to again.  The header can share
 * that sync, whereas the commit would wait behind one for the header alone.
 */
static int64_t sync_header_may_start(Journal *j)
{
    /* Marks may wait for the header, or straight writes for its lease. */
    bool may_wait = j->options.xsync && !journal_is_through(j) &&
                    j->lease.straight_until <= g_get_monotonic_time();

    return may_wait && j->receipt_at != JOURNAL_NEVER ? j->receipt_at : 0;
}

static int64_t sync_round_due(Journal *j)
{
    Worker *syncer = &j->syncer;

    if (!sync_has_work(j)) {
        syncer->since = JOURNAL_NEVER;
        return JOURNAL_NEVER;
    }
    if (j->draining || j->no_room ||
        j->durable < MIN(j->wanted, journal_committed(j)) ||
        j->memory >= j->sync_bytes || journal_has_entries(j, 1)) {
        return 0;
    }
    if (sync_header_is_stale(j)) {
        return sync_header_may_start(j);
    }
    /* Writes that went straight and that nobody flushed can stay as they are */
    if (!j->first_pending && j->acknowledged <= j->durable &&
        !sync_commit_is_unrecorded(j)) {
        syncer->since = JOURNAL_NEVER;
        return JOURNAL_NEVER;
    }
    if (syncer->since == JOURNAL_NEVER) {
        syncer->since = g_get_monotonic_time();
    }
    return syncer->since + SYNC_DELAY;
}

static int64_t sync_step_due(Journal *j)
{
    int64_t round = sync_round_due(j), resize = journal_resize_due(j);
    int64_t flags = journal_flags_due(j);
    int64_t lease = MAX(journal_lease_due(j), sync_header_may_start(j));

    return MIN(MIN(round, resize), MIN(flags, lease));
}

static int64_t sync_due(Journal *j)
{
    int64_t step = sync_step_due(j);

    return MIN(step, MIN(j->receipt_at, j->through.check_place_at));
}

static void sync_turn(Journal *j)
{
    int64_t now = g_get_monotonic_time();
    bool step, receipt, lost;

    g_mutex_lock(&j->lock);
    step = j->round_open || sync_step_due(j) <= now;
    receipt = j->receipt_at <= now;
    if (!step && j->through.check_place_at <= now) {
        journal_check_place(j);
    }
    lost = j->lost.error;
    g_mutex_unlock(&j->lock);

    if (lost) {
        j->options.changed();
    } else if (step) {
        journal_sync_step(j);
    } else if (receipt) {
        journal_write_receipt(j);
    }
}

void journal_run_syncer(Journal *j)
{
    journal_run_worker(j, &j->syncer, sync_due, sync_turn);
}
