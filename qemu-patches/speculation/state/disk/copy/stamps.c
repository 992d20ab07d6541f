/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Tells from the host's file system whether images have been left alone. */
#include "qemu/osdep.h"

#include "block/block_int.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/state/disk/copy/stamps.h"
#include "speculation/state/disk/image/image.h"
#include "system/block-backend.h"

/* The kernel's clock for file times ticks at least so often. */
#define TICK_US 10000

/* The bytes that QEMU locks in an image, for what it does and what it shares.
 */
#define LOCKS_START 100
#define LOCKS_LENGTH 200

struct ImageFiles {
    GPtrArray *paths;
    GString *identity;
    bool are_unknown; /* temporary, or no longer under their names */
    bool have_stamps;
};

/* A file that has taken the name of an open image has none of its locks. */
static bool image_is_still_there(const Image *image)
{
    int fd = qemu_open_old(image->path, O_RDONLY);
    bool is_locked = fd >= 0 && qemu_lock_fd_test(fd, LOCKS_START, LOCKS_LENGTH,
                                                  true) == -EAGAIN;

    if (fd >= 0) {
        qemu_close(fd);
    }
    return is_locked;
}

static void GRAPH_RDLOCK image_files_add(ImageFiles *files,
                                         BlockDriverState *bs)
{
    g_autoptr(Image) image = NULL;
    BdrvChild *child;

    QLIST_FOREACH(child, &bs->children, next) {
        image_files_add(files, child->bs);
    }
    if (!QLIST_EMPTY(&bs->children)) {
        return;
    }
    image = image_new(bs);
    g_string_append_printf(
        files->identity, "%s %" PRIu64 "\n", image->path,
        image->kind == JOURNAL_DISK_FILE ? journal_file_stamp(image->path) : 0);
    g_ptr_array_add(files->paths, g_strdup(image->path));
    files->are_unknown |=
        image->kind == JOURNAL_DISK_TEMPORARY ||
        (image->kind == JOURNAL_DISK_FILE && !bdrv_is_inactive(bs) &&
         !image_is_still_there(image));
    /* A power cut can take unflushed data, and leave the times. */
    files->have_stamps &=
        image->kind == JOURNAL_DISK_FILE && !(bs->open_flags & BDRV_O_NO_FLUSH);
}

ImageFiles *image_files_list(GPtrArray *backends)
{
    ImageFiles *files = g_new(ImageFiles, 1);

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    *files = (ImageFiles){
        .paths = g_ptr_array_new_with_free_func(g_free),
        .identity = g_string_new(""),
        .have_stamps = true,
    };
    for (guint i = 0; i < backends->len; i++) {
        BlockDriverState *bs = blk_bs(backends->pdata[i]);

        g_string_append_printf(files->identity, "%" PRId64 "\n",
                               bs->total_sectors);
        image_files_add(files, bs);
    }
    return files;
}

void image_files_free(ImageFiles *files)
{
    g_ptr_array_unref(files->paths);
    g_string_free(files->identity, true);
    g_free(files);
}

static char *digest(const GString *text)
{
    return g_compute_checksum_for_string(G_CHECKSUM_SHA256, text->str, -1);
}

char *image_files_identity(const ImageFiles *files)
{
    return files->are_unknown ? NULL : digest(files->identity);
}

static bool stamp_file(const char *path, GString *stamps)
{
    /* NFS asks the server when a file is opened. */
    int fd = qemu_open_old(path, O_RDONLY);
    struct stat status;
    bool found = fd >= 0 && !fstat(fd, &status);
    int64_t age_us;

    if (fd >= 0) {
        qemu_close(fd);
    }
    /* With whole seconds, the next write might not show. */
    if (!found || !status.st_ctim.tv_nsec) {
        return false;
    }
    age_us = g_get_real_time() - status.st_ctim.tv_sec * G_USEC_PER_SEC -
             status.st_ctim.tv_nsec / SCALE_US;
    if (age_us < TICK_US) {
        g_usleep(MIN(TICK_US - age_us, TICK_US));
    }
    g_string_append_printf(
        stamps, "%ju %jd %" PRId64 " %jd.%ld\n", (uintmax_t)status.st_ino,
        (intmax_t)status.st_size, image_mtime(&status),
        (intmax_t)status.st_ctim.tv_sec, status.st_ctim.tv_nsec);
    return true;
}

char *image_files_stamp(const ImageFiles *files)
{
    g_autoptr(GString) stamps = g_string_new("");
    bool ok = files->have_stamps;

    for (guint i = 0; ok && i < files->paths->len; i++) {
        ok = stamp_file(files->paths->pdata[i], stamps);
    }
    return ok ? digest(stamps) : NULL;
}
