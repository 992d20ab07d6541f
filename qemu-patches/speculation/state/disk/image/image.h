/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What the journal needs to know about a block node.  Main loop only. */
#ifndef SPECULATION_STATE_DISK_IMAGE_IMAGE_H
#define SPECULATION_STATE_DISK_IMAGE_IMAGE_H

#include "qemu/timer.h"
#include "speculation/core/journal/store/format.h"

typedef struct Image {
    BlockDriverState *bs;
    JournalDiskKind kind;
    char *path;    /* of a file, without symbolic links; otherwise an address */
    char *name;    /* what the command line calls it; may be empty */
    bool unmarked; /* a file that can have no marker, known by its path */
} Image;

Image *image_new(BlockDriverState *bs);
void image_free(Image *image);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Image, image_free)

/* QEMU's working folder when it started. */
const char *image_start_folder(void);

/* The real path if @bs is a regular file that has a name, or NULL. */
char *image_file_path(BlockDriverState *bs);

/* An Image for each writable node that no other node uses, oldest first. */
GPtrArray *image_list_roots(void);

/* Also flushes what other processes have left in the host's cache. */
int image_flush(const Image *image);

static inline int64_t image_mtime(const struct stat *status)
{
    return CLAMP(status->st_mtim.tv_sec, 0, UINT32_MAX) *
               NANOSECONDS_PER_SECOND +
           status->st_mtim.tv_nsec;
}

/* Where it is, relative to @journal's folder if it is in there. */
char *image_location(const Image *image, const char *journal);

/* Appends it to a table from journal_disks_new(). */
void image_describe(const Image *image, const char *journal, GArray *disks);

#endif
