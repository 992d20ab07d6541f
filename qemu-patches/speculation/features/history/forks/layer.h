/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Some blocks of a fork's disk, in a sparse file without a name.  It goes with
 * the last QEMU that has it open.  Those of an encrypted disk have a key that
 * is only in memory.  Counts are in blocks, and errors are negative errnos.
 */
#ifndef SPECULATION_FEATURES_HISTORY_FORKS_LAYER_H
#define SPECULATION_FEATURES_HISTORY_FORKS_LAYER_H

#include "speculation/features/history/forks/wire.h"

typedef struct DiskLayer DiskLayer;

DiskLayer *layer_new(uint64_t blocks, bool encrypted, Error **errp);

/* A finished one, which another QEMU has sent. */
DiskLayer *layer_receive(WireMessage *message, uint64_t blocks, Error **errp);
bool layer_send(DiskLayer *layer, int socket, Error **errp);

DiskLayer *layer_ref(DiskLayer *layer);
void layer_unref(DiskLayer *layer);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(DiskLayer, layer_unref)

/* An empty array for references. */
GPtrArray *layers_array_new(void);

typedef enum LayerKind {
    LAYER_ABSENT,
    LAYER_ZERO,
    LAYER_DATA,
} LayerKind;

/* Of the block @first.  Shortens *@count to the blocks that are alike. */
LayerKind layer_look(const DiskLayer *layer, uint64_t first, uint64_t *count);

/* Blocks of the kind data. */
int layer_read(DiskLayer *layer, uint64_t first, size_t count, uint8_t *data);

/* One writer at a time.  @data is NULL for zeroes. */
int layer_write(DiskLayer *layer, uint64_t first, uint64_t count,
                const uint8_t *data);

/* For one that others are to read, after the last write. */
int layer_finish(DiskLayer *layer);

bool layer_has_room(const DiskLayer *layer);

/* Appends the keys of the blocks that it has, as those of disk @place. */
void layer_list(const DiskLayer *layer, unsigned place, GArray *keys);

#endif
