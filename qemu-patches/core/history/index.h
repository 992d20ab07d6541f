/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The file of a store's index: a header, and frames that each count whole or
 * not at all.  One thread at a time.  What returns an int gives 0 or -errno.
 */
#ifndef SPECULATION_CORE_HISTORY_INDEX_H
#define SPECULATION_CORE_HISTORY_INDEX_H

#include "speculation/core/history/codec.h"

typedef struct Index Index;

/* Returns false if the frame is invalid. */
typedef bool IndexReader(const uint8_t *frame, size_t length, void *opaque);

/*
 * Errors are in the domain JOURNAL_ERROR, and complete a sentence that begins
 * with the file's name.  Without a @path, frames go nowhere.
 */
Index *index_create(const char *path, GBytes *secret, GError **error);

/* Tries each of the GBytes in @secrets. */
Index *index_open(const char *path, GPtrArray *secrets, GError **error);
bool index_read(Index *index, IndexReader *reader, void *opaque,
                GError **error);

/* Notes the length, so that a file which is cut short later is noticed. */
void index_close(Index *index);
void index_free(Index *index);

Codec *index_codec(const Index *index);
uint64_t index_size(const Index *index);

/* Each is durable.  After a failure, the next call takes the frame's place. */
int index_append(Index *index, const GByteArray *frame);
int index_replace_all(Index *index, const GByteArray *frame);
/* Needs no room. */
int index_empty(Index *index);

#endif
