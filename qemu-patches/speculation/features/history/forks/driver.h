/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A disk that another QEMU has shared, as a block node. */
#ifndef SPECULATION_FEATURES_HISTORY_FORKS_DRIVER_H
#define SPECULATION_FEATURES_HISTORY_FORKS_DRIVER_H

#include "speculation/features/history/forks/layer.h"

/* Never freed once it has a node. */
typedef struct SharedDisk {
    char *name; /* of its device */
    unsigned place;
    uint64_t size;
    bool is_encrypted;
    DiskLayer *own;    /* takes the writes; NULL if it is read-only */
    GPtrArray *layers; /* below that, the newest first */
    int parent;        /* the socket that has the rest; or -1 if that is zero */
} SharedDisk;

/* Main loop.  @node_name may be NULL. */
BlockDriverState *shared_disk_open(SharedDisk *disk, const char *node_name,
                                   Error **errp);

/* Blocks.  Any thread.  0 or a negative errno. */
int shared_disk_read(SharedDisk *disk, uint64_t first, uint64_t count,
                     uint8_t *data);

#endif
