/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What each record of the index does. */
#include "speculation/core/history/cuts.h"

#include "speculation/core/bytes.h"

#define MAX_RAM_BLOCKS (UINT64_C(1) << 29) /* 2 TiB */
/* A guest's write may be waiting for the lock. */
#define LOCKED_ENTRIES 1024

#define KEY(key) GSIZE_TO_POINTER(key)

static guint key_hash(const void *key)
{
    return GPOINTER_TO_SIZE(key) ^ GPOINTER_TO_SIZE(key) >> 24;
}

static void cuts_let_others_in(Cuts *cuts, size_t done)
{
    if (done % LOCKED_ENTRIES == 0) {
        g_mutex_unlock(&cuts->lock);
        g_thread_yield();
        g_mutex_lock(&cuts->lock);
    }
}

static void cut_free(void *opaque)
{
    g_autofree Cut *cut = opaque;

    g_clear_pointer(&cut->label, g_bytes_unref);
    g_hash_table_destroy(cut->old);
}

void cuts_init(Cuts *cuts, Blocks *blocks)
{
    *cuts = (Cuts){
        .blocks = blocks,
        .list = g_ptr_array_new_with_free_func(cut_free),
        .newest =
            g_ptr_array_new_with_free_func((GDestroyNotify)g_ptr_array_unref),
        .notes = g_hash_table_new_full(g_str_hash, g_str_equal, g_free,
                                       (GDestroyNotify)g_bytes_unref),
        .reverted = g_array_new(false, false, sizeof(uint64_t)),
        .is_all_reverted = true,
    };
    g_mutex_init(&cuts->lock);
}

/* The blocks go with their table. */
void cuts_destroy(Cuts *cuts)
{
    g_ptr_array_unref(cuts->list);
    g_ptr_array_unref(cuts->newest);
    g_hash_table_destroy(cuts->notes);
    g_array_unref(cuts->reverted);
    g_mutex_clear(&cuts->lock);
}

int cuts_find(const Cuts *cuts, uint64_t id)
{
    int index = cuts->list->len - 1;

    while (index >= 0 && cuts_at(cuts, index)->id != id) {
        index--;
    }
    return index;
}

Cut *cuts_newest_point(const Cuts *cuts)
{
    for (int index = cuts->list->len - 1; index >= 0; index--) {
        if (cuts_at(cuts, index)->label) {
            return cuts_at(cuts, index);
        }
    }
    return NULL;
}

Block *cuts_newest_block(const Cuts *cuts, uint64_t key)
{
    GPtrArray *ram = key_space(key) / 2 < cuts->newest->len
                         ? cuts->newest->pdata[key_space(key) / 2]
                         : NULL;

    return ram && key_number(key) < ram->len ? ram->pdata[key_number(key)]
                                             : NULL;
}

bool cuts_look_up(const Cuts *cuts, int index, uint64_t key, Block **block)
{
    for (; index < (int)cuts->list->len; index++) {
        if (g_hash_table_lookup_extended(cuts_at(cuts, index)->old, KEY(key),
                                         NULL, (void **)block)) {
            return true;
        }
    }
    *block = key_is_disk(key) ? NULL : cuts_newest_block(cuts, key);
    return !key_is_disk(key);
}

/* Takes the reference to @block.  @cut may be NULL. */
static void cut_add_old(Cuts *cuts, Cut *cut, uint64_t key, Block *block)
{
    if (!cut || g_hash_table_contains(cut->old, KEY(key))) {
        block_unref(cuts->blocks, block);
    } else {
        g_hash_table_insert(cut->old, KEY(key), block);
        cuts->entries++;
    }
}

/* Takes one reference, and returns another. */
static Block *cuts_exchange_newest(Cuts *cuts, uint64_t key, Block *block)
{
    Block *old = cuts_newest_block(cuts, key);
    GPtrArray *ram;

    while (cuts->newest->len <= key_space(key) / 2) {
        g_ptr_array_add(cuts->newest, g_ptr_array_new());
    }
    ram = cuts->newest->pdata[key_space(key) / 2];
    if (ram->len <= key_number(key)) {
        g_ptr_array_set_size(ram, key_number(key) + 1);
    }
    ram->pdata[key_number(key)] = block;
    cuts->entries += !!block - !!old;
    return old;
}

