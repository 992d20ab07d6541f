/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The loop that the syncer and write-back share, and what wakes them. */
#include "speculation/core/journal/internal.h"

void journal_want(Journal *j, uint64_t mark)
{
    if (mark > j->wanted) {
        j->wanted = mark;
        if (j->durable < MIN(mark, journal_committed(j))) {
            g_cond_signal(&j->syncer.wake);
        }
    }
}

void journal_want_write_back(Journal *j, uint64_t mark)
{
    journal_want(j, mark);
    j->wanted_retired = MAX(j->wanted_retired, mark);
    g_cond_signal(&j->write_back.wake);
}

void journal_end_turn(Journal *j, Worker *worker, const JournalFault *fault)
{
    worker->fault = *fault;
    if (fault->error) {
        worker->retry_at = g_get_monotonic_time() + JOURNAL_RETRY_DELAY;
        j->failures++;
    }
}

void journal_run_worker(Journal *j, Worker *worker, int64_t (*due)(Journal *),
                        void (*step)(Journal *))
{
    g_mutex_lock(&j->lock);
    worker->has_thread = true;
    while (!j->stopping) {
        int64_t time = worker->fault.error ? worker->retry_at : due(j);

        if (j->lost.error || time == JOURNAL_NEVER) {
            g_cond_wait(&worker->wake, &j->lock);
        } else if (time > g_get_monotonic_time()) {
            g_cond_wait_until(&worker->wake, &j->lock, time);
        } else {
            g_mutex_unlock(&j->lock);
            step(j);
            g_mutex_lock(&j->lock);
        }
    }
    g_mutex_unlock(&j->lock);
}

void journal_stop(Journal *j)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    j->stopping = true;
    g_cond_signal(&j->syncer.wake);
    g_cond_signal(&j->write_back.wake);
}

void journal_set_draining(Journal *j, bool draining)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    j->draining = draining;
    if (draining) {
        j->syncer.retry_at = j->write_back.retry_at = 0;
        g_cond_signal(&j->syncer.wake);
        g_cond_signal(&j->write_back.wake);
    }
}
