/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A session starts with the journal's header, then the markers; it ends in the
 * same order.  So a marker always names a session that its journal knows.
 */
#include "qemu/osdep.h"

#include "block/aio-wait.h"
#include "block/block-io.h"
#include "block/block_int.h"
#include "crypto/random.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "speculation/config.h"
#include "speculation/core/journal-file.h"
#include "speculation/core/journal-marker.h"
#include "speculation/core/journal-session.h"
#include "speculation/disk/filter.h"
#include "speculation/disk/image.h"
#include "speculation/disk/park.h"
#include "speculation/disk/report.h"
#include "speculation/disk/session.h"
#include "speculation/source.h"
#include "speculation/wait.h"
#include "system/block-backend.h"

typedef struct Disk {
    BlockBackend *blk;
    Image *image;
    BlockDriverState *filter; /* once it is in */
    bool marked;
} Disk;

typedef struct Session {
    char *path;
    JournalFile *file;
    Disk *disks;
    unsigned count;
    ImageIO *io;

    QemuThread syncer;
    QemuThread write_back;
    unsigned workers; /* atomic: how many of those still run */

    GMutex publish_lock; /* so that an old status never follows a new one */
    bool full;
} Session;

static Session *session;

/* What outlasts a session. */
static char *last_name;
static uint64_t last_size;
static JournalStatus last_status = { .next = 1 };

ImageIO *session_io(void)
{
    return session ? session->io : NULL;
}

Journal *session_journal(void)
{
    return session ? session->io->journal : NULL;
}

const char *session_name(void)
{
    return last_name;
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
    return fault->disk == JOURNAL_ITSELF ? s->path
                                         : s->disks[fault->disk].image->path;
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
    park_set_haste(HASTE_FAULT, fault->error);
    g_mutex_unlock(&s->publish_lock);

    park_wake();
    aio_wait_kick();
}

static void *session_worker(void *opaque)
{
    void (*run)(Journal *) = opaque;

    run(session->io->journal);
    qatomic_dec(&session->workers);
    aio_wait_kick();
    return NULL;
}

/* Opening */

static bool session_add_disks(Session *s, GPtrArray *backends, Error **errp)
{
    s->disks = g_new0(Disk, backends->len);
    s->io = image_io_new(backends->len);

    for (unsigned i = 0; i < backends->len; i++) {
        Disk *disk = &s->disks[s->count++];
        BlockDriverState *bs = blk_bs(backends->pdata[i]);

        disk->blk = backends->pdata[i];
        disk->image = image_new(bs);
        blk_ref(disk->blk);

        if (bs->sg || bs->bl.zoned != BLK_Z_NONE) {
            error_setg(errp,
                       "disk '%s' takes commands that a journal cannot hold. "
                       "Use an ordinary image or block device",
                       disk->image->path);
            return false;
        }
        if (bs->encrypted) {
            warn_report_once("disk '%s' is encrypted, but the journal is not. "
                             "Keep it on encrypted storage",
                             disk->image->path);
        }
        for (unsigned other = 0; other < i; other++) {
            if (disk->image->kind != JOURNAL_DISK_TEMPORARY &&
                !strcmp(disk->image->path, s->disks[other].image->path)) {
                error_setg(errp,
                           "image '%s' is writable in two disks, which would "
                           "not see each other's writes. Attach it once",
                           disk->image->path);
                return false;
            }
        }
    }
    return true;
}

static bool session_open_temporary(Session *s, Error **errp)
{
    g_autoptr(GError) error = NULL;

    s->path = create_tmp_file(errp);
    if (!s->path) {
        return false;
    }
    s->file = journal_file_open(s->path, JOURNAL_ACCESS_WRITE, &error);
    unlink(s->path);
    return s->file || report_journal_error(s->path, error, errp);
}

static bool session_open_file(Session *s, const char *path, Error **errp)
{
    g_autoptr(GError) error = NULL;
    int ret;

    if (!path) {
        return session_open_temporary(s, errp);
    }
    s->path = g_strdup(path);
    s->file = journal_file_open(path, JOURNAL_ACCESS_CREATE, &error);
    if (!s->file) {
        return report_journal_error(path, error, errp);
    }
    ret = journal_sync_directory_of(path);
    /* In a folder that is closed to us, another made the file. */
    if (ret < 0 && ret != -EACCES) {
        error_setg_errno(errp, -ret, "cannot flush the folder of '%s'", path);
        return false;
    }
    return true;
}