static bool cuts_apply_entries(Cuts *cuts, RecordType type, Cut *cut,
                               ByteReader entries, bool read)
{
    for (size_t done = 1; entries.left; done++) {
        uint64_t key = bytes_get(&entries, 8);
        const uint8_t *name = bytes_take(&entries, BLOCK_NAME_BYTES);
        Block *block;

        if (!name ||
            (key_is_disk(key) ? type == RECORD_NEWEST
                              : key_number(key) >= MAX_RAM_BLOCKS) ||
            !blocks_find(cuts->blocks, name, read, &block)) {
            return false;
        }
        if (type == RECORD_NEWEST) {
            block = cuts_exchange_newest(cuts, key, block);
        }
        cut_add_old(cuts, cut, key, block);
        cuts_let_others_in(cuts, done);
    }
    return true;
}

static bool cuts_apply_moves(Cuts *cuts, ByteReader names)
{
    for (size_t done = 1; names.left; done++) {
        const uint8_t *name = bytes_take(&names, BLOCK_NAME_BYTES);
        Block *block;

        if (!name || !blocks_find(cuts->blocks, name, true, &block)) {
            return false;
        }
        block_unref(cuts->blocks, block);
        cuts_let_others_in(cuts, done);
    }
    return true;
}

static void cuts_drop_newest(Cuts *cuts)
{
    for (guint i = 0; i < cuts->newest->len; i++) {
        GPtrArray *ram = cuts->newest->pdata[i];

        for (guint page = 0; page < ram->len; page++) {
            cuts->entries -= !!ram->pdata[page];
            block_unref(cuts->blocks, g_steal_pointer(&ram->pdata[page]));
            cuts_let_others_in(cuts, page + 1);
        }
    }
    g_ptr_array_set_size(cuts->newest, 0);
    cuts->is_all_reverted = true;
}

/* @point becomes the newest, so its old RAM is the newest copy. */
static void cuts_revert_to(Cuts *cuts, Cut *point)
{
    GHashTableIter iter;
    void *pointer, *block;

    g_hash_table_iter_init(&iter, point->old);
    for (size_t done = 1; g_hash_table_iter_next(&iter, &pointer, &block);
         done++) {
        uint64_t key = GPOINTER_TO_SIZE(pointer);

        if (!key_is_disk(key)) {
            block_unref(cuts->blocks, cuts_exchange_newest(cuts, key, block));
            g_array_append_val(cuts->reverted, key);
            g_hash_table_iter_remove(&iter);
            cuts->entries--;
        }
        cuts_let_others_in(cuts, done);
    }
}

/* At each step, all other cuts read as before. */
static void cuts_forget(Cuts *cuts, Cut *cut)
{
    int index = cuts_find(cuts, cut->id);
    Cut *before = index ? cuts_at(cuts, index - 1) : NULL;
    bool was_newest = cut == cuts_newest_point(cuts);
    GHashTableIter iter;
    void *key, *block;

    g_clear_pointer(&cut->label, g_bytes_unref);
    g_hash_table_iter_init(&iter, cut->old);
    for (size_t done = 1; g_hash_table_iter_next(&iter, &key, &block); done++) {
        g_hash_table_iter_remove(&iter);
        cuts->entries--;
        cut_add_old(cuts, before, GPOINTER_TO_SIZE(key), block);
        cuts_let_others_in(cuts, done);
    }
    g_ptr_array_remove(cuts->list, cut);
    if (was_newest) {
        cuts->reversions++;
        if (before) {
            cuts_revert_to(cuts, before);
        } else {
            cuts_drop_newest(cuts);
        }
    }
}

static void cuts_add(Cuts *cuts, uint64_t id)
{
    Cut *cut = g_new(Cut, 1);

    *cut = (Cut){ .id = id, .old = g_hash_table_new(key_hash, NULL) };
    g_ptr_array_add(cuts->list, cut);
    cuts->last_id = MAX(cuts->last_id, id);
}

static bool cuts_apply_note(Cuts *cuts, uint64_t key_length, ByteReader body)
{
    const uint8_t *key = bytes_take(&body, key_length);
    char *text = key ? g_strndup((const char *)key, key_length) : NULL;

    if (text && body.left) {
        g_hash_table_insert(cuts->notes, text, g_bytes_new(body.at, body.left));
    } else if (text) {
        g_hash_table_remove(cuts->notes, text);
        g_free(text);
    }
    return key;
}

