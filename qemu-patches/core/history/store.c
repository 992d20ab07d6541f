/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Turns each change into records, makes them durable, and then applies them. */
#include "speculation/core/history/store.h"

#include <errno.h>
#include <unistd.h>

#include "speculation/core/bytes.h"
#include "speculation/core/history/cuts.h"
#include "speculation/core/history/index.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/core/journal/store/format.h"

/* The index is written anew at twice its need and this much more. */
#define INDEX_SLACK (1024 * 1024)
/* A frame is a GByteArray. */
#define MAX_ENTRIES (G_MAXINT / ENTRY_BYTES)

struct Store {
    JournalFile *file;
    Index *index;
    Blocks *blocks;
    Cuts cuts;

    /* Under cuts.lock */
    GByteArray *unlogged; /* records that have been applied already */
    GPtrArray *waiting;   /* StoreBatch, for store_save() */
    uint64_t index_size;

    /*
     * Taken before cuts.lock, to write the index or to change any cut.  Only
     * the list of cuts and the notes can grow without it.
     */
    GMutex writing;
    bool is_closed;
};

typedef struct Entry {
    uint64_t key;
    Block *block;
} Entry;

struct StoreBatch {
    Store *store;
    GArray *entries;
    uint64_t added;
    uint64_t reversions;
    int result; /* of store_save(), which another thread may do for it */
};

#define LOCK(store) \
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&(store)->cuts.lock)
#define LOCK_WRITING(store) \
    g_autoptr(GMutexLocker) writing = g_mutex_locker_new(&(store)->writing)

/* Records */

/* Needs cuts.lock. */
static void store_apply_unlogged(Store *store, const GByteArray *records)
{
    g_byte_array_append(store->unlogged, records->data, records->len);
    cuts_apply(&store->cuts, records->data, records->len, false);
}

static void store_apply_simple(Store *store, RecordType type, uint64_t number)
{
    g_autoptr(GByteArray) records = g_byte_array_new();

    record_append(records, type, number, NULL, 0);
    store_apply_unlogged(store, records);
}

/* The rest of this part needs @writing. */

static void store_logged(Store *store, size_t unlogged)
{
    g_byte_array_remove_range(store->unlogged, 0, unlogged);
    store->index_size = index_size(store->index);
}

static int store_commit(Store *store, const GByteArray *records)
{
    g_autoptr(GByteArray) frame = g_byte_array_new();
    size_t unlogged;
    int result;

    if (store->is_closed) {
        return -ESHUTDOWN;
    }
    g_mutex_lock(&store->cuts.lock);
    unlogged = store->unlogged->len;
    g_byte_array_append(frame, store->unlogged->data, unlogged);
    g_mutex_unlock(&store->cuts.lock);
    g_byte_array_append(frame, records->data, records->len);

    result = frame->len ? index_append(store->index, frame) : 0;
    if (result >= 0) {
        LOCK(store);

        store_logged(store, unlogged);
        cuts_apply(&store->cuts, records->data, records->len, false);
    }
    return result;
}

static void store_shorten_index(Store *store)
{
    g_autoptr(GByteArray) frame = g_byte_array_new();
    size_t unlogged;

    g_mutex_lock(&store->cuts.lock);
    if (store->is_closed || store->cuts.entries > MAX_ENTRIES ||
        store->index_size <
            2 * store->cuts.entries * ENTRY_BYTES + INDEX_SLACK) {
        g_mutex_unlock(&store->cuts.lock);
        return;
    }
    cuts_describe(&store->cuts, frame);
    unlogged = store->unlogged->len;
    g_mutex_unlock(&store->cuts.lock);

    if (index_replace_all(store->index, frame) >= 0) {
        LOCK(store);

        store_logged(store, unlogged);
    }
}

static void store_free_room(Store *store, bool eager)
{
    for (;;) {
        g_autoptr(GByteArray) names = g_byte_array_new();
        g_autoptr(GByteArray) records = g_byte_array_new();

        blocks_trim(store->blocks);
        if (blocks_move(store->blocks, eager, names) < 0 || !names->len) {
            break;
        }
        record_append(records, RECORD_MOVE, 0, names->data, names->len);
        if (store_commit(store, records) < 0) {
            break;
        }
    }
    store_shorten_index(store);
}

/* Opening and closing */