static JournalScan *session_scan(Session *s, Error **errp)
{
    g_autoptr(GError) error = NULL;
    g_autoptr(JournalScan) scan = journal_scan(s->file, &error);
    g_autofree char *name = NULL;
    JournalFault fault;

    if (!scan && error->code == JOURNAL_ERROR_BLANK) {
        if (!journal_create(s->file, spec_config->journal_size, &fault)) {
            report_fault(s->path, &fault, errp);
            return NULL;
        }
        g_clear_error(&error);
        scan = journal_scan(s->file, &error);
    }
    if (!scan) {
        report_journal_error(s->path, error, errp);
        return NULL;
    }
    /* Our own session ends empty, even if storage fails to take note. */
    name = journal_session_name(&scan->header);
    scan->header.drained |= !g_strcmp0(name, last_name);
    if (!scan->header.drained) {
        error_setg(errp,
                   "journal '%s' is undrained: another VM has used it since "
                   "this one started. Run 'specvm journal recover' on it",
                   s->path);
        return NULL;
    }
    return g_steal_pointer(&scan);
}

static bool session_start_header(Session *s, JournalHeader *header,
                                 Error **errp)
{
    g_autoptr(JournalScan) scan = session_scan(s, errp);
    JournalFault fault;

    if (!scan ||
        qcrypto_random_bytes(header->session, JOURNAL_SESSION_BYTES, errp) ||
        qcrypto_random_bytes(&header->salt, sizeof(header->salt), errp)) {
        return false;
    }
    header->applied = header->committed = last_status.next;
    for (unsigned i = 0; i < s->count; i++) {
        image_describe(s->disks[i].image, s->path, header->disks);
    }
    g_free(last_name);
    last_name = journal_session_name(header);
    return journal_start_session(s->file, scan, header, &fault) ||
           report_fault(s->path, &fault, errp);
}

static bool session_insert_filters(Session *s, Error **errp)
{
    for (unsigned i = 0; i < s->count; i++) {
        s->disks[i].filter = filter_insert(s->disks[i].blk, s->io, i, errp);
        if (!s->disks[i].filter) {
            error_prepend(errp,
                          "cannot journal '%s': ", s->disks[i].image->path);
            return false;
        }
    }
    return true;
}

