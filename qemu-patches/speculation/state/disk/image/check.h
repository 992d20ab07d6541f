/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Keeps an image that lacks writes from being used.  Main loop only. */
#ifndef SPECULATION_STATE_DISK_IMAGE_CHECK_H
#define SPECULATION_STATE_DISK_IMAGE_CHECK_H

/*
 * Refuses @bs if it, or a node below it, has a marker or flag of another
 * session than @session, which may be NULL.  An inactive node passes while
 * another QEMU has it: the source of a migration, which drains it before it
 * hands over.
 */
bool image_check_markers(BlockDriverState *bs, const char *session,
                         Error **errp);

#endif
