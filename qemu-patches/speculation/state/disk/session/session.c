/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Opens, runs and closes a session.  start.c does the writes of its start. */
#include "qemu/osdep.h"

#include "block/aio-wait.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "speculation/base/wait.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/core/journal/store/marker.h"
#include "speculation/gate/source.h"
#include "speculation/state/disk/filter/filter.h"
#include "speculation/state/disk/filter/park.h"
#include "speculation/state/disk/session/guard.h"
#include "speculation/state/disk/session/report.h"
#include "speculation/state/disk/session/internal.h"
#include "speculation/state/disk/session/session.h"
#include "speculation/trace.h"
#include "system/block-backend.h"

static Session *session;

/* What outlasts a session. */
static JournalStatus last_status = { .next = 1 };
static unsigned through_reasons; /* a bit for each SpeculationWriteThrough */
static bool needs_replay;
static DiskQueue *stream;

ImageIO *session_io(void)
{
    return session ? session->io : NULL;
}

Journal *session_journal(void)
{
    return session ? session->io->journal : NULL;
}

bool session_has_backend(BlockBackend *blk)
{
    for (unsigned i = 0; session && i < session->count; i++) {
        if (session->disks[i].blk == blk) {
            return true;
        }
    }
    return false;
}

static const char *session_file_of(Session *s, const JournalFault *fault)
{
    return fault->disk < s->count ? s->disks[fault->disk].image->path
                                  : report_own_file(s->path, fault);
}

/* Any thread. */
static void session_publish(void)
{
    Session *s = session;
    const JournalFault *fault;
    JournalStatus status;

    g_mutex_lock(&s->publish_lock);
    status = journal_status(s->io->journal);
    fault = &status.fault;
    spec_source_committed(MARK_DISK, status.durable);
    if (s->full != status.full) {
        s->full = status.full;
        spec_wait_set(SPECULATION_WAIT_REASON_JOURNAL_FULL, s->full);
    }
    report_storage_error(
        fault->error ? report_describe_fault(session_file_of(s, fault), fault)
                     : NULL);
    park_forbid(NO_WAIT_FAULT, fault->error);
    g_mutex_unlock(&s->publish_lock);

    park_wake();
    aio_wait_kick();
}

static void session_trace_sync(unsigned records, uint64_t bytes,
                               int64_t microseconds, int error)
{
    trace_speculation_journal_sync(records, bytes, microseconds, error);
}

static void *session_worker(void *opaque)
{
    void (*run)(Journal *) = opaque;

    run(session->io->journal);
    qatomic_dec(&session->workers);
    aio_wait_kick();
    return NULL;
}

/* A marker that stays does no harm: the next recovery removes it. */
static void session_remove_markers(Session *s)
{
    for (unsigned i = 0; i < s->count; i++) {
        const char *path = s->disks[i].image->path;
        int ret = s->disks[i].marked ? journal_marker_remove(path) : 0;

        if (ret < 0 && s->io->journal) {
            warn_report("cannot remove the marker of '%s': %s", path,
                        strerror(-ret));
        }
    }
}

static void session_resume_guest(Session *s)
{
    for (unsigned i = 0; i < s->count; i++) {
        bdrv_drained_end(s->disks[i].filter);
    }
}

static unsigned session_through_reasons(Session *s)
{
    bool no_marker = s->markerless && !spec_config->xsync;

    return needs_replay ? 0
                        : through_reasons |
                              no_marker << SPECULATION_WRITE_THROUGH_NO_MARKER;
}

static void session_update_through(void)
{
    if (session) {
        journal_write_through(session->io->journal,
                              session_through_reasons(session));
    }
}

void session_write_through(SpeculationWriteThrough reason, bool holds)
{
    through_reasons = deposit32(through_reasons, reason, 1, holds);
    session_update_through();
}

void session_need_replay(bool needed)
{
    needs_replay = needed;
    session_update_through();
}

void session_set_stream(DiskQueue *queue)
{
    stream = queue;
    if (session && queue) {
        journal_stream_start(session->io->journal, queue);
    } else if (session) {
        journal_stream_stop(session->io->journal);
    }
}

bool session_is_frozen(void)
{
    return through_reasons & BIT(SPECULATION_WRITE_THROUGH_FROZEN);
}

static void session_run(Session *s, const JournalHeader *header)
{
    JournalOptions options = {
        .file = s->file,
        .images = &s->io->images,
        .xsync = spec_config->xsync,
        .eager = spec_config->eager_commit,
        .may_grow = spec_config->journal_size == SPEC_DEFAULT_SIZE,
        .flushes_write = s->flushes_write,
        .counters = last_status.counters,
        .changed = session_publish,
        .synced = session_trace_sync,
    };

    s->io->journal = journal_new(&options, header);
    session = s;
    session_set_stream(stream);
    /* With xsync this sets the flags, which the first reply would wait for. */
    s->io->ignore_drain = true;
    journal_sync_step(s->io->journal);
    s->io->ignore_drain = false;
    session_publish();
    s->workers = 2;
    qemu_thread_create(&s->syncer, "spec-sync", session_worker,
                       journal_run_syncer, QEMU_THREAD_JOINABLE);
    qemu_thread_create(&s->write_back, "spec-write-back", session_worker,
                       journal_run_write_back, QEMU_THREAD_JOINABLE);
    session_resume_guest(s);
}

