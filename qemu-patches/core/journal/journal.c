/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The front of a journal: writes, flushes and speculations, all in memory. */
#include "speculation/core/journal/internal.h"

/* Writes wait for the syncer when this much is in memory. */
#define MEMORY_LIMIT (32 * JOURNAL_MIB)
/* Those that cannot wait, because the vCPUs are about to, are kept so far. */
#define MEMORY_HARD_LIMIT (1024 * JOURNAL_MIB)

/*
 * A write that goes straight to its image costs the next commit a flush of
 * that image.  With xsync that pays only in a long run without flushes.
 */
#define DIRECT_AFTER_BYTES (2 * JOURNAL_MIB)

/* See journal_note_output(). */
#define PATTERN_REPEATS 4

/* See journal_should_await_write_back(). */
#define QUIET_DELAY (2 * G_TIME_SPAN_SECOND)
#define QUIET_BYTES (8 * JOURNAL_MIB)

static void worker_init(Worker *worker)
{
    g_cond_init(&worker->wake);
    worker->since = JOURNAL_NEVER;
}

Journal *journal_new(const JournalOptions *options, const JournalHeader *header)
{
    Journal *j = g_new0(Journal, 1);

    g_assert(header->applied && header->applied == header->committed);
    j->options = *options;
    j->counters = options->counters;
    j->header = *header;
    g_array_ref(j->header.disks);
    j->sync_bytes = MIN(header->capacity / 8, MEMORY_LIMIT / 4);

    g_mutex_init(&j->lock);
    j->disks = g_new0(DiskState, header->disks->len);
    for (unsigned i = 0; i < header->disks->len; i++) {
        j->disks[i].view = extent_map_new();
        j->lease.needed |= journal_disk(header, i)->inode != 0;
    }
    j->open = g_array_new(FALSE, FALSE, sizeof(Speculation));
    j->durable = j->recorded = j->retired = j->new_applied = header->applied;
    j->next = header->applied;
    j->head = j->new_tail = header->tail;
    j->through = (Through){
        .asked = header->drained,
        .flags_idle_since = JOURNAL_NEVER,
        .check_place_at = options->file->put_back ? 0 : JOURNAL_NEVER,
    };
    j->lease.until = JOURNAL_NEVER;
    journal_witness_init(j);

    worker_init(&j->syncer);
    worker_init(&j->write_back);
    j->round.batches = g_array_new(FALSE, FALSE, sizeof(JournalBatch));
    j->round.entries =
        g_ptr_array_new_with_free_func((GDestroyNotify)journal_entry_unref);
    j->receipt_at = JOURNAL_NEVER;
    j->buffer = g_malloc(JOURNAL_MAX_BATCH);
    return j;
}

void journal_entry_unref(Entry *entry)
{
    if (!--entry->refs) {
        g_clear_pointer(&entry->displaced, g_array_unref);
        g_free(entry->data);
        g_free(entry);
    }
}

void journal_free(Journal *j)
{
    while (journal_oldest(j)) {
        journal_entry_unref(g_queue_pop_head_link(&j->entries)->data);
    }
    for (unsigned i = 0; i < j->header.disks->len; i++) {
        extent_map_free(j->disks[i].view);
    }
    g_ptr_array_unref(j->round.entries);
    g_array_unref(j->round.batches);
    g_array_unref(j->open);
    g_array_unref(j->header.disks);
    g_cond_clear(&j->syncer.wake);
    g_cond_clear(&j->write_back.wake);
    g_mutex_clear(&j->lock);
    g_free(j->buffer);
    g_free(j->disks);
    g_free(j);
}

/* Whether only the end of a speculation can make room. */
static bool journal_is_full(Journal *j)
{
    return journal_is_out_of_room(j) && !journal_may_grow(j);
}

static const JournalFault *journal_fault(Journal *j)
{
    if (j->lost.error) {
        return &j->lost;
    }
    return j->syncer.fault.error ? &j->syncer.fault : &j->write_back.fault;
}

JournalStatus journal_status(Journal *j)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    return (JournalStatus){
        .next = j->next,
        .durable = journal_releasable(j),
        .committed = journal_committed(j),
        .size = JOURNAL_RING_OFFSET + j->header.capacity,
        .used = journal_oldest(j) ? j->head - journal_needed_from(j) + j->memory
                                  : 0,
        .pending = j->memory,
        .empty = !journal_oldest(j) && j->durable == j->next &&
                 !j->round_open && !j->copies_left && !j->resize.capacity &&
                 j->header.applied == j->retired,
        .full = journal_is_full(j),
        .through = journal_is_through(j),
        .whole = j->header.drained && journal_wants_drained(j) &&
                 (!j->copies_left || j->storing.drained) &&
                 j->through.flags == FLAGS_CLEAR,
        .misplaced = j->through.misplaced,
        .fault = *journal_fault(j),
        .failures = j->failures,
        .counters = j->counters,
    };
}

/* Speculations */

void journal_begin(Journal *j, uint64_t id)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);
    Speculation speculation = { id, j->next,
                                j->stream ? disk_queue_end(j->stream) : 0 };

    g_array_append_val(j->open, speculation);
}