static Store *store_new(JournalFile *file, Index *index)
{
    Store *store = g_atomic_rc_box_new0(Store);

    store->file = file;
    store->index = index;
    store->blocks = blocks_new(file, index_codec(index));
    store->unlogged = g_byte_array_new();
    store->waiting = g_ptr_array_new();
    cuts_init(&store->cuts, store->blocks);
    g_mutex_init(&store->writing);
    return store;
}

static void store_clear(void *opaque)
{
    Store *store = opaque;

    cuts_destroy(&store->cuts);
    blocks_free(store->blocks);
    index_free(store->index);
    journal_file_close(store->file);
    g_byte_array_unref(store->unlogged);
    g_ptr_array_unref(store->waiting);
    g_mutex_clear(&store->writing);
}

Store *store_ref(Store *store)
{
    return g_atomic_rc_box_acquire(store);
}

void store_unref(Store *store)
{
    g_atomic_rc_box_release_full(store, store_clear);
}

static bool store_read_frame(const uint8_t *frame, size_t length, void *opaque)
{
    Store *store = opaque;
    LOCK(store);

    return cuts_apply(&store->cuts, frame, length, true);
}

/* A crash has cut their keeps short. */
static void store_abandon_unfinished(Store *store)
{
    LOCK(store);

    store->index_size = index_size(store->index);
    for (int index = store->cuts.list->len - 1; index >= 0; index--) {
        Cut *cut = cuts_at(&store->cuts, index);

        if (!cut->label) {
            store_apply_simple(store, RECORD_FORGET, cut->id);
        }
    }
}

Store *store_open(const char *path, GPtrArray *secrets, GError **error)
{
    g_autofree char *index_path = g_strconcat(path, STORE_INDEX_SUFFIX, NULL);
    JournalFile *file = journal_file_open(path, JOURNAL_ACCESS_WRITE, error);
    Index *index = file ? index_open(index_path, secrets, error) : NULL;
    Store *store;

    if (!index) {
        journal_file_close(file);
        return NULL;
    }
    store = store_new(file, index);
    if (!index_read(index, store_read_frame, store, error)) {
        store_unref(store);
        return NULL;
    }
    store_abandon_unfinished(store);
    blocks_trim(store->blocks);
    return store;
}

Store *store_create(const char *path, bool temporary, GBytes *secret,
                    GError **error)
{
    g_autofree char *index_path =
        temporary ? NULL : g_strconcat(path, STORE_INDEX_SUFFIX, NULL);
    JournalFile *file = journal_file_open(path, JOURNAL_ACCESS_CREATE, error);
    Index *index = file ? index_create(index_path, secret, error) : NULL;

    if (temporary) {
        unlink(path);
    }
    if (!index) {
        journal_file_close(file);
        return NULL;
    }
    file->resize(file, 0);
    if (temporary) {
        journal_file_skip_syncs(file);
    }
    return store_new(file, index);
}

void store_close(Store *store)
{
    LOCK_WRITING(store);

    g_mutex_lock(&store->cuts.lock);
    store->is_closed = true;
    g_mutex_unlock(&store->cuts.lock);
    blocks_close(store->blocks);
    index_close(store->index);
    journal_file_unlock(store->file);
}

bool store_is_encrypted(Store *store)
{
    return codec_encrypts(index_codec(store->index));
}

static uint64_t store_index_size(Store *store)
{
    LOCK(store);

    return store->index_size;
}

uint64_t store_size(Store *store)
{
    return blocks_size(store->blocks) + store_index_size(store);
}

int store_flush(Store *store)
{
    g_autoptr(GByteArray) nothing = g_byte_array_new();
    LOCK_WRITING(store);
    int result = store_commit(store, nothing);

    store_shorten_index(store);
    return result;
}

/* Notes */

void store_set_note(Store *store, const char *key, GBytes *value)
{
    g_autoptr(GByteArray) records = g_byte_array_new();
    LOCK(store);

    record_append_note(records, key, value);
    store_apply_unlogged(store, records);
}

GBytes *store_get_note(Store *store, const char *key)
{
    LOCK(store);
    GBytes *value = g_hash_table_lookup(store->cuts.notes, key);

    return value ? g_bytes_ref(value) : NULL;
}