bool session_open(const char *path, GPtrArray *backends, Error **errp)
{
    Session *s = session_new();
    g_autoptr(GArray) disks = journal_disks_new();
    JournalHeader header = {
        .applied = last_status.next,
        .committed = last_status.next,
        .disks = disks,
    };

    assert(!session);
    if (session_add_disks(s, backends, errp)) {
        header.drained = session_through_reasons(s);
        s->io->images.guard = spec_disk_guard->begin_session(backends);
        if (session_start(s, path, &header, errp)) {
            session_run(s, &header);
            return true;
        }
    }

    /* Recovery deals with a header that has no records and no markers. */
    session_remove_markers(s);
    session_free(s);
    return false;
}

/* Closing */

/* A caller's drain cannot end while we wait. */
static void session_ignore_callers_drain(Session *s)
{
    for (unsigned i = 0; i < s->count; i++) {
        s->io->ignore_drain |= s->disks[i].image->bs->quiesce_counter > 0;
    }
}

static void session_stop_guest(Session *s)
{
    session_ignore_callers_drain(s);
    for (unsigned i = 0; i < s->count; i++) {
        bdrv_drained_begin(s->disks[i].filter);
    }
}

static void session_stop_workers(Session *s)
{
    journal_stop(s->io->journal);
    AIO_WAIT_WHILE_UNLOCKED(NULL, qatomic_read(&s->workers) ||
                                      qatomic_read(&s->io->detached));
    qemu_thread_join(&s->syncer);
    qemu_thread_join(&s->write_back);
    last_status = journal_status(s->io->journal);
}

/* @start is the status when the wait began. */
typedef bool Goal(const JournalStatus *status, const JournalStatus *start);

static bool session_is_synced(const JournalStatus *status,
                              const JournalStatus *start)
{
    return status->durable >= start->committed;
}

static bool session_is_empty(const JournalStatus *status,
                             const JournalStatus *start)
{
    return status->empty && status->whole;
}

static bool session_is_whole(const JournalStatus *status,
                             const JournalStatus *start)
{
    return status->whole && status->durable >= start->committed;
}

/* Until the goal is reached, or an attempt made since the start has failed. */
static bool session_is_working(Session *s, Goal *goal,
                               const JournalStatus *start,
                               JournalStatus *status)
{
    *status = journal_status(s->io->journal);
    return !goal(status, start) && !status->fault.permanent &&
           (status->failures == start->failures || !status->fault.error);
}

static bool session_work_until(Session *s, Goal *goal, Error **errp)
{
    JournalStatus start = journal_status(s->io->journal), status;

    journal_set_draining(s->io->journal, true);
    AIO_WAIT_WHILE_UNLOCKED(NULL, session_is_working(s, goal, &start, &status));
    journal_set_draining(s->io->journal, false);
    return goal(&status, &start) ||
           report_fault(session_file_of(s, &status.fault), &status.fault, errp);
}

bool session_sync(Error **errp)
{
    return session_work_until(session, session_is_synced, errp);
}

void session_await_images(void)
{
    Session *s = session;

    if (s && session_through_reasons(s)) {
        session_ignore_callers_drain(s);
        session_work_until(s, session_is_whole, NULL);
        s->io->ignore_drain = false;
    }
}

static void session_end(Session *s)
{
    session = NULL;
    park_forbid(NO_WAIT_FAULT, false);
    session_free(s);
}

bool session_close(Error **errp)
{
    Session *s = session;

    if (!s) {
        return true;
    }
    session_stop_guest(s);
    journal_write_through(s->io->journal, true);
    if (!session_work_until(s, session_is_empty, errp)) {
        error_prepend(errp, "the journal cannot be drained: ");
        s->io->ignore_drain = false;
        session_update_through();
        session_resume_guest(s);
        return false;
    }

    session_stop_workers(s);
    journal_reach(s->io->journal, last_status.next);
    session_remove_markers(s);
    session_publish();
    session_end(s);
    return true;
}

void session_abandon(void)
{
    session_stop_guest(session);
    session_stop_workers(session);
    session_end(session);
}

static SpeculationWriteThrough session_why_through(const JournalStatus *status)
{
    unsigned reasons = session ? session_through_reasons(session) : 0;

    if (status->misplaced) {
        return SPECULATION_WRITE_THROUGH_JOURNAL_MISSING;
    }
    return reasons ? ctz32(reasons) : SPECULATION_WRITE_THROUGH_ENDING;
}

SpeculationJournalInfo *session_query(const char *path)
{
    JournalStatus status =
        session ? journal_status(session->io->journal) : last_status;
    SpeculationJournalInfo *info = g_new(SpeculationJournalInfo, 1);

    *info = (SpeculationJournalInfo){
        .path = g_strdup(path),
        .state = session ? SPECULATION_JOURNAL_STATE_ACTIVE
                         : SPECULATION_JOURNAL_STATE_SUSPENDED,
        .size = status.size ?: session_new_journal_size(),
        .used = status.used,
        .pending_bytes = status.pending,
        .durable = status.durable,
        .guest_flushes = status.counters.guest_flushes,
        .early_flushes = status.counters.early_flushes,
        .syncs = status.counters.syncs,
        .image_flushes = status.counters.image_flushes,
        .direct_bytes = status.counters.direct_bytes,
        .journalled_bytes = status.counters.journalled_bytes,
        .written_back_bytes = status.counters.written_back_bytes,
        .has_write_through = session && status.through,
        .write_through = session_why_through(&status),
        .error = report_current_error(),
    };
    return info;
}