static bool session_write_markers(Session *s, Error **errp)
{
    for (unsigned i = 0; i < s->count; i++) {
        Disk *disk = &s->disks[i];
        JournalMarker marker = { last_name, i, s->path };
        int ret;

        if (disk->image->unmarked) {
            warn_report_once("image '%s' gets no marker, since its folder is "
                             "not writable. After a crash, only its path ties "
                             "it to the journal",
                             disk->image->path);
            continue;
        }
        if (disk->image->kind != JOURNAL_DISK_FILE) {
            continue;
        }
        disk->marked = true;
        ret = journal_marker_write(disk->image->path, &marker);
        if (ret < 0) {
            error_setg(errp,
                       "cannot create a marker beside image '%s': %s. Its "
                       "folder has to be writable",
                       disk->image->path, strerror(-ret));
            return false;
        }
    }
    return true;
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

/* Any filters are drained, and no worker runs. */
static void session_free(Session *s)
{
    for (unsigned i = 0; i < s->count; i++) {
        if (s->disks[i].filter) {
            filter_remove(s->disks[i].filter);
        }
        image_free(s->disks[i].image);
        blk_unref(s->disks[i].blk);
    }
    if (s->io->journal) {
        journal_free(s->io->journal);
    }
    image_io_free(s->io);
    journal_file_close(s->file);
    g_mutex_clear(&s->publish_lock);
    g_free(s->disks);
    g_free(s->path);
    g_free(s);
}

static void session_resume_guest(Session *s)
{
    for (unsigned i = 0; i < s->count; i++) {
        bdrv_drained_end(s->disks[i].filter);
    }
}

static void session_run(Session *s, const JournalHeader *header)
{
    JournalOptions options = {
        .file = s->file,
        .images = &s->io->images,
        .xsync = spec_config->xsync,
        .eager = spec_config->eager_commit,
        .counters = last_status.counters,
        .changed = session_publish,
    };

    last_size = JOURNAL_RING_OFFSET + header->capacity;

    s->io->journal = journal_new(&options, header);
    session = s;
    session_publish();
    s->workers = 2;
    qemu_thread_create(&s->syncer, "spec-sync", session_worker,
                       journal_run_syncer, QEMU_THREAD_JOINABLE);
    qemu_thread_create(&s->write_back, "spec-write-back", session_worker,
                       journal_run_write_back, QEMU_THREAD_JOINABLE);
    session_resume_guest(s);
}

/* Records must not become durable before the writes that came earlier. */
static bool session_flush_images(Session *s, Error **errp)
{
    for (unsigned i = 0; i < s->count; i++) {
        int ret = image_flush(s->disks[i].image);

        if (ret < 0) {
            error_setg_errno(errp, -ret, "cannot flush '%s'",
                             s->disks[i].image->path);
            return false;
        }
    }
    return true;
}

bool session_open(const char *path, GPtrArray *backends, Error **errp)
{
    Session *s = g_new0(Session, 1);
    g_autoptr(GArray) disks = journal_disks_new();
    JournalHeader header = { .disks = disks };

    assert(!session);
    g_mutex_init(&s->publish_lock);
    if (session_add_disks(s, backends, errp) &&
        session_open_file(s, path, errp) && session_insert_filters(s, errp) &&
        session_flush_images(s, errp) &&
        session_start_header(s, &header, errp) &&
        session_write_markers(s, errp)) {
        session_run(s, &header);
        return true;
    }

    /* Recovery deals with a header that has no records and no markers. */
    session_remove_markers(s);
    session_free(s);
    return false;
}

/* Closing */

static void session_stop_guest(Session *s)
{
    for (unsigned i = 0; i < s->count; i++) {
        /* A caller's drain cannot end before this returns. */
        s->io->ignore_drain |= s->disks[i].image->bs->quiesce_counter > 0;
    }
    for (unsigned i = 0; i < s->count; i++) {
        bdrv_drained_begin(s->disks[i].filter);
    }
}

static void session_stop_workers(Session *s)
{
    journal_stop(s->io->journal);
    AIO_WAIT_WHILE_UNLOCKED(NULL, qatomic_read(&s->workers) ||
                                      qatomic_read(&s->io->loose));
    qemu_thread_join(&s->syncer);
    qemu_thread_join(&s->write_back);
    last_status = journal_status(s->io->journal);
}

/* @start is the status when the wait began. */
typedef bool Goal(const JournalStatus *status, const JournalStatus *start);

static bool session_is_synced(const JournalStatus *status,
                              const JournalStatus *start)
{
    return status->durable >= start->next;
}

static bool session_is_empty(const JournalStatus *status,
                             const JournalStatus *start)
{
    return status->empty;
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

static void session_end(Session *s)
{
    session = NULL;
    park_set_haste(HASTE_FAULT, false);
    session_free(s);
}

bool session_close(Error **errp)
{
    Session *s = session;
    JournalFault fault;

    if (!s) {
        return true;
    }
    session_stop_guest(s);
    if (!session_work_until(s, session_is_empty, errp)) {
        error_prepend(errp, "the journal cannot be drained: ");
        s->io->ignore_drain = false;
        session_resume_guest(s);
        return false;
    }

    session_stop_workers(s);
    /* If this fails, the header still says that there is nothing to replay. */
    journal_finish(s->io->journal, &fault);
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

SpeculationJournalInfo *session_query(const char *path)
{
    JournalStatus status =
        session ? journal_status(session->io->journal) : last_status;
    SpeculationJournalInfo *info = g_new(SpeculationJournalInfo, 1);

    *info = (SpeculationJournalInfo){
        .path = g_strdup(path),
        .state = session ? SPECULATION_JOURNAL_STATE_ACTIVE
                         : SPECULATION_JOURNAL_STATE_SUSPENDED,
        .size = last_size ?: spec_config->journal_size,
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
        .error = report_current_error(),
    };
    return info;
}