GStrv store_note_keys(Store *store, const char *prefix)
{
    g_autoptr(GStrvBuilder) keys = g_strv_builder_new();
    LOCK(store);
    GHashTableIter iter;
    void *key;

    g_hash_table_iter_init(&iter, store->cuts.notes);
    while (g_hash_table_iter_next(&iter, &key, NULL)) {
        if (g_str_has_prefix(key, prefix)) {
            g_strv_builder_add(keys, key);
        }
    }
    return g_strv_builder_end(keys);
}

uint32_t store_space(Store *store, const char *name, bool is_disk, bool add)
{
    const char *prefix = is_disk ? "disk:" : "ram:";
    g_autofree char *key = g_strconcat(prefix, name, NULL);
    g_autoptr(GBytes) value = store_get_note(store, key);
    uint8_t bytes[2];

    if (!value && add) {
        g_auto(GStrv) others = store_note_keys(store, prefix);

        bytes_put(bytes, 2 * (g_strv_length(others) + 1) + is_disk, 2);
        value = g_bytes_new(bytes, sizeof(bytes));
        store_set_note(store, key, value);
    }
    return value && g_bytes_get_size(value) == sizeof(bytes)
               ? bytes_peek(g_bytes_get_data(value, NULL), sizeof(bytes))
               : 0;
}

/* Cuts and points */

uint64_t store_new_id(Store *store)
{
    LOCK(store);

    return ++store->cuts.last_id;
}

void store_cut(Store *store, uint64_t id)
{
    LOCK(store);

    store_apply_simple(store, RECORD_CUT, id);
}

static void store_point_clear(void *point)
{
    g_bytes_unref(((StorePoint *)point)->label);
}

GArray *store_list(Store *store)
{
    GArray *points = g_array_new(false, false, sizeof(StorePoint));
    LOCK(store);

    g_array_set_clear_func(points, store_point_clear);
    for (guint i = 0; i < store->cuts.list->len; i++) {
        Cut *cut = cuts_at(&store->cuts, i);

        if (cut->label) {
            StorePoint point = { cut->id, cut->size, g_bytes_ref(cut->label) };

            g_array_append_val(points, point);
        }
    }
    return points;
}

int store_forget(Store *store, uint64_t id)
{
    g_autoptr(GByteArray) records = g_byte_array_new();
    LOCK_WRITING(store);
    int result;

    record_append(records, RECORD_FORGET, id, NULL, 0);
    result = store_commit(store, records);
    if (result >= 0) {
        store_free_room(store, false);
    }
    return result;
}

void store_abandon(Store *store, uint64_t id)
{
    LOCK_WRITING(store);

    g_mutex_lock(&store->cuts.lock);
    store_apply_simple(store, RECORD_FORGET, id);
    g_mutex_unlock(&store->cuts.lock);
    blocks_trim(store->blocks);
}

int store_forget_all(Store *store)
{
    LOCK_WRITING(store);
    int result = store->is_closed ? -ESHUTDOWN : index_empty(store->index);

    if (result < 0) {
        return result;
    }
    g_mutex_lock(&store->cuts.lock);
    while (store->cuts.list->len) {
        store_apply_simple(store, RECORD_FORGET, cuts_at(&store->cuts, 0)->id);
    }
    store_logged(store, store->unlogged->len);
    cuts_describe(&store->cuts, store->unlogged);
    g_mutex_unlock(&store->cuts.lock);
    blocks_trim(store->blocks);
    return 0;
}

void store_tidy(Store *store)
{
    LOCK_WRITING(store);

    store_free_room(store, true);
}

/* Writing */

StoreBatch *store_batch_new(Store *store)
{
    StoreBatch *batch = g_new0(StoreBatch, 1);

    batch->store = store_ref(store);
    batch->entries = g_array_new(false, false, sizeof(Entry));
    return batch;
}

static Entry *batch_entry(const StoreBatch *batch, size_t index)
{
    return &g_array_index(batch->entries, Entry, index);
}

void store_batch_free(StoreBatch *batch)
{
    for (guint i = 0; i < batch->entries->len; i++) {
        block_unref(batch->store->blocks, batch_entry(batch, i)->block);
    }
    g_array_unref(batch->entries);
    store_unref(batch->store);
    g_free(batch);
}

size_t store_batch_length(const StoreBatch *batch)
{
    return batch->entries->len;
}

