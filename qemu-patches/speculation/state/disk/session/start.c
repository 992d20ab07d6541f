/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A session starts with the journal's header, then the markers, then the flags.
 * So a marker always names a session that its journal knows.
 */
#include "qemu/osdep.h"

#include "block/block-io.h"
#include "block/block_int.h"
#include "crypto/random.h"
#include "qapi/error.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/core/journal/store/marker.h"
#include "speculation/core/journal/store/session.h"
#include "speculation/core/journal/store/witness.h"
#include "speculation/state/disk/filter/filter.h"
#include "speculation/state/disk/session/report.h"
#include "speculation/state/disk/session/internal.h"
#include "speculation/state/disk/session/session.h"
#include "system/block-backend.h"
#include "system/runstate.h"

static char *last_name;

const char *session_name(void)
{
    return last_name;
}

Session *session_new(void)
{
    Session *s = g_new0(Session, 1);

    g_mutex_init(&s->publish_lock);
    return s;
}

void session_free(Session *s)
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

/* Whether the image could come back under another name, without its marker. */
static bool session_has_hidden_name(const ImageFlag *flag)
{
    struct stat status;

    return !flag_is_possible(flag) && !fstat(flag->fd, &status) &&
           status.st_nlink > 1;
}

bool session_add_disks(Session *s, GPtrArray *backends, Error **errp)
{
    s->disks = g_new0(Disk, backends->len);
    s->io = image_io_new(backends->len);

    for (unsigned i = 0; i < backends->len; i++) {
        Disk *disk = &s->disks[s->count++];
        BlockDriverState *bs = blk_bs(backends->pdata[i]);
        const ImageFlag *flag;

        disk->blk = backends->pdata[i];
        disk->image = image_new(bs);
        blk_ref(disk->blk);
        image_io_add(s->io, i, disk->image);
        flag = s->io->targets[i].flag;
        if (disk->image->kind == JOURNAL_DISK_ADDRESS ||
            (disk->image->unmarked && !flag_is_possible(flag))) {
            s->markerless = disk->image;
        }

        if (bs->sg || bs->bl.zoned != BLK_Z_NONE) {
            error_setg(errp,
                       "disk '%s' takes commands that a journal cannot hold. "
                       "Use an ordinary image or block device",
                       disk->image->path);
            return false;
        }
        if (session_has_hidden_name(flag)) {
            error_setg(errp,
                       "image '%s' has a hard link, under which it could be "
                       "used without its journal: its file system has no "
                       "extended attributes. Remove the link, or use qcow2",
                       disk->image->path);
            return false;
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
    if (!s->file) {
        return report_journal_error(s->path, error, errp);
    }
    s->file->put_back = NULL;
    return true;
}

/* Whether nothing but the journal itself can tell that a disk needs it. */
static bool session_has_only_journal(Session *s)
{
    return s->markerless && spec_config->xsync;
}

static bool session_check_named(Session *s, const char *path, Error **errp)
{
    if (!session_has_only_journal(s)) {
        return true;
    }
    if (!spec_config->journal) {
        error_setg(errp,
                   "disk '%s' can have no marker, so xsync needs a journal "
                   "that goes wherever it goes. Create an empty file on such "
                   "storage, and name it with journal=PATH",
                   s->markerless->path);
        return false;
    }
    if (access(path, F_OK) && errno == ENOENT) {
        error_setg(errp,
                   "journal '%s' is missing, and may hold the last writes of "
                   "disk '%s'. Put it back. Only if that disk is new or whole, "
                   "create an empty file there",
                   path, s->markerless->path);
        return false;
    }
    return true;
}

/* What the @last session of the journal at @path knew of @image, or NULL. */
static const JournalDisk *session_find_last(const Image *image,
                                            const char *path,
                                            const JournalHeader *last)
{
    g_autofree char *location = image_location(image, path);

    for (unsigned i = 0; i < last->disks->len; i++) {
        const JournalDisk *disk = journal_disk(last, i);

        if (!strcmp(disk->location, location) ||
            !strcmp(disk->location, image->path)) {
            return disk;
        }
    }
    return NULL;
}

/* The journal's last session, if any, must have had one of our disks. */
static bool session_check_last(Session *s, const char *path,
                               const JournalHeader *last, Error **errp)
{
    bool known = !session_has_only_journal(s) || !last->disks->len;

    for (unsigned i = 0; !known && i < s->count; i++) {
        known = session_find_last(s->disks[i].image, path, last);
    }
    if (!known) {
        error_setg(errp,
                   "journal '%s' is another VM's, and the right one may hold "
                   "the last writes of disk '%s'. Name that one. Only if the "
                   "disk is whole and has a new address, empty this file",
                   path, s->markerless->path);
    }
    return known;
}

/* One that cannot be read now, as while a source has it, is checked later. */
static bool session_peek_last(Session *s, const char *path, Error **errp)
{
    JournalFile *file = journal_file_open(path, JOURNAL_ACCESS_READ, NULL);
    g_autoptr(JournalScan) scan = file ? journal_scan(file, NULL) : NULL;

    journal_file_close(file);
    return !scan || session_check_last(s, path, &scan->header, errp);
}

bool session_check(const char *path, GPtrArray *backends, Error **errp)
{
    Session *s = session_new();
    bool ok =
        session_add_disks(s, backends, errp) &&
        session_check_named(s, path, errp) &&
        (!session_has_only_journal(s) || session_peek_last(s, path, errp));

    session_free(s);
    return ok;
}

static bool session_open_file(Session *s, const char *path, Error **errp)
{
    g_autoptr(GError) error = NULL;
    int ret;

    if (!session_check_named(s, path, errp)) {
        return false;
    }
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
        if (!journal_create(s->file, session_new_journal_size(), &fault)) {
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
    if (!g_strcmp0(name, last_name)) {
        scan->header.drained = true;
        return g_steal_pointer(&scan);
    }
    if (!scan->header.drained) {
        error_setg(errp,
                   "journal '%s' is undrained: another VM has used it since "
                   "this one started. Run 'specvm journal recover' on it",
                   s->path);
        return NULL;
    }
    return session_check_last(s, s->path, &scan->header, errp)
               ? g_steal_pointer(&scan)
               : NULL;
}

/* Whether each sector has a place of its own, and there is no metadata. */
static bool session_is_flat(const JournalDisk *disk)
{
    return !strcmp(disk->format, "raw") || !strcmp(disk->format, "luks");
}

static bool session_is_flushed(const Image *image)
{
    return !(image->bs->open_flags & BDRV_O_NO_FLUSH);
}

static bool session_describe_disk(Session *s, unsigned index,
                                  JournalHeader *header, Error **errp)
{
    ERRP_GUARD();
    ImageTarget *target = &s->io->targets[index];
    const Image *image = s->disks[index].image;
    JournalDisk *disk;
    struct stat status;

    image_describe(image, s->path, header->disks);
    disk = journal_disk(header, index);
    target->cipher = cipher_new(image->bs, header, index, errp);
    disk->key_check = cipher_key_check(target->cipher);

    /* Nothing else keeps other programs from writing to it after a crash. */
    if (!target->flag->qcow2 && !fstat(target->flag->fd, &status)) {
        disk->inode = status.st_ino;
        s->flushes_write |= !session_is_flat(disk);
        /* A power cut could take back an mtime that is not synced. */
        if (session_is_flushed(image) && !fsync(target->flag->fd)) {
            disk->written_from = MAX(image_mtime(&status), 0);
        }
    }
    disk->has_bit = target->flag->qcow2 && session_is_flushed(image);
    return !*errp;
}

/* Without xsync a file is seldom behind, and its writes should go straight. */
static void session_add_witnesses(Session *s, JournalHeader *header,
                                  const JournalHeader *last)
{
    /* The blocks that the guest wrote as it booted stay the best ones. */
    bool boots = runstate_check(RUN_STATE_PRELAUNCH);

    s->io->ignore_drain = true;
    for (unsigned i = 0; i < s->count; i++) {
        const Image *image = s->disks[i].image;

        if ((image->kind == JOURNAL_DISK_ADDRESS ||
             (image->kind == JOURNAL_DISK_FILE && spec_config->xsync)) &&
            session_is_flat(journal_disk(header, i)) &&
            session_is_flushed(image)) {
            journal_witnesses_start(
                header, &s->io->images, i,
                MIN(JOURNAL_WITNESSES, JOURNAL_ALL_WITNESSES / s->count),
                boots ? NULL : session_find_last(image, s->path, last));
        }
    }
    s->io->ignore_drain = false;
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
    for (unsigned i = 0; i < s->count; i++) {
        if (!session_describe_disk(s, i, header, errp)) {
            return false;
        }
    }
    session_add_witnesses(s, header, &scan->header);
    if (spec_config->journal_size != SPEC_DEFAULT_SIZE) {
        scan->header.usual_capacity =
            journal_capacity_of(spec_config->journal_size);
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

        flag_set_marker(s->io->targets[i].flag, &marker);
        if (disk->image->unmarked || disk->image->kind != JOURNAL_DISK_FILE) {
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

bool session_start(Session *s, const char *path, JournalHeader *header,
                   Error **errp)
{
    return session_open_file(s, path, errp) &&
           session_insert_filters(s, errp) && session_flush_images(s, errp) &&
           session_start_header(s, header, errp) &&
           session_write_markers(s, errp);
}