static bool cuts_apply_one(Cuts *cuts, RecordType type, uint64_t number,
                           ByteReader body, bool read)
{
    int index = cuts_find(cuts, number);
    Cut *cut = index < 0 ? NULL : cuts_at(cuts, index);

    switch (type) {
    case RECORD_CUT:
        if (number && !cut) {
            cuts_add(cuts, number);
        }
        return number && !cut;
    case RECORD_OLD:
    case RECORD_NEWEST:
        return cuts_apply_entries(cuts, type, cut, body, read);
    case RECORD_LABEL:
        if (!cut || cut->label) {
            return false;
        }
        cut->label = g_bytes_new(body.at, body.left);
        return true;
    case RECORD_SIZE:
        if (cut) {
            cut->size += bytes_get(&body, 8);
        }
        return true;
    case RECORD_FORGET:
        if (cut) {
            cuts_forget(cuts, cut);
        }
        return true;
    case RECORD_MOVE:
        return cuts_apply_moves(cuts, body);
    case RECORD_NOTE:
        return cuts_apply_note(cuts, number, body);
    case RECORD_LAST_ID:
        cuts->last_id = MAX(cuts->last_id, number);
        return true;
    }
    return false;
}

bool cuts_apply(Cuts *cuts, const uint8_t *records, size_t length, bool read)
{
    ByteReader reader = { .at = records, .left = length };

    while (reader.left) {
        RecordType type = bytes_get(&reader, 1);
        uint64_t number = bytes_get(&reader, 8);
        ByteReader body = { .left = bytes_get(&reader, 8) };

        body.at = bytes_take(&reader, body.left);
        if (reader.overrun || !cuts_apply_one(cuts, type, number, body, read)) {
            return false;
        }
    }
    return true;
}

void record_append(GByteArray *records, RecordType type, uint64_t number,
                   const void *bytes, size_t length)
{
    bytes_append(records, type, 1);
    bytes_append(records, number, 8);
    bytes_append(records, length, 8);
    g_byte_array_append(records, bytes, length);
}

void record_append_note(GByteArray *records, const char *key, GBytes *value)
{
    g_autoptr(GByteArray) body = g_byte_array_new();

    g_byte_array_append(body, (const uint8_t *)key, strlen(key));
    if (value) {
        g_byte_array_append(body, g_bytes_get_data(value, NULL),
                            g_bytes_get_size(value));
    }
    record_append(records, RECORD_NOTE, strlen(key), body->data, body->len);
}

void entry_append(GByteArray *entries, Blocks *blocks, uint64_t key,
                  const Block *block)
{
    uint8_t entry[ENTRY_BYTES];

    block_name(blocks, block, bytes_put(entry, key, 8));
    g_byte_array_append(entries, entry, sizeof(entry));
}

static void cuts_describe_cut(Cuts *cuts, Cut *cut, GByteArray *records)
{
    g_autoptr(GByteArray) entries = g_byte_array_new();
    uint8_t size[8];
    GHashTableIter iter;
    void *key, *block;

    g_hash_table_iter_init(&iter, cut->old);
    for (size_t done = 1; g_hash_table_iter_next(&iter, &key, &block); done++) {
        entry_append(entries, cuts->blocks, GPOINTER_TO_SIZE(key), block);
        cuts_let_others_in(cuts, done);
    }
    bytes_put(size, cut->size, 8);
    record_append(records, RECORD_CUT, cut->id, NULL, 0);
    record_append(records, RECORD_OLD, cut->id, entries->data, entries->len);
    record_append(records, RECORD_SIZE, cut->id, size, sizeof(size));
    if (cut->label) {
        record_append(records, RECORD_LABEL, cut->id,
                      g_bytes_get_data(cut->label, NULL),
                      g_bytes_get_size(cut->label));
    }
}

/* Cuts and notes may be added meanwhile, so they come last. */
void cuts_describe(Cuts *cuts, GByteArray *records)
{
    g_autoptr(GByteArray) entries = g_byte_array_new();
    GHashTableIter iter;
    void *key, *value;

    for (guint i = 0; i < cuts->newest->len; i++) {
        GPtrArray *ram = cuts->newest->pdata[i];

        for (guint page = 0; page < ram->len; page++) {
            if (ram->pdata[page]) {
                entry_append(entries, cuts->blocks, key_make(2 * i, page),
                             ram->pdata[page]);
            }
            cuts_let_others_in(cuts, page + 1);
        }
    }
    record_append(records, RECORD_NEWEST, 0, entries->data, entries->len);
    for (guint i = 0; i < cuts->list->len; i++) {
        cuts_describe_cut(cuts, cuts_at(cuts, i), records);
    }
    record_append(records, RECORD_LAST_ID, cuts->last_id, NULL, 0);
    g_hash_table_iter_init(&iter, cuts->notes);
    while (g_hash_table_iter_next(&iter, &key, &value)) {
        record_append_note(records, key, value);
    }
}
