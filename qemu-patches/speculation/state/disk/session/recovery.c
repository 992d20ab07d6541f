/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Matches a journal's disks to block nodes, checks them, and replays. */
#include "qemu/osdep.h"

#include "block/block-io.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "speculation/core/journal/store/apply.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/core/journal/store/marker.h"
#include "speculation/core/journal/store/recover.h"
#include "speculation/core/journal/store/witness.h"
#include "speculation/state/disk/image/check.h"
#include "speculation/state/disk/image/image-io.h"
#include "speculation/state/disk/image/image.h"
#include "speculation/state/disk/session/guard.h"
#include "speculation/state/disk/session/recovery.h"
#include "speculation/state/disk/session/report.h"
#include "system/block-backend.h"
#include "system/runstate.h"

/* 'specvm journal recover --disk N=...' gives its node this name, plus N. */
#define CHOSEN_PREFIX "specvm-recover-"
/* The same with --overwrite. */
#define OVERWRITE_PREFIX "specvm-overwrite-"

#define COARSEST_TIME (2 * NANOSECONDS_PER_SECOND) /* of ZIP and FAT */

typedef struct Recovery {
    const char *path;
    JournalFile *file;
    JournalScan *scan;
    char *session;
    unsigned count; /* of the journal's disks */
    Image **found;  /* for each of them, or NULL */
    ImageIO *io;    /* has those that were found */
} Recovery;

static const JournalDisk *recovery_disk(Recovery *r, unsigned index)
{
    return journal_disk(&r->scan->header, index);
}

/* The disk that the marker of @path names, or r->count. */
static unsigned recovery_marked_disk(Recovery *r, const char *path)
{
    g_autoptr(JournalMarker) marker = journal_marker_read(path, NULL);

    return marker && !strcmp(marker->session, r->session)
               ? MIN(marker->disk, r->count)
               : r->count;
}

/* Whether @image is the file that @disk was, which had no marker. */
static bool recovery_is_unmarked(const Image *image, const JournalDisk *disk)
{
    uint64_t stamp;

    if (image->kind != JOURNAL_DISK_FILE ||
        disk->kind != JOURNAL_DISK_ADDRESS ||
        strcmp(disk->location, image->path)) {
        return false;
    }
    stamp = journal_file_stamp(image->path);
    return !stamp || !disk->stamp || stamp == disk->stamp;
}

/* Which of the journal's disks @image is, or r->count. */
static unsigned recovery_identify(Recovery *r, const Image *image)
{
    g_autofree char *location = image_location(image, r->path);
    const char *node = bdrv_get_node_name(image->bs), *number;
    unsigned index = r->count;

    if (image->kind == JOURNAL_DISK_FILE) {
        index = recovery_marked_disk(r, image->path);
    }
    if (index < r->count) {
        return index;
    }
    if ((strstart(node, CHOSEN_PREFIX, &number) ||
         strstart(node, OVERWRITE_PREFIX, &number)) &&
        !qemu_strtoui(number, NULL, 10, &index)) {
        return MIN(index, r->count);
    }
    for (index = 0; index < r->count; index++) {
        const JournalDisk *disk = recovery_disk(r, index);

        if ((image->kind == JOURNAL_DISK_ADDRESS && disk->kind == image->kind &&
             !strcmp(disk->location, location)) ||
            recovery_is_unmarked(image, disk)) {
            break;
        }
    }
    return index;
}

static bool recovery_match(Recovery *r, GPtrArray *images, Error **errp)
{
    for (unsigned i = 0; i < images->len; i++) {
        Image *image = images->pdata[i];
        unsigned index = recovery_identify(r, image);

        if (index == r->count) {
            continue;
        }
        if (r->found[index]) {
            error_setg(errp,
                       "images '%s' and '%s' both claim to be disk %u of "
                       "journal '%s'. Leave out the copy",
                       r->found[index]->path, image->path, index, r->path);
            return false;
        }
        r->found[index] = image;
        image_io_add(r->io, index, image);
    }
    return true;
}

