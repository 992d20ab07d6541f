/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Tells from the host's file system whether images have been left alone. */
#ifndef SPECULATION_STATE_DISK_COPY_STAMPS_H
#define SPECULATION_STATE_DISK_COPY_STAMPS_H

/* All the files and addresses below some disks, with backing chains. */
typedef struct ImageFiles ImageFiles;

/* Main loop.  The result outlasts the images. */
ImageFiles *image_files_list(GPtrArray *backends);
void image_files_free(ImageFiles *files);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(ImageFiles, image_files_free)

/* A digest of which they are.  NULL if that cannot be told. */
char *image_files_identity(const ImageFiles *files);

/*
 * A digest that any later write to one of them changes, whatever is done to its
 * mtime.  NULL if there is none, as for a block device.
 */
char *image_files_stamp(const ImageFiles *files);

#endif
