/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The store of restore points, against a model that has a copy of each. */
#include "speculation/core/history/store.h"

#include <glib/gstdio.h>
#include <string.h>

#define BLOCKS 48 /* half of RAM, half of a disk */
#define STEPS 1500
#define MOST_POINTS 8

/* A block is made from its number here.  0 gives zeroes. */
typedef struct State {
    uint64_t id;
    uint32_t of[BLOCKS];
} State;

static const BlockRoom any_room = { .limit = UINT64_MAX };

static Store *store;
static GRand *chance;
static GArray *points; /* of State */
static State now;
static uint64_t keys[BLOCKS];
static bool is_unkept[BLOCKS];

static void make_block(uint32_t number, uint8_t *data)
{
    uint32_t word = number;

    /* Every other one can be compressed. */
    for (size_t at = 0; at < STORE_BLOCK; at += sizeof(word)) {
        word = number % 2 ? word * 1664525 + 1013904223 : word;
        memcpy(data + at, &word, sizeof(word));
    }
}

static void add_block(StoreBatch *batch, unsigned index)
{
    uint8_t data[STORE_BLOCK];

    make_block(now.of[index], data);
    g_assert_cmpint(store_batch_add(batch, &keys[index], 1, data, any_room), ==,
                    0);
}

static void name_blocks(void)
{
    for (unsigned i = 0; i < BLOCKS; i++) {
        keys[i] = key_make(
            store_space(store, i % 2 ? "disk" : "ram", i % 2, true), i);
        is_unkept[i] = true;
    }
}

static void change_block(void)
{
    unsigned index = g_rand_int_range(chance, 0, BLOCKS);
    uint64_t key = keys[index];

    if (key_is_disk(key) &&
        store_find_saved(store, key, key + 1, false) == key) {
        g_autoptr(StoreBatch) batch = store_batch_new(store);

        add_block(batch, index);
        g_assert_cmpint(store_save(batch), ==, 0);
    }
    now.of[index] = g_rand_int(chance) % (g_rand_boolean(chance) ? 6 : 1 << 30);
    is_unkept[index] = true;
}

static void keep(void)
{
    g_autoptr(GBytes) label = g_bytes_new_static("label", 5);
    g_autoptr(StoreBatch) batch = store_batch_new(store);
    g_autoptr(GArray) reverted = store_batch_begin_ram(batch);

    now.id = store_new_id(store);
    store_cut(store, now.id);
    for (guint i = 0; reverted && i < reverted->len; i++) {
        is_unkept[key_number(g_array_index(reverted, uint64_t, i))] = true;
    }
    for (unsigned i = 0; i < BLOCKS; i++) {
        if (!key_is_disk(keys[i]) && (is_unkept[i] || !reverted)) {
            add_block(batch, i);
        }
        is_unkept[i] = false;
    }
    g_assert_cmpint(store_publish(batch, now.id, label), ==, 0);
    g_array_append_val(points, now);
}

static State *any_point(void)
{
    return &g_array_index(points, State,
                          g_rand_int_range(chance, 0, points->len));
}

static void forget(void)
{
    State *point = any_point();

    g_assert_cmpint(store_forget(store, point->id), ==, 0);
    g_array_remove_index(points, point - (State *)points->data);
}

static void check(const State *point, const State *other)
{
    g_autoptr(GArray) changes = store_changes(store, point->id, other->id);
    uint8_t found[STORE_BLOCK], expected[STORE_BLOCK];

    for (unsigned i = 0; i < BLOCKS; i++) {
        bool is_listed = false;
        StoreWhere where;

        g_assert_cmpint(
            store_read(store, point->id, &keys[i], 1, &where, found), ==, 0);
        if (where == STORE_IN_DISK && key_is_disk(keys[i])) {
            make_block(now.of[i], found);
        }
        make_block(point->of[i], expected);
        g_assert_cmpmem(found, STORE_BLOCK, expected, STORE_BLOCK);
        for (guint n = 0; n < changes->len; n++) {
            is_listed |= g_array_index(changes, uint64_t, n) == keys[i];
        }
        g_assert_true(is_listed || point->of[i] == other->of[i]);
    }
}

static void reopen(const char *path, GPtrArray *secrets)
{
    g_autoptr(GError) error = NULL;
    g_autoptr(GArray) list = NULL;

    store_close(store);
    store_unref(store);
    store = store_open(path, secrets, &error);
    g_assert_no_error(error);
    list = store_list(store);
    g_assert_cmpuint(list->len, ==, points->len);
    name_blocks();
}

static void test_points_stay_as_they_were(const void *is_encrypted)
{
    g_autofree char *folder = g_dir_make_tmp(NULL, NULL);
    g_autofree char *path = g_build_filename(folder, "store", NULL);
    g_autofree char *index = g_strconcat(path, STORE_INDEX_SUFFIX, NULL);
    g_autoptr(GBytes) secret = g_bytes_new_static("secret", 6);
    g_autoptr(GPtrArray) secrets = g_ptr_array_new();

    g_ptr_array_add(secrets, secret);
    chance = g_rand_new_with_seed(!!is_encrypted);
    points = g_array_new(false, false, sizeof(State));
    now = (State){ 0 };
    store = store_create(path, false, is_encrypted ? secret : NULL, NULL);
    name_blocks();
    for (int step = 0; step < STEPS; step++) {
        int what = g_rand_int_range(chance, 0, 40);

        if (what < 30) {
            change_block();
        } else if (!points->len || (what < 34 && points->len < MOST_POINTS)) {
            keep();
        } else if (what < 38) {
            forget();
        } else if (what < 39) {
            store_tidy(store);
        } else {
            reopen(path, secrets);
        }
        if (points->len) {
            check(any_point(), any_point());
        }
    }

    store_close(store);
    store_unref(store);
    g_ptr_array_set_size(secrets, 0);
    store = store_open(path, secrets, NULL);
    g_assert_true(!store == !!is_encrypted);
    g_clear_pointer(&store, store_unref);
    g_assert_false(g_unlink(path) || g_unlink(index) || g_rmdir(folder));
    g_array_unref(points);
    g_rand_free(chance);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_data_func("/history/plain", NULL, test_points_stay_as_they_were);
    g_test_add_data_func("/history/encrypted", "yes",
                         test_points_stay_as_they_were);
    return g_test_run();
}