/* A disk may stay away only if the journal can forget it without harm. */
static bool recovery_check_absent(Recovery *r, unsigned index, Error **errp)
{
    const JournalDisk *disk = recovery_disk(r, index);
    g_autofree char *folder = g_path_get_dirname(r->path);
    g_autofree char *path = g_canonicalize_filename(disk->location, folder);
    g_autofree char *word = g_shell_quote(r->path);

    if (!journal_scan_count(r->scan, index) &&
        (disk->kind != JOURNAL_DISK_FILE ||
         recovery_marked_disk(r, path) != index)) {
        return true;
    }
    error_setg(errp,
               "journal '%s' is undrained, and its disk %u ('%s') is missing "
               "here%s. If it is another VM's journal, choose another "
               "journal=PATH. Otherwise put that disk back, or say where it "
               "is: specvm journal recover %s --disk %u=PATH",
               r->path, index, disk->location,
               disk->kind == JOURNAL_DISK_FILE
                   ? ", read-only or without its marker"
                   : "",
               word, index);
    return false;
}

/* Whether @image has taken the place that @other had. */
static bool recovery_is_in_place_of(Recovery *r, const Image *image,
                                    const JournalDisk *other)
{
    g_autofree char *location = image_location(image, r->path);

    if (!strcmp(location, other->location)) {
        return true;
    }
    /* libvirt numbers its nodes anew at each start. */
    if (image->name[0] && !strstart(image->name, "libvirt-", NULL) &&
        !strcmp(image->name, other->name)) {
        return true;
    }
    return other->stamp && image->kind == JOURNAL_DISK_FILE &&
           other->stamp == journal_file_stamp(image->path);
}

/* A copy may be newer, or have lost the fractions of its time. */
static bool recovery_finds_foreign_time(const Image *image,
                                        const JournalDisk *disk)
{
    struct stat status;
    uint64_t mtime;

    if (!disk->inode || image->kind != JOURNAL_DISK_FILE ||
        stat(image->path, &status)) {
        return false;
    }
    mtime = MAX(image_mtime(&status), 0);
    if (status.st_ino != disk->inode ||
        journal_file_stamp(image->path) != disk->stamp) {
        return mtime + COARSEST_TIME < disk->written_from;
    }
    return mtime < disk->written_from ||
           (disk->written_until && mtime > disk->written_until);
}

static bool recovery_finds_foreign_write(Recovery *r, unsigned index)
{
    const JournalDisk *disk = recovery_disk(r, index);

    return disk->has_bit
               ? !flag_has_own_bit(r->io->targets[index].flag, r->session)
               : recovery_finds_foreign_time(r->found[index], disk);
}

static bool recovery_refuse_foreign_write(Recovery *r, const Image *image,
                                          Error **errp)
{
    error_setg(errp,
               "another program has written to image '%s', or replaced it, "
               "while its last writes were in journal '%s'. Nothing was "
               "replayed. If it is meant to be as it is now, run 'specvm "
               "journal discard'. To have those writes all the same, run "
               "'specvm journal recover --overwrite'",
               image->path, r->path);
    return false;
}

static bool recovery_may_overwrite(const Image *image)
{
    return strstart(bdrv_get_node_name(image->bs), OVERWRITE_PREFIX, NULL);
}

/* For a disk that has records. */
static bool recovery_check_content(Recovery *r, unsigned index, Error **errp)
{
    ERRP_GUARD();
    const JournalDisk *disk = recovery_disk(r, index);
    const Image *image = r->found[index];
    DiskCipher **cipher = &r->io->targets[index].cipher;

    if (disk->key_check) {
        *cipher = cipher_new(image->bs, &r->scan->header, index, errp);
        if (!*errp && cipher_key_check(*cipher) != disk->key_check) {
            error_setg(errp,
                       "journal '%s' has encrypted writes for image '%s', "
                       "which has another key or none. Attach the image that "
                       "the VM had, with its secret",
                       r->path, image->path);
        }
    }
    return !*errp && (recovery_may_overwrite(image) ||
                      !recovery_finds_foreign_write(r, index) ||
                      recovery_refuse_foreign_write(r, image, errp));
}

