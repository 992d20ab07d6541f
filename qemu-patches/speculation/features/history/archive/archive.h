/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's one store of restore points: where it is, and how large.  BQL. */
#ifndef SPECULATION_FEATURES_HISTORY_ARCHIVE_ARCHIVE_H
#define SPECULATION_FEATURES_HISTORY_ARCHIVE_ARCHIVE_H

#include "speculation/core/history/store.h"

/* A reference, or NULL while there is none.  Any thread. */
Store *archive_get(void);

/* The store of the journal at @journal.  Succeeds if there is none. */
bool archive_open(const char *journal, GPtrArray *secrets, GError **error);

/* In place of any that there is.  Without @journal it ends with QEMU. */
bool archive_create(const char *journal, GBytes *secret, Error **errp);

void archive_close(void);

/* Closes it, and removes its files. */
bool archive_remove(const char *journal, Error **errp);

char *archive_path(const char *journal);

/* Whether its files have been removed while it was open. */
bool archive_has_vanished(void);

void archive_set_limit(uint64_t limit);

/* Any thread.  A guest's write may use some of what a keep must leave. */
BlockRoom archive_room(bool for_guest);

/* A new file without a name, beside the journal if there is one.  Any thread.
 */
int archive_scratch_file(Error **errp);

/* Whether the file system of @fd has more than its reserve.  Any thread. */
bool archive_has_room(int fd);

/* Sets @errp from a negative errno of the store.  Returns false. */
bool archive_fail(int ret, Error **errp);

/* Notes as GVariants.  The getter gives NULL if there is none.  Any thread. */
GVariant *note_get(Store *store, const char *key, const char *type);
void note_set(Store *store, const char *key, GVariant *value);

/* Between a GVariant, which may be floating, and its little-endian bytes. */
GBytes *variant_to_bytes(GVariant *value);
GVariant *variant_from_bytes(GBytes *bytes, const char *type);

#endif
