/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Looks for markers and flags of other sessions, and says how to recover. */
#include "qemu/osdep.h"

#include "block/block-io.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/state/disk/image/check.h"
#include "speculation/state/disk/image/flag.h"

/* Where block/file-posix.c locks an image that it may write to. */
#define WRITE_LOCK_BYTE 101

#define GIVE_UP "give up those writes with 'specvm journal discard'"

/* Whether a QEMU is writing to the image. */
static bool check_image_is_locked(const char *path)
{
    int fd = qemu_open_old(path, O_RDONLY);
    bool locked =
        fd >= 0 && qemu_lock_fd_test(fd, WRITE_LOCK_BYTE, 1, true) == -EAGAIN;

    if (fd >= 0) {
        qemu_close(fd);
    }
    return locked;
}

static bool check_journal_is_locked(const JournalMarker *marker)
{
    g_autoptr(GError) error = NULL;

    journal_file_close(
        journal_file_open(marker->journal, JOURNAL_ACCESS_READ, &error));
    return error && error->code == JOURNAL_ERROR_LOCKED;
}

static bool check_marker(const char *path, const JournalMarker *marker,
                         const char *session, bool inactive, Error **errp)
{
    if (!marker || !g_strcmp0(marker->session, session) ||
        (inactive &&
         (check_image_is_locked(path) || check_journal_is_locked(marker)))) {
        return true;
    }

    if (!g_file_test(marker->journal, G_FILE_TEST_EXISTS) && !session) {
        error_setg(errp,
                   "image '%s' is undrained, and its journal is missing from "
                   "'%s'. Give its new place with journal=PATH, or " GIVE_UP,
                   path, marker->journal);
    } else {
        error_setg(errp,
                   "image '%s' is undrained: its last writes are in journal "
                   "'%s', %s. Run 'specvm journal recover' on that journal, "
                   "or " GIVE_UP,
                   path, marker->journal,
                   session ? "and the journal here is another VM's or from "
                             "another run"
                           : "which cannot be replayed here");
    }
    return false;
}

static bool check_file(const char *path, const char *session, bool inactive,
                       Error **errp)
{
    g_autoptr(GError) error = NULL;
    g_autoptr(JournalMarker) beside = journal_marker_read(path, &error);
    g_autoptr(JournalMarker) within = flag_read_marker(path);

    if (error) {
        error_setg(errp, "%s", error->message);
        return false;
    }
    return check_marker(path, beside, session, inactive, errp) &&
           check_marker(path, within, session, inactive, errp);
}

static bool check_has_marker(const Image *image)
{
    g_autoptr(JournalMarker) marker = journal_marker_read(image->path, NULL);

    return marker;
}

static bool check_bit(BlockDriverState *bs, const char *session, Error **errp)
{
    g_autoptr(Image) image = NULL;

    if (!flag_has_foreign_bit(bs, session)) {
        return true;
    }
    image = image_new(bs);
    if (bdrv_is_inactive(bs) &&
        (image->kind != JOURNAL_DISK_FILE ||
         check_image_is_locked(image->path) || check_has_marker(image))) {
        return true;
    }
    error_setg(errp,
               "image '%s' is undrained: its last writes are in the journal of "
               "the VM that had it last. Run 'specvm journal recover' on that "
               "journal, or " GIVE_UP,
               image->path);
    return false;
}

bool image_check_markers(BlockDriverState *bs, const char *session,
                         Error **errp)
{
    g_autofree char *path = image_file_path(bs);
    BdrvChild *child;

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    if (path && !check_file(path, session, bdrv_is_inactive(bs), errp)) {
        return false;
    }
    QLIST_FOREACH(child, &bs->children, next) {
        if (!image_check_markers(child->bs, session, errp)) {
            return false;
        }
    }
    /* Last, since a marker can name the journal. */
    return check_bit(bs, session, errp);
}
