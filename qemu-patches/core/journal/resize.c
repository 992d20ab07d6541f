/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Doubles the ring for a speculation that has filled it, and gives the room
 * back afterwards.  The batches are first copied to their places in the new
 * ring.  One capacity divides the other, so that overwrites none of them, and
 * the file is right with either while the header changes.  No round and no
 * write-back runs meanwhile.
 */
#include "speculation/core/journal/internal.h"
#include "speculation/core/journal/store/session.h"

/* The index of such a ring can take 3 GiB of memory. */
#define MAX_GROWN_CAPACITY (64 * 1024 * JOURNAL_MIB)

#define RETRY_DELAY G_TIME_SPAN_SECOND

/* A standby's queue keeps the writes of open speculations in memory. */
static bool resize_can_double(Journal *j)
{
    return j->options.may_grow && !j->stream &&
           j->header.capacity <= MAX_GROWN_CAPACITY / 2;
}

bool journal_may_grow(Journal *j)
{
    return resize_can_double(j) && !j->resize.retry_at;
}

/* The capacity that the ring should have. */
static uint64_t resize_goal(Journal *j)
{
    uint64_t usual = j->header.usual_capacity;

    if (journal_is_out_of_room(j)) {
        return j->header.capacity * (resize_can_double(j) ? 2 : 1);
    }
    if (j->head - j->header.tail + j->memory <= usual / 4 &&
        j->entries.length <= journal_max_entries(usual) / 4) {
        return usual;
    }
    return j->header.capacity;
}

int64_t journal_resize_due(Journal *j)
{
    if (j->resize.capacity) {
        return 0;
    }
    if (resize_goal(j) == j->header.capacity) {
        j->resize.retry_at = 0;
        return JOURNAL_NEVER;
    }
    return j->round_open || j->copies_left || j->copying ? JOURNAL_NEVER
                                                         : j->resize.retry_at;
}

/* Leaves alone what stays in place: a failed sync could lose it. */
static bool resize_move(JournalFile *file, const JournalHeader *header,
                        uint64_t capacity)
{
    uint64_t lap = MIN(capacity, header->capacity), end;
    JournalFault ignored;

    for (uint64_t at = header->tail; at < header->synced; at = end) {
        end = MIN(at - at % lap + lap, header->synced);
        if (at % capacity != at % header->capacity &&
            !journal_copy_ring(file, header, capacity, at, end, &ignored)) {
            return false;
        }
    }
    return true;
}

/* A failure here is no fault: the ring is still good as it was. */
static bool resize_copy(JournalFile *file, const JournalHeader *header,
                        uint64_t capacity)
{
    bool grows = capacity > header->capacity;
    JournalFault ignored;

    /* Half of that is for the ring, and half for the images at the commit. */
    if (grows && file->room && file->room(file) < capacity) {
        return false;
    }
    if ((!grows || file->resize(file, JOURNAL_RING_OFFSET + capacity) >= 0) &&
        resize_move(file, header, capacity) &&
        journal_sync_file(file, &ignored)) {
        return true;
    }
    file->resize(file, JOURNAL_RING_OFFSET + header->capacity);
    return false;
}

void journal_resize(Journal *j, JournalFault *fault)
{
    JournalFile *file = j->options.file;
    Resize *resize = &j->resize;
    JournalHeader header = j->header;
    bool ok;

    resize->capacity = resize->capacity ?: resize_goal(j);
    header.synced = j->head;
    header.committed = j->recorded;

    g_mutex_unlock(&j->lock);
    resize->copied =
        resize->copied || resize_copy(file, &header, resize->capacity);
    header.capacity = resize->capacity;
    ok = resize->copied && journal_store_header(file, &header, fault);
    g_mutex_lock(&j->lock);

    if (!resize->copied) {
        resize->capacity = 0;
        resize->retry_at = g_get_monotonic_time() + RETRY_DELAY;
    } else if (ok) {
        *resize = (Resize){ .count = resize->count + 1 };
        j->header.capacity = header.capacity;
        j->header.generation = header.generation;
        j->no_room = false;

        /* Only now: readers can tell from the count that it has gone. */
        g_mutex_unlock(&j->lock);
        file->resize(file, JOURNAL_RING_OFFSET + header.capacity);
        g_mutex_lock(&j->lock);
    }
}
