/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The restore points of one VM, in two files.
 *
 * A point begins as a cut, from which on the disks' blocks are saved before
 * they change.  It then gets the pages of RAM that differ from the point
 * before.  So a point needs the disks as they are now, and no other point.
 *
 * Thread-safe.  What returns an int waits for storage, gives 0 or a negative
 * errno, and changes nothing if it fails.  What does not is quick, and becomes
 * durable with the next call that is.
 */
#ifndef SPECULATION_CORE_HISTORY_STORE_H
#define SPECULATION_CORE_HISTORY_STORE_H

#include "speculation/core/history/blocks.h"
#include "speculation/core/history/key.h"

#define STORE_INDEX_SUFFIX "-index"

typedef struct Store Store;

/*
 * Errors are in the domain JOURNAL_ERROR, and complete a sentence that begins
 * with the store's name.  @secrets has GBytes.  Both lock the store.
 */
Store *store_open(const char *path, GPtrArray *secrets, GError **error);

/* In place of any that is there.  A @temporary one loses its name at once. */
Store *store_create(const char *path, bool temporary, GBytes *secret,
                    GError **error);

/* Unlocks it.  What would write fails with -ESHUTDOWN from now on. */
void store_close(Store *store);

Store *store_ref(Store *store);
void store_unref(Store *store);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Store, store_unref)

bool store_is_encrypted(Store *store);

/* Of both files. */
uint64_t store_size(Store *store);

int store_flush(Store *store);

/* Small facts of the owner's.  A NULL @value removes one. */
void store_set_note(Store *store, const char *key, GBytes *value);
GBytes *store_get_note(Store *store, const char *key);
GStrv store_note_keys(Store *store, const char *prefix);

/* The space of that name.  0 if it has none yet, unless it is to @add one. */
uint32_t store_space(Store *store, const char *name, bool is_disk, bool add);

/* Cuts and points */

uint64_t store_new_id(Store *store);

/* The images have all writes up to this moment, and no later one. */
void store_cut(Store *store, uint64_t id);

typedef struct StorePoint {
    uint64_t id;
    uint64_t size; /* that has been stored for it */
    GBytes *label;
} StorePoint;

/* Of StorePoint, the oldest first. */
GArray *store_list(Store *store);

/* Removes a point, and frees its room. */
int store_forget(Store *store, uint64_t id);

/* The same for a cut that will not become a point.  Waits for storage. */
void store_abandon(Store *store, uint64_t id);

/* Removes every point and cut, also when storage is full.  The notes stay. */
int store_forget_all(Store *store);

/* Frees what room it can.  Waits for storage. */
void store_tidy(Store *store);

/* Writing */

/* Blocks on their way into the store. */
typedef struct StoreBatch StoreBatch;

StoreBatch *store_batch_new(Store *store);
void store_batch_free(StoreBatch *batch);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(StoreBatch, store_batch_free)

/* @data has a block for each key, or is NULL for zeroes.  See BlockRoom. */
int store_batch_add(StoreBatch *batch, const uint64_t *keys, size_t count,
                    const uint8_t *data, BlockRoom room);
size_t store_batch_length(const StoreBatch *batch);

/*
 * The first key from @key up to @end that is, or is not, saved for the newest
 * cut; or @end.  Without a cut, all are.
 */
uint64_t store_find_saved(Store *store, uint64_t key, uint64_t end, bool saved);

/* Saves blocks of disks for the newest cut.  The images may then change. */
int store_save(StoreBatch *batch);

/*
 * For a batch that will hold RAM.  Returns keys whose newest copy has changed
 * since the last call, other than by store_publish(); or NULL for all.
 */
GArray *store_batch_begin_ram(StoreBatch *batch);

/*
 * Makes the oldest cut that is no point a point, with the batch's RAM.
 * -EAGAIN: a forgotten point has taken RAM with it since the batch began.
 */
int store_publish(StoreBatch *batch, uint64_t id, GBytes *label);

/* Reading */

typedef enum StoreWhere {
    STORE_IN_DISK, /* it has not changed since */
    STORE_ZERO,
    STORE_DATA,
} StoreWhere;

/*
 * Blocks as they were at a point.  Either of @where and @data may be NULL.
 * -ENOENT: the point has gone.  -EBADMSG: it is damaged.
 */
int store_read(Store *store, uint64_t id, const uint64_t *keys, size_t count,
               StoreWhere *where, uint8_t *data);

/* The keys that may differ between two points, in order.  NULL if one has gone.
 */
GArray *store_changes(Store *store, uint64_t one, uint64_t other);

#endif