/* The same, once it can be read. */
static bool recovery_check_witnesses(Recovery *r, unsigned index, Error **errp)
{
    const Image *image = r->found[index];
    int ret;

    if (recovery_may_overwrite(image)) {
        return true;
    }
    ret = journal_witnesses_agree(r->file, r->scan, &r->io->images, index);
    if (ret < 0) {
        error_setg_errno(errp, -ret, "cannot read '%s'", image->path);
        return false;
    }
    return ret || recovery_refuse_foreign_write(r, image, errp);
}

static bool recovery_check_found(Recovery *r, unsigned index, Error **errp)
{
    const JournalDisk *disk = recovery_disk(r, index);
    const Image *image = r->found[index];
    uint64_t size = image->bs->total_sectors * BDRV_SECTOR_SIZE;

    for (unsigned other = 0; other < r->count; other++) {
        if (other != index && r->found[other] &&
            recovery_is_in_place_of(r, image, recovery_disk(r, other))) {
            error_setg(errp,
                       "images '%s' and '%s' were swapped while journal '%s' "
                       "was undrained. Put them back",
                       image->path, r->found[other]->path, r->path);
            return false;
        }
    }
    if (size != disk->size) {
        error_setg(errp,
                   "image '%s' was resized from %" PRIu64 " to %" PRIu64
                   " bytes while journal '%s' was undrained. Give it its old "
                   "size and format again",
                   image->path, disk->size, size, r->path);
        return false;
    }
    return !journal_scan_count(r->scan, index) ||
           recovery_check_content(r, index, errp);
}

static bool recovery_check(Recovery *r, GPtrArray *images, Error **errp)
{
    for (unsigned i = 0; i < images->len; i++) {
        Image *image = images->pdata[i];

        if (!image_check_markers(image->bs, r->session, errp)) {
            return false;
        }
    }
    for (unsigned i = 0; i < r->count && !r->scan->header.drained; i++) {
        if (!(r->found[i] ? recovery_check_found(r, i, errp)
                          : recovery_check_absent(r, i, errp))) {
            return false;
        }
    }
    return true;
}

static BlockBackend *recovery_open_disk(BlockDriverState *bs, Error **errp)
{
    GRAPH_RDLOCK_GUARD_MAINLOOP();

    /* With -incoming.  No source runs on it, or the journal would be locked. */
    if (bdrv_is_inactive(bs) && bdrv_activate(bs, errp) < 0) {
        return NULL;
    }
    return blk_new_with_bs(bs, BLK_PERM_CONSISTENT_READ | BLK_PERM_WRITE,
                           BLK_PERM_CONSISTENT_READ, errp);
}

static bool recovery_is_flagged(Recovery *r, unsigned index)
{
    return r->found[index] &&
           flag_is_set_by(r->io->targets[index].flag, r->session);
}

static bool recovery_unflag(Recovery *r, JournalFault *fault)
{
    bool ok = true;

    for (unsigned i = 0; ok && i < r->count; i++) {
        JournalRequest request = { JOURNAL_UNFLAG, i };

        ok = !recovery_is_flagged(r, i) ||
             journal_run_requests(&r->io->images, &request, 1, fault);
    }
    return ok;
}

static bool recovery_write(Recovery *r, Error **errp)
{
    g_autofree BlockDriverState **nodes = g_new0(BlockDriverState *, r->count);
    JournalImages *images = &r->io->images;
    JournalFault fault;
    bool ok;

    for (unsigned i = 0; i < r->count; i++) {
        nodes[i] = r->found[i] ? r->found[i]->bs : NULL;
    }
    if (!spec_disk_guard->begin_replay(r->path, &r->scan->header, nodes,
                                       &images->guard, errp)) {
        return false;
    }
    ok = journal_recover(r->file, r->scan, images, &fault) &&
         recovery_unflag(r, &fault);
    g_clear_pointer(&images->guard, spec_disk_guard->end_replay);
    return ok || report_fault(fault.disk < r->count
                                  ? r->found[fault.disk]->path
                                  : report_own_file(r->path, &fault),
                              &fault, errp);
}

