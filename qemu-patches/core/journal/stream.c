/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The queue for a standby, under the journal's lock and in its order. */
#include "speculation/core/journal/internal.h"

void journal_stream_start(Journal *j, DiskQueue *queue)
{
    g_mutex_lock(&j->lock);
    g_assert(!j->stream);
    j->stream = queue;
    /* What these have written so far is for the copy, if they commit. */
    for (unsigned i = 0; i < j->open->len; i++) {
        g_array_index(j->open, Speculation, i).streamed = disk_queue_end(queue);
    }
    g_mutex_unlock(&j->lock);
    /* The ring can no longer grow, so it may be full. */
    j->options.changed();
}

void journal_stream_stop(Journal *j)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    j->stream = NULL;
    g_cond_signal(&j->syncer.wake);
}

uint64_t journal_stream_committed(Journal *j)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    return j->open->len ? g_array_index(j->open, Speculation, 0).streamed
                        : disk_queue_end(j->stream);
}

bool journal_stream_may_copy(Journal *j, uint64_t mark)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);
    Entry *oldest = journal_oldest(j);

    if (!oldest || oldest->record.sequence >= mark) {
        return true;
    }
    journal_want_write_back(j, mark);
    return false;
}
