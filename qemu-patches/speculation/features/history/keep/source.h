/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A point that is being read, and where its blocks belong in the VM. */
#ifndef SPECULATION_FEATURES_HISTORY_KEEP_SOURCE_H
#define SPECULATION_FEATURES_HISTORY_KEEP_SOURCE_H

#include "speculation/features/history/archive/chunk.h"
#include "speculation/features/history/archive/points.h"

typedef struct SourceRam {
    uint32_t space;
    size_t pages;
} SourceRam;

typedef struct Source {
    Pin *point;
    char *name;
    GBytes *head;
    GBytes *description; /* the VM's own, which the point fits */
    GArray *rams;        /* of SourceRam */
    GPtrArray *disks;    /* of PastDisk */
} Source;

/*
 * For a job.  @name may be NULL, as for points_find().  Fails if the point is
 * lost, or does not fit the VM.
 */
Source *source_find(const char *name, Error **errp);

/* The same for a point that has just been kept.  Takes @point and @name. */
Source *source_new(Pin *point, char *name, Error **errp);

/* The rest is for any thread without the BQL. */

void source_free(Source *source);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Source, source_free)

/* The keys, as in a chunk, that may differ from @other.  NULL if it has gone.
 */
GArray *source_changes(const Source *source, const Pin *other);

/* Fills in the data for the keys of @chunk, which are valid and in order. */
bool source_read(const Source *source, Chunk *chunk, Error **errp);

typedef bool ChunkUser(Chunk *chunk, void *opaque, Error **errp);

/* Reads so many keys, a chunk at a time. */
bool source_read_all(const Source *source, const uint64_t *keys, size_t count,
                     ChunkUser *use, void *opaque, Error **errp);

#endif