/* How many open speculations have an id below @id. */
static unsigned journal_open_below(Journal *j, uint64_t id)
{
    unsigned count = 0;

    while (count < j->open->len &&
           g_array_index(j->open, Speculation, count).id < id) {
        count++;
    }
    return count;
}

/* Releases the lock. */
static void journal_speculation_ended(Journal *j)
{
    j->last_open = g_get_monotonic_time();
    if (j->durable < j->next) {
        g_cond_signal(&j->syncer.wake);
    }
    if (j->head != j->new_tail) {
        g_cond_signal(&j->write_back.wake);
    }
    g_mutex_unlock(&j->lock);
    j->options.changed();
}

void journal_commit(Journal *j, uint64_t id)
{
    g_mutex_lock(&j->lock);
    g_array_remove_range(j->open, 0, journal_open_below(j, id + 1));
    if (journal_is_transient(j) && journal_oldest(j)) {
        /* The sooner the journal is empty, the sooner it costs nothing. */
        journal_want(j, journal_committed(j));
    }
    journal_speculation_ended(j);
}

static void journal_undo_newest(Journal *j)
{
    Entry *entry = g_queue_pop_tail_link(&j->entries)->data;
    const JournalRecord *record = &entry->record;
    ExtentMap *view = j->disks[record->disk].view;

    extent_map_clear(view, record->offset, record->offset + record->length,
                     NULL);
    for (unsigned i = 0; entry->displaced && i < entry->displaced->len; i++) {
        Extent extent = g_array_index(entry->displaced, Extent, i);

        if (extent.sequence >= j->retired) {
            extent_map_set(view, extent, NULL);
        }
    }

    if (entry->placed) {
        j->aborted = MIN(j->aborted ?: UINT64_MAX, record->sequence);
    } else {
        j->memory -= journal_entry_bytes(entry);
    }
    if (j->first_pending == &entry->link) {
        j->first_pending = NULL;
        j->no_room = false;
    }
    journal_entry_unref(entry);
}

void journal_abort(Journal *j, uint64_t id)
{
    unsigned kept;

    g_mutex_lock(&j->lock);
    kept = journal_open_below(j, id);
    if (kept < j->open->len) {
        Speculation *failed = &g_array_index(j->open, Speculation, kept);
        Entry *newest;

        while ((newest = g_queue_peek_tail(&j->entries)) &&
               newest->record.sequence >= failed->first) {
            journal_undo_newest(j);
        }
        if (j->stream) {
            disk_queue_truncate(j->stream, failed->streamed);
        }
        g_array_set_size(j->open, kept);
    }
    journal_speculation_ended(j);
}

/* Writes */

/*
 * Without xsync, a block that is rewritten all the time would stay in the
 * journal for ever after one speculation, and cost each flush a second sync.
 * So once things are quiet, a write to it waits for write-back, once.
 */
static bool journal_should_await_write_back(Journal *j)
{
    return journal_is_transient(j) &&
           j->head - j->header.tail + j->memory < QUIET_BYTES &&
           g_get_monotonic_time() - j->last_open > QUIET_DELAY;
}

static bool journal_guard_covers(Journal *j, const JournalRequest *write)
{
    JournalGuard *guard = j->options.images->guard;

    return guard && guard->covers(guard, write);
}

JournalRoute journal_route(Journal *j, const JournalRequest *write,
                           bool may_wait)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);
    uint64_t data = write->action == JOURNAL_WRITE ? write->length : 0;
    bool stuck = journal_fault(j)->error || journal_is_full(j);

    may_wait &= !stuck;
    if (!j->open->len && !j->stream && !stuck &&
        (!j->options.xsync || j->since_flush + data >= DIRECT_AFTER_BYTES) &&
        !journal_witness_guards(j, write) && !journal_guard_covers(j, write)) {
        if (j->acknowledged > journal_releasable(j)) {
            /* It could overtake writes that the guest takes for durable. */
            journal_want(j, j->acknowledged);
        } else if (!extent_map_first(j->disks[write->disk].view, write->offset,
                                     write->offset + write->length) &&
                   journal_lease_straight(j, write->disk)) {
            j->since_flush += data;
            j->disks[write->disk].direct_under_way++;
            return JOURNAL_ROUTE_IMAGE;
        } else if (may_wait && journal_should_await_write_back(j)) {
            journal_want_write_back(j, j->next);
            return JOURNAL_ROUTE_WAIT;
        }
    }

    if (j->memory < MEMORY_LIMIT && !journal_has_entries(j, 1)) {
        return JOURNAL_ROUTE_APPEND;
    }
    if (may_wait) {
        return JOURNAL_ROUTE_WAIT;
    }
    return j->memory < MEMORY_HARD_LIMIT ? JOURNAL_ROUTE_APPEND
                                         : JOURNAL_ROUTE_REFUSE;
}

void journal_wrote_image(Journal *j, const JournalRequest *write)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    j->disks[write->disk].direct_under_way--;
    j->disks[write->disk].direct++;
    j->next++;
    if (write->action == JOURNAL_WRITE && write->result >= 0) {
        j->counters.direct_bytes += write->length;
    }
}