int store_batch_add(StoreBatch *batch, const uint64_t *keys, size_t count,
                    const uint8_t *data, BlockRoom room)
{
    Store *store = batch->store;
    g_autofree Block **blocks = g_new0(Block *, count);
    g_autoptr(GMutexLocker) locked = NULL;
    int result = 0;

    room.limit -= MIN(room.limit, store_index_size(store));
    if (batch->entries->len + count > MAX_ENTRIES) {
        return -E2BIG;
    }
    if (data) {
        result =
            blocks_put(store->blocks, data, count, room, blocks, &batch->added);
    }
    locked = g_mutex_locker_new(&store->cuts.lock);
    for (size_t i = 0; result >= 0 && i < count; i++) {
        Entry entry = { keys[i], blocks[i] };

        if (key_is_disk(entry.key) ||
            entry.block != cuts_newest_block(&store->cuts, entry.key) ||
            block_is_new(store->blocks, entry.block)) {
            g_array_append_val(batch->entries, entry);
        } else {
            block_unref(store->blocks, entry.block);
        }
    }
    return result;
}

/* After blocks_sync().  @number is that of the entries' record. */
static int batch_describe(const StoreBatch *batch, RecordType type,
                          uint64_t number, uint64_t id, GByteArray *records)
{
    g_autoptr(GByteArray) entries = g_byte_array_new();
    Blocks *blocks = batch->store->blocks;
    uint8_t size[8];

    for (guint i = 0; i < batch->entries->len; i++) {
        Entry *entry = batch_entry(batch, i);

        if (block_is_lost(blocks, entry->block)) {
            return -EIO;
        }
        entry_append(entries, blocks, entry->key, entry->block);
    }
    bytes_put(size, batch->added + entries->len, 8);
    record_append(records, type, number, entries->data, entries->len);
    record_append(records, RECORD_SIZE, id, size, sizeof(size));
    return 0;
}

/* Needs cuts.lock. */
static Cut *store_newest_cut(Store *store)
{
    guint count = store->cuts.list->len;

    return count ? cuts_at(&store->cuts, count - 1) : NULL;
}

uint64_t store_find_saved(Store *store, uint64_t key, uint64_t end, bool saved)
{
    LOCK(store);
    Cut *cut = store_newest_cut(store);

    if (!cut) {
        return saved ? key : end;
    }
    while (key < end &&
           !!g_hash_table_contains(cut->old, GSIZE_TO_POINTER(key)) != saved) {
        key++;
    }
    return key;
}

/* Whoever comes first saves the batches of all that wait, with one sync. */
int store_save(StoreBatch *batch)
{
    Store *store = batch->store;
    g_autoptr(GByteArray) records = g_byte_array_new();
    g_autoptr(GMutexLocker) writing = NULL;
    g_autoptr(GPtrArray) batches = NULL;
    uint64_t id;
    int result;

    g_mutex_lock(&store->cuts.lock);
    g_ptr_array_add(store->waiting, batch);
    g_mutex_unlock(&store->cuts.lock);

    writing = g_mutex_locker_new(&store->writing);
    g_mutex_lock(&store->cuts.lock);
    batches = g_steal_pointer(&store->waiting);
    store->waiting = g_ptr_array_new();
    id = store_newest_cut(store) ? store_newest_cut(store)->id : 0;
    g_mutex_unlock(&store->cuts.lock);

    result = id && batches->len ? blocks_sync(store->blocks) : 0;
    for (guint i = 0; id && result >= 0 && i < batches->len; i++) {
        result = batch_describe(batches->pdata[i], RECORD_OLD, id, id, records);
    }
    if (result >= 0 && records->len) {
        result = store_commit(store, records);
    }
    for (guint i = 0; i < batches->len; i++) {
        ((StoreBatch *)batches->pdata[i])->result = result;
    }
    return batch->result;
}

GArray *store_batch_begin_ram(StoreBatch *batch)
{
    Cuts *cuts = &batch->store->cuts;
    LOCK_WRITING(batch->store);
    LOCK(batch->store);
    g_autoptr(GArray) keys = g_steal_pointer(&cuts->reverted);
    bool is_all = cuts->is_all_reverted;

    cuts->reverted = g_array_new(false, false, sizeof(uint64_t));
    cuts->is_all_reverted = false;
    batch->reversions = cuts->reversions;
    return is_all ? NULL : g_steal_pointer(&keys);
}

