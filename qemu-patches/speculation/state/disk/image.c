/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Finds the file or address behind a block node, and the markers beside it. */
#include "qemu/osdep.h"

#include "block/block-io.h"
#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "speculation/base/config.h"
#include "speculation/core/journal/file.h"
#include "speculation/core/journal/marker.h"
#include "speculation/state/disk/flag.h"
#include "speculation/state/disk/image.h"

/* Where block/file-posix.c locks an image that it may write to. */
#define WRITE_LOCK_BYTE 101

#define GIVE_UP "give up those writes with 'specvm journal discard'"

/* Where relative names on the command line start; -daemonize leaves it. */
static char *start_folder;

static void __attribute__((constructor)) image_note_start_folder(void)
{
    start_folder = g_get_current_dir();
}

/* The real path if @bs is a regular file that has a name, or NULL. */
static char *image_file_path(BlockDriverState *bs)
{
    g_autofree char *from_start = NULL;
    const char *path = bs->filename;

    if (!bs->drv || strcmp(bs->drv->format_name, "file")) {
        return NULL;
    }
    if (!g_path_is_absolute(path)) {
        from_start = g_build_filename(start_folder, path, NULL);
        path = g_file_test(from_start, G_FILE_TEST_EXISTS) ? from_start : path;
    }
    return g_file_test(path, G_FILE_TEST_IS_REGULAR) ? realpath(path, NULL)
                                                     : NULL;
}

Image *image_new(BlockDriverState *bs)
{
    Image *image = g_new0(Image, 1);
    const char *name = bdrv_get_device_or_node_name(bs);
    BlockDriverState *leaf = bs;

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    while (bdrv_primary_bs(leaf)) {
        leaf = bdrv_primary_bs(leaf);
    }
    bdrv_refresh_filename(leaf);

    image->bs = bs;
    /* QEMU makes up the names with a '#' anew at each start. */
    image->name = g_strdup(name[0] == '#' ? "" : name);
    if (((bs->open_flags | leaf->open_flags) & BDRV_O_TEMPORARY) ||
        (leaf->drv && strstart(leaf->drv->format_name, "null-", NULL))) {
        image->kind = JOURNAL_DISK_TEMPORARY;
    } else {
        image->path = image_file_path(leaf);
        image->kind = image->path ? JOURNAL_DISK_FILE : JOURNAL_DISK_ADDRESS;
        image->unmarked = image->path && spec_config && spec_config->journal &&
                          !journal_marker_is_possible(image->path);
    }
    if (!image->path) {
        image->path = g_strdup(leaf->filename);
    }
    return image;
}

void image_free(Image *image)
{
    g_free(image->path);
    g_free(image->name);
    g_free(image);
}

GPtrArray *image_list_roots(void)
{
    GPtrArray *images =
        g_ptr_array_new_with_free_func((GDestroyNotify)image_free);
    BlockDriverState *bs = NULL;

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    while ((bs = bdrv_next_all_states(bs))) {
        bool used = false;
        BdrvChild *parent;

        QLIST_FOREACH(parent, &bs->parents, next_parent) {
            used |= parent->klass->parent_is_bds;
        }
        if (bs->drv && !used && !bdrv_is_read_only(bs)) {
            g_ptr_array_add(images, image_new(bs));
        }
    }
    return images;
}

/* The block layer skips the flush of a node that it has not written to. */
static void GRAPH_RDLOCK image_take_for_written(BlockDriverState *bs)
{
    BdrvChild *child;

    qatomic_inc(&bs->write_gen);
    QLIST_FOREACH(child, &bs->children, next) {
        image_take_for_written(child->bs);
    }
}

int image_flush(const Image *image)
{
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    image_take_for_written(image->bs);
    return bdrv_flush(image->bs);
}

char *image_location(const Image *image, const char *journal)
{
    g_autofree char *directory = g_path_get_dirname(journal);
    g_autofree char *folder = g_strconcat(directory, "/", NULL);
    g_autofree char *socket = g_strconcat("socket=", folder, NULL);
    g_auto(GStrv) parts = g_strsplit(image->path, socket, 2);
    const char *rest;

    if (image->kind == JOURNAL_DISK_FILE) {
        return g_strdup(strstart(image->path, folder, &rest) ? rest
                                                             : image->path);
    }
    return g_strjoinv("socket=", parts);
}

void image_describe(const Image *image, const char *journal, GArray *disks)
{
    JournalDisk disk = {
        .kind = image->unmarked ? JOURNAL_DISK_ADDRESS : image->kind,
        .size = image->bs->total_sectors * BDRV_SECTOR_SIZE,
        .name = g_strdup(image->name),
        .location = image->unmarked ? g_strdup(image->path)
                                    : image_location(image, journal),
    };
    BlockDriver *driver;

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    driver = bdrv_skip_filters(image->bs)->drv;
    disk.format =
        g_strdup(driver && driver->is_format ? driver->format_name : "raw");
    if (image->kind == JOURNAL_DISK_FILE) {
        disk.stamp = journal_file_stamp(image->path);
    }
    g_array_append_val(disks, disk);
}

/* Whether a QEMU is writing to the image. */
static bool image_is_locked(const char *path)
{
    int fd = qemu_open_old(path, O_RDONLY);
    bool locked =
        fd >= 0 && qemu_lock_fd_test(fd, WRITE_LOCK_BYTE, 1, true) == -EAGAIN;

    if (fd >= 0) {
        qemu_close(fd);
    }
    return locked;
}

static bool image_journal_is_locked(const JournalMarker *marker)
{
    g_autoptr(GError) error = NULL;

    journal_file_close(
        journal_file_open(marker->journal, JOURNAL_ACCESS_READ, &error));
    return error && error->code == JOURNAL_ERROR_LOCKED;
}

static bool image_check_marker(const char *path, const JournalMarker *marker,
                               const char *session, bool inactive, Error **errp)
{
    if (!marker || !g_strcmp0(marker->session, session) ||
        (inactive &&
         (image_is_locked(path) || image_journal_is_locked(marker)))) {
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

static bool image_check_file(const char *path, const char *session,
                             bool inactive, Error **errp)
{
    g_autoptr(GError) error = NULL;
    g_autoptr(JournalMarker) beside = journal_marker_read(path, &error);
    g_autoptr(JournalMarker) within = flag_read_marker(path);

    if (error) {
        error_setg(errp, "%s", error->message);
        return false;
    }
    return image_check_marker(path, beside, session, inactive, errp) &&
           image_check_marker(path, within, session, inactive, errp);
}

static bool image_has_marker(const Image *image)
{
    g_autoptr(JournalMarker) marker = journal_marker_read(image->path, NULL);

    return marker;
}

static bool image_check_bit(BlockDriverState *bs, const char *session,
                            Error **errp)
{
    g_autoptr(Image) image = NULL;

    if (!flag_has_foreign_bit(bs, session)) {
        return true;
    }
    image = image_new(bs);
    if (bdrv_is_inactive(bs) &&
        (image->kind != JOURNAL_DISK_FILE || image_is_locked(image->path) ||
         image_has_marker(image))) {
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
    if (path && !image_check_file(path, session, bdrv_is_inactive(bs), errp)) {
        return false;
    }
    QLIST_FOREACH(child, &bs->children, next) {
        if (!image_check_markers(child->bs, session, errp)) {
            return false;
        }
    }
    /* Last, since a marker can name the journal. */
    return image_check_bit(bs, session, errp);
}