static bool recovery_replay(Recovery *r, Error **errp)
{
    g_autofree BlockBackend **writers = g_new0(BlockBackend *, r->count);
    g_autofree bool *inactive = g_new0(bool, r->count);
    ImageIO *io = r->io;
    bool ok = true;

    for (unsigned i = 0; ok && i < r->count; i++) {
        if (journal_scan_count(r->scan, i) || recovery_is_flagged(r, i)) {
            inactive[i] = bdrv_is_inactive(r->found[i]->bs);
            writers[i] = recovery_open_disk(r->found[i]->bs, errp);
            io->targets[i].child =
                writers[i] ? (BdrvChild *)blk_root(writers[i]) : NULL;
            ok = writers[i] && (!journal_scan_count(r->scan, i) ||
                                recovery_check_witnesses(r, i, errp));
        }
    }
    ok = ok && recovery_write(r, errp);

    for (unsigned i = 0; i < r->count; i++) {
        blk_unref(writers[i]);
        if (ok && inactive[i]) {
            ok = bdrv_inactivate(r->found[i]->bs, errp) >= 0;
        }
    }
    return ok;
}

static bool recovery_remove_markers(Recovery *r, Error **errp)
{
    for (unsigned i = 0; i < r->count; i++) {
        Image *image = r->found[i];
        int ret = image && image->kind == JOURNAL_DISK_FILE
                      ? journal_marker_remove(image->path)
                      : 0;

        if (ret < 0) {
            error_setg_errno(errp, -ret, "cannot remove the marker of '%s'",
                             image->path);
            return false;
        }
    }
    return true;
}

static bool recovery_is_needed(Recovery *r)
{
    bool needed = !r->scan->header.drained;

    for (unsigned i = 0; i < r->count; i++) {
        needed |= r->found[i] && (r->found[i]->kind == JOURNAL_DISK_FILE ||
                                  recovery_is_flagged(r, i));
    }
    return needed;
}

static bool recovery_run_scanned(Recovery *r, Error **errp)
{
    g_autoptr(GPtrArray) images = image_list_roots();
    g_autofree char *session = journal_session_name(&r->scan->header);
    g_autofree Image **found = g_new0(Image *, r->scan->header.disks->len);
    bool ok;

    r->session = session;
    r->count = r->scan->header.disks->len;
    r->found = found;
    r->io = image_io_new(r->count);
    ok = recovery_match(r, images, errp) &&
         (!recovery_is_needed(r) ||
          (recovery_check(r, images, errp) && recovery_replay(r, errp) &&
           recovery_remove_markers(r, errp)));
    image_io_free(r->io);
    return ok;
}

/*
 * Whether the journal's user can be the source of an incoming migration on
 * shared storage, which lets go of it when it starts to send.
 */
static bool recovery_may_have_source(void)
{
    g_autoptr(GPtrArray) images = image_list_roots();
    bool shared = false;

    for (unsigned i = 0; i < images->len; i++) {
        Image *image = images->pdata[i];
        g_autofree char *marker = journal_marker_path(image->path);

        shared |= image->kind == JOURNAL_DISK_ADDRESS || image->unmarked ||
                  g_file_test(marker, G_FILE_TEST_EXISTS);
    }
    return shared && runstate_check(RUN_STATE_INMIGRATE);
}

bool recovery_run(const char *path, Error **errp)
{
    g_autoptr(GError) error = NULL;
    Recovery r = { .path = path };
    bool ok;

    r.file = journal_file_open(path, JOURNAL_ACCESS_WRITE, &error);
    r.scan = r.file ? journal_scan(r.file, &error) : NULL;
    if (r.scan) {
        ok = recovery_run_scanned(&r, errp);
        journal_scan_free(r.scan);
    } else {
        ok = error->code == JOURNAL_ERROR_MISSING ||
             error->code == JOURNAL_ERROR_BLANK ||
             (error->code == JOURNAL_ERROR_LOCKED &&
              recovery_may_have_source()) ||
             report_journal_error(path, error, errp);
    }
    journal_file_close(r.file);
    return ok;
}
