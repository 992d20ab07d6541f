/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What a store's index says, in memory.  It changes only by records, so reading
 * the index again gives the same.  For store.c.
 *
 * A cut is a moment, and cuts are in the order of the host's time, whatever
 * rewinds have come between them.  Each has the old contents of what has
 * changed before the next.  So a block at a cut is in the first cut from there
 * on that has it; or else, in its disk or in the newest copy of RAM.
 */
#ifndef SPECULATION_CORE_HISTORY_CUTS_H
#define SPECULATION_CORE_HISTORY_CUTS_H

#include "speculation/core/history/blocks.h"
#include "speculation/core/history/key.h"

#define ENTRY_BYTES (8 + BLOCK_NAME_BYTES)

/* A record is its type (1), a number (8), a length (8), and so many bytes. */
typedef enum RecordType {
    RECORD_CUT = 1, /* adds the cut with that id */
    RECORD_OLD,     /* entries that the cut gets unless it has their keys */
    RECORD_NEWEST,  /* entries for RAM; the cut, if any, gets the old ones */
    RECORD_LABEL,   /* makes the cut a point */
    RECORD_SIZE,    /* bytes (8) that were stored for the cut */
    RECORD_FORGET,  /* removes the cut */
    RECORD_MOVE,    /* the new names of blocks */
    RECORD_NOTE,    /* a key of that length and its value; none removes it */
    RECORD_LAST_ID, /* no cut will have an id up to this */
} RecordType;

typedef struct Cut {
    uint64_t id;
    GBytes *label; /* NULL until it has its RAM, and so is a point */
    uint64_t size;
    GHashTable *old; /* from a key to a Block */
} Cut;

typedef struct Cuts {
    GMutex lock; /* for all; cuts_apply() drops it now and then */
    Blocks *blocks;
    GPtrArray *list;   /* of Cut, the oldest first */
    GPtrArray *newest; /* for each space of RAM, a GPtrArray of Block */
    GHashTable *notes; /* from text to GBytes */
    uint64_t last_id;
    uint64_t entries; /* about how many a fresh index would have */

    /* The keys for which @newest has gone back, since a point was forgotten. */
    GArray *reverted;
    bool is_all_reverted;
    uint64_t reversions;
} Cuts;

void cuts_init(Cuts *cuts, Blocks *blocks);
void cuts_destroy(Cuts *cuts);

/* All of these need the lock. */

/* Its place in the list, or -1. */
int cuts_find(const Cuts *cuts, uint64_t id);

static inline Cut *cuts_at(const Cuts *cuts, int index)
{
    return cuts->list->pdata[index];
}

/* NULL if no cut is a point. */
Cut *cuts_newest_point(const Cuts *cuts);

Block *cuts_newest_block(const Cuts *cuts, uint64_t key);

/* The block at cut @index.  Returns false if only its disk has it. */
bool cuts_look_up(const Cuts *cuts, int index, uint64_t key, Block **block);

/* @records are untrusted.  Those that are @read also give blocks their places.
 */
bool cuts_apply(Cuts *cuts, const uint8_t *records, size_t length, bool read);

/* Appends the records that make all of it anew. */
void cuts_describe(Cuts *cuts, GByteArray *records);

/* These two need no lock. */
void record_append(GByteArray *records, RecordType type, uint64_t number,
                   const void *bytes, size_t length);
void record_append_note(GByteArray *records, const char *key, GBytes *value);

void entry_append(GByteArray *entries, Blocks *blocks, uint64_t key,
                  const Block *block);

#endif