size_t journal_max_write(Journal *j)
{
    return MIN(j->sync_bytes, DISK_WRITE_MAX_DATA) / 512 * 512;
}

void journal_append(Journal *j, const JournalRequest *write)
{
    Entry *entry = g_new0(Entry, 1);
    JournalRecord *record = &entry->record;
    uint64_t data;
    bool was_full, filled;

    record->action = write->action;
    record->disk = write->disk;
    record->offset = write->offset;
    record->length = write->length;
    entry->link.data = entry;
    entry->refs = 1;
    entry->data = write->data;
    data = journal_record_data_bytes(record);
    g_assert(data <= journal_max_write(j));

    g_mutex_lock(&j->lock);
    was_full = journal_is_full(j);
    entry->unit = journal_committed(j);
    entry->flushes = j->counters.guest_flushes;
    record->sequence = j->next++;
    if (j->stream) {
        JournalRequest change = *write;

        /* What a discard leaves would differ between the two sides. */
        if (change.action == JOURNAL_DISCARD) {
            record->action = change.action = JOURNAL_ZERO_UNMAP;
        }
        disk_queue_push(j->stream, disk_write_new(&change));
    }
    extent_map_set(j->disks[write->disk].view,
                   (Extent){ write->offset, write->offset + write->length,
                             record->sequence, entry },
                   j->open->len ? &entry->displaced : NULL);
    g_queue_push_tail_link(&j->entries, &entry->link);
    j->memory += journal_entry_bytes(entry);
    j->since_flush += data;
    j->counters.journalled_bytes += data;

    if (!j->first_pending) {
        j->first_pending = &entry->link;
    }
    /* The syncer's clock starts with the first entry; it needs no others. */
    if (j->syncer.since == JOURNAL_NEVER || j->memory >= j->sync_bytes ||
        journal_has_entries(j, 1)) {
        g_cond_signal(&j->syncer.wake);
    }
    if (j->entries.length == journal_max_entries(j->header.capacity) / 4) {
        g_cond_signal(&j->write_back.wake);
    }
    filled = journal_is_full(j) && !was_full;
    g_mutex_unlock(&j->lock);

    if (filled) {
        j->options.changed();
    }
}

/* Flushes */

uint64_t journal_flush(Journal *j, bool *image_suffices)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);
    Entry *newest = g_queue_peek_tail(&j->entries);
    uint64_t safe = journal_releasable(j);

    j->counters.guest_flushes++;
    j->since_flush = 0;
    if (j->options.xsync) {
        j->lease.straight_until = 0;
    }
    *image_suffices =
        j->acknowledged <= safe && (!newest || newest->record.sequence < safe);
    return j->next;
}

void journal_acknowledge(Journal *j, uint64_t mark)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);
    FlushPattern *pattern = &j->pattern;
    bool reply_is_due = ++pattern->flushes == pattern->before &&
                        pattern->repeats >= PATTERN_REPEATS;

    j->counters.early_flushes++;
    j->acknowledged = MAX(j->acknowledged, mark);
    if (j->options.eager || !j->options.xsync || reply_is_due ||
        journal_is_through(j)) {
        journal_want(j, mark);
    } else if (j->syncer.since == JOURNAL_NEVER && mark > j->durable) {
        g_cond_signal(&j->syncer.wake);
    }
}

void journal_hurry(Journal *j, uint64_t mark)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    journal_want(j, mark);
}

void journal_note_output(Journal *j)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);
    FlushPattern *pattern = &j->pattern;

    if (pattern->flushes) {
        pattern->repeats = pattern->flushes == pattern->before
                               ? MIN(pattern->repeats + 1, PATTERN_REPEATS)
                               : 0;
        pattern->before = pattern->flushes;
        pattern->flushes = 0;
    }
}

void journal_image_flush_begin(Journal *j, uint32_t disk)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    j->disks[disk].direct_flushing = j->disks[disk].direct;
    j->counters.image_flushes++;
}

bool journal_image_flush_end(Journal *j, uint32_t disk, int result,
                             bool reported)
{
    DiskState *state = &j->disks[disk];
    bool repeatable;

    g_mutex_lock(&j->lock);
    if (result >= 0) {
        state->direct_flushed = state->direct_flushing;
        g_mutex_unlock(&j->lock);
        return true;
    }

    state->failed_flushes++;
    repeatable =
        state->direct == state->direct_flushed && !state->direct_under_way;
    if (!repeatable && !j->lost.error &&
        (!reported || j->acknowledged > j->durable)) {
        j->lost = (JournalFault){ -result, disk, JOURNAL_OP_FLUSH, true };
        j->failures++;
    }
    g_mutex_unlock(&j->lock);
    j->options.changed();
    return repeatable;
}

void journal_image_broken(Journal *j, uint32_t disk, int result)
{
    g_mutex_lock(&j->lock);
    if (!j->lost.error) {
        j->lost = (JournalFault){ -result, disk, JOURNAL_OP_FLUSH, true };
        j->failures++;
    }
    g_mutex_unlock(&j->lock);
    j->options.changed();
}
