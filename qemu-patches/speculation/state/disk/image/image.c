/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Finds the file or address behind a block node. */
#include "qemu/osdep.h"

#include "block/block-io.h"
#include "block/block_int.h"
#include "qemu/cutils.h"
#include "speculation/base/config.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/core/journal/store/marker.h"
#include "speculation/state/disk/image/address.h"
#include "speculation/state/disk/image/image.h"

/* Where relative names on the command line start; -daemonize leaves it. */
static char *start_folder;

static void __attribute__((constructor)) image_note_start_folder(void)
{
    start_folder = g_get_current_dir();
}

const char *image_start_folder(void)
{
    return start_folder;
}

char *image_file_path(BlockDriverState *bs)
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
        image->path = address_of_node(leaf);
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
static void GRAPH_RDLOCK image_mark_written(BlockDriverState *bs)
{
    BdrvChild *child;

    qatomic_inc(&bs->write_gen);
    QLIST_FOREACH(child, &bs->children, next) {
        image_mark_written(child->bs);
    }
}

int image_flush(const Image *image)
{
    GRAPH_RDLOCK_GUARD_MAINLOOP();
    image_mark_written(image->bs);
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