int store_publish(StoreBatch *batch, uint64_t id, GBytes *label)
{
    Store *store = batch->store;
    g_autoptr(GByteArray) records = g_byte_array_new();
    LOCK_WRITING(store);
    uint64_t before;
    Cut *newest;
    int result;

    g_mutex_lock(&store->cuts.lock);
    newest = cuts_newest_point(&store->cuts);
    before = newest ? newest->id : 0;
    if (cuts_find(&store->cuts, id) != cuts_find(&store->cuts, before) + 1) {
        result = -ENOENT;
    } else {
        result = batch->reversions == store->cuts.reversions ? 0 : -EAGAIN;
    }
    g_mutex_unlock(&store->cuts.lock);

    result = result ?: blocks_sync(store->blocks);
    result =
        result ?: batch_describe(batch, RECORD_NEWEST, before, id, records);
    record_append(records, RECORD_LABEL, id, g_bytes_get_data(label, NULL),
                  g_bytes_get_size(label));
    return result ?: store_commit(store, records);
}

/* Reading */

/* Needs cuts.lock. */
static int store_find_point(Store *store, uint64_t id)
{
    int index = cuts_find(&store->cuts, id);

    /* Nothing saves old blocks for a closed one. */
    return index >= 0 && !store->is_closed &&
                   cuts_at(&store->cuts, index)->label
               ? index
               : -1;
}

int store_read(Store *store, uint64_t id, const uint64_t *keys, size_t count,
               StoreWhere *where, uint8_t *data)
{
    g_autofree Block **blocks = g_new0(Block *, count);
    int index, result;

    g_mutex_lock(&store->cuts.lock);
    index = store_find_point(store, id);
    for (size_t i = 0; index >= 0 && i < count; i++) {
        bool found = cuts_look_up(&store->cuts, index, keys[i], &blocks[i]);

        if (where) {
            where[i] = blocks[i] ? STORE_DATA
                       : found   ? STORE_ZERO
                                 : STORE_IN_DISK;
        }
        blocks[i] =
            data && blocks[i] ? block_ref(store->blocks, blocks[i]) : NULL;
    }
    g_mutex_unlock(&store->cuts.lock);
    if (index < 0 || !data) {
        return index < 0 ? -ENOENT : 0;
    }

    result = blocks_read(store->blocks, blocks, count, data);
    for (size_t i = 0; i < count; i++) {
        block_unref(store->blocks, blocks[i]);
    }
    return result;
}

static int key_compare(const void *a, const void *b)
{
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;

    return (left > right) - (left < right);
}

/* Needs @writing. */
static bool store_may_differ(Store *store, int one, int other, uint64_t key)
{
    LOCK(store);
    Block *first, *second;

    return !cuts_look_up(&store->cuts, one, key, &first) ||
           !cuts_look_up(&store->cuts, other, key, &second) || first != second;
}

GArray *store_changes(Store *store, uint64_t one, uint64_t other)
{
    g_autoptr(GArray) all = g_array_new(false, false, sizeof(uint64_t));
    g_autoptr(GPtrArray) between = g_ptr_array_new();
    LOCK_WRITING(store);
    const uint64_t *keys;
    GArray *changes;
    int first, last;

    g_mutex_lock(&store->cuts.lock);
    first = store_find_point(store, one);
    last = store_find_point(store, other);
    for (int i = MIN(first, last); i >= 0 && i < MAX(first, last); i++) {
        g_ptr_array_add(between, cuts_at(&store->cuts, i)->old);
    }
    g_mutex_unlock(&store->cuts.lock);
    if (first < 0 || last < 0) {
        return NULL;
    }

    for (guint i = 0; i < between->len; i++) {
        GHashTableIter iter;
        void *pointer;

        g_hash_table_iter_init(&iter, between->pdata[i]);
        while (g_hash_table_iter_next(&iter, &pointer, NULL)) {
            uint64_t key = GPOINTER_TO_SIZE(pointer);

            g_array_append_val(all, key);
        }
    }
    g_array_sort(all, key_compare);
    keys = (const uint64_t *)all->data;
    changes = g_array_new(false, false, sizeof(uint64_t));
    for (guint i = 0; i < all->len; i++) {
        if ((!i || keys[i] != keys[i - 1]) &&
            store_may_differ(store, first, last, keys[i])) {
            g_array_append_val(changes, keys[i]);
        }
    }
    return changes;
}
