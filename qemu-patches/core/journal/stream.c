/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The queue for a standby, under the journal's lock and in its order. */
#include "speculation/core/journal/internal.h"

void journal_stream_start(Journal *j)
{
    g_mutex_lock(&j->lock);
    g_assert(!j->stream);
    j->stream = disk_queue_new(j->header.disks->len);
    j->stream_first = j->next;
    /* What these have written so far is for the first copy, if they commit. */
    for (unsigned i = 0; i < j->open->len; i++) {
        g_array_index(j->open, Speculation, i).streamed = 0;
    }
    g_mutex_unlock(&j->lock);
    /* The ring can no longer grow, so it may be full. */
    j->options.changed();
}

void journal_stream_stop(Journal *j)
{
    DiskQueue *stream;

    g_mutex_lock(&j->lock);
    stream = g_steal_pointer(&j->stream);
    g_cond_signal(&j->syncer.wake);
    g_mutex_unlock(&j->lock);
    disk_queue_free(stream);
}

bool journal_stream_may_copy(Journal *j)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);
    Entry *oldest = journal_oldest(j);

    if (!oldest || oldest->record.sequence >= j->stream_first) {
        return true;
    }
    journal_want_write_back(j, j->stream_first);
    return false;
}

void journal_stream_add_copy(Journal *j, const JournalRequest *part)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    disk_queue_add_copy(j->stream, part);
}

static uint64_t stream_committed(Journal *j)
{
    return j->open->len ? g_array_index(j->open, Speculation, 0).streamed
                        : disk_queue_end(j->stream);
}

uint64_t journal_stream_bytes(Journal *j)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    return disk_queue_bytes(j->stream, stream_committed(j));
}

GPtrArray *journal_stream_take(Journal *j)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    return disk_queue_take(j->stream, stream_committed(j));
}
