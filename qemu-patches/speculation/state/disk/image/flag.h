/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Flags say in an image itself that it may lack writes, so they hold under any
 * name.  qcow2 has a feature bit, which all other programs heed.  A file has a
 * marker in an extended attribute, which only we do.  Main loop, unless noted.
 */
#ifndef SPECULATION_STATE_DISK_IMAGE_FLAG_H
#define SPECULATION_STATE_DISK_IMAGE_FLAG_H

#include "block/graph-lock.h"
#include "speculation/core/journal/store/marker.h"
#include "speculation/state/disk/image/image.h"

typedef struct ImageFlag {
    BlockDriverState *qcow2; /* the node that takes the bit, or NULL */
    int fd;                  /* of the image's file, or -1 */
    bool has_xattrs;
    /* What flag_co_set() sets. */
    char *marker;
    uint32_t tag;
} ImageFlag;

ImageFlag *flag_new(const Image *image);
void flag_free(ImageFlag *flag);

static inline bool flag_is_possible(const ImageFlag *flag)
{
    return flag->qcow2 || flag->has_xattrs;
}

void flag_set_marker(ImageFlag *flag, const JournalMarker *marker);

/* In the image's context.  The bit is durable only after a flush. */
int coroutine_fn GRAPH_RDLOCK flag_co_set(ImageFlag *flag, bool set);

/* Whether the image has a flag of @session. */
bool flag_is_set_by(const ImageFlag *flag, const char *session);

/* The same for the bit alone. */
bool flag_has_own_bit(const ImageFlag *flag, const char *session);

/* Whether this very node has the bit, and not from @session, if that is set. */
bool flag_has_foreign_bit(BlockDriverState *bs, const char *session);

/* NULL if the file has none. */
JournalMarker *flag_read_marker(const char *path);

#endif
