/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Page layers, against a model that keeps a whole copy for each checkpoint. */
#include <string.h>

#include "speculation/core/ram/layers.h"
#include "speculation/core/ram/page-copy.h"

enum {
    PAGES = 48,
    MAX_DEPTH = 300
};

/* Each page is filled with one value, so a value stands for it. */
typedef struct Memory {
    uint32_t of[PAGES];
} Memory;

typedef struct World {
    PagePool pool;
    uint8_t *base;
    Layers *layers;
    Memory live;
    bool dirty[PAGES];
    Memory saved[MAX_DEPTH];
    uint64_t ids[MAX_DEPTH];
    int depth;
    uint64_t last_id;
    GQueue loans;
} World;

typedef struct Loan {
    size_t page;
    uint32_t contents[POOL_PAGE_SIZE / sizeof(uint32_t)];
} Loan;

static void fill(void *page, uint32_t value)
{
    for (size_t i = 0; i < POOL_PAGE_SIZE / sizeof(value); i++) {
        ((uint32_t *)page)[i] = value;
    }
}

static uint32_t read_value(const World *world, size_t page)
{
    const uint32_t *words = layers_read(world->layers, page);

    g_assert_cmpuint(words[0], ==, words[POOL_PAGE_SIZE / sizeof(*words) - 1]);
    return words[0];
}

static World *world_new(void)
{
    World *world = g_new0(World, 1);

    world->base = g_malloc0(PAGES * POOL_PAGE_SIZE);
    world->layers = layers_new(&world->pool, world->base, PAGES);
    return world;
}

static void world_free(World *world)
{
    layers_free(world->layers);
    g_queue_clear_full(&world->loans, g_free);
    g_assert_cmpuint(world->pool.pages_in_use, ==, 0);
    page_pool_trim(&world->pool, 0);
    g_free(world->base);
    g_free(world);
}

static void write_page(World *world, size_t page, uint32_t value)
{
    world->live.of[page] = value;
    world->dirty[page] = true;
}

static void capture(World *world, size_t page)
{
    static uint32_t memory[G_N_ELEMENTS(world->dirty)]
                          [POOL_PAGE_SIZE / sizeof(uint32_t)];

    if (world->dirty[page]) {
        fill(memory[page], world->live.of[page]);
        layers_capture_pages(world->layers, &page, 1, memory);
        world->dirty[page] = false;
    }
}

static void lend(World *world, size_t page)
{
    Loan *loan = g_new(Loan, 1);

    loan->page = page;
    fill(loan->contents, world->live.of[page]);
    layers_borrow(world->layers, page, loan->contents);
    world->dirty[page] = false;
    g_queue_push_tail(&world->loans, loan);
}

static void take_back(World *world, guint which)
{
    g_autofree Loan *loan = g_queue_pop_nth(&world->loans, which);

    layers_give_back(world->layers, loan->page, loan->contents);
}

static void begin(World *world)
{
    static uint32_t memory[PAGES][POOL_PAGE_SIZE / sizeof(uint32_t)];
    size_t pages[PAGES], count = 0;

    for (size_t page = 0; page < PAGES; page++) {
        if (world->dirty[page]) {
            fill(memory[page], world->live.of[page]);
            world->dirty[page] = false;
            pages[count++] = page;
        }
    }
    layers_capture_pages(world->layers, pages, count, memory);
    world->saved[world->depth] = world->live;
    world->ids[world->depth++] = ++world->last_id;
    layers_seal(world->layers, world->last_id);
}

static void commit(World *world, int level)
{
    layers_release(world->layers, world->ids[level]);
    for (world->depth--; level < world->depth; level++) {
        world->saved[level] = world->saved[level + 1];
        world->ids[level] = world->ids[level + 1];
    }
}

static void mark_dirty(size_t page, void *opaque)
{
    ((World *)opaque)->dirty[page] = true;
}

/* Restores only the pages that the layers name, as QEMU does. */
static void fail(World *world, int level)
{
    layers_rewind(world->layers, world->ids[level], mark_dirty, world);
    for (size_t page = 0; page < PAGES; page++) {
        if (world->dirty[page]) {
            world->live.of[page] = read_value(world, page);
            world->dirty[page] = false;
        }
    }
    g_assert_cmpmem(&world->live, sizeof(Memory), &world->saved[level],
                    sizeof(Memory));
    world->depth = level;
}

static void step(World *world, GRand *rand)
{
    size_t page = g_rand_int_range(rand, 0, PAGES);
    int level = g_rand_int_range(rand, 0, MAX(world->depth, 1));
    int choice = g_rand_int_range(rand, 0, 40);

    if (choice < 4 && world->depth < MAX_DEPTH) {
        begin(world);
    } else if (choice < 6 && world->depth) {
        commit(world, level);
    } else if (choice < 7 && world->depth) {
        fail(world, level);
    } else if (choice < 9) {
        layers_fold(world->layers, page);
    } else if (choice < 10 && !world->depth) {
        layers_forget(world->layers, page);
        fill(world->base + page * POOL_PAGE_SIZE, 0);
        world->live.of[page] = 0;
        world->dirty[page] = false;
    } else if (choice < 14) {
        capture(world, page);
    } else if (choice < 18) {
        lend(world, page);
    } else if (choice < 22 && world->loans.length) {
        take_back(world, page % world->loans.length);
    } else {
        write_page(world, page, g_rand_int(rand));
    }
}

static void check_checkpoints(const World *world, size_t page)
{
    for (int i = 0; i < world->depth; i++) {
        bool captured;
        const uint32_t *then =
            layers_read_at(world->layers, world->ids[i], page, &captured);

        g_assert_cmpuint(*then, ==, world->saved[i].of[page]);
        g_assert_true(world->dirty[page] || *then == world->live.of[page] ||
                      captured);
    }
}

static void test_random_histories_match_the_model(void)
{
    for (int seed = 1; seed <= 20; seed++) {
        g_autoptr(GRand) rand = g_rand_new_with_seed(seed);
        World *world = world_new();

        for (int i = 0; i < 3000; i++) {
            step(world, rand);
            for (size_t page = 0; page < PAGES; page++) {
                g_assert_true(world->dirty[page] ||
                              read_value(world, page) == world->live.of[page]);
                check_checkpoints(world, page);
            }
            g_assert_cmpuint(world->pool.pages_in_use, <=,
                             (world->depth + 1) * PAGES);
        }
        world_free(world);
    }
}

static void test_only_the_oldest_layer_folds(void)
{
    World *world = world_new();

    for (int level = 0; level < MAX_DEPTH; level++) {
        write_page(world, 0, level + 1);
        write_page(world, 1 + level % (PAGES - 1), level + 1);
        begin(world);
    }
    g_assert_cmpuint(layers_fold(world->layers, SIZE_MAX), ==, 2);
    g_assert_cmpuint(layers_pinned_pages(world->layers), ==,
                     2 * (MAX_DEPTH - 1));
    while (world->depth) {
        fail(world, world->depth - 1);
    }
    g_assert_cmpuint(world->pool.pages_in_use, ==, 0);
    g_assert_true(layers_page_is_base(world->layers, 0));
    g_assert_cmpuint(read_value(world, 0), ==, 1);
    world_free(world);
}

static void test_pool_reuses_pages_and_gives_them_back(void)
{
    enum {
        COUNT = 2000
    };
    PagePool pool = { 0 };
    void *pages[COUNT];
    guint chunks = 0;

    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < COUNT; i++) {
            pages[i] = page_pool_get(&pool);
            fill(pages[i], i);
        }
        for (int i = 0; i < COUNT; i++) {
            int scattered = i * 7 % COUNT;

            g_assert_cmpint(*(int *)pages[scattered], ==, scattered);
            page_pool_put(&pool, pages[scattered]);
        }
        g_assert_cmpuint(pool.partial.length, ==, 0);
        g_assert_true(!round || pool.unused.length == chunks);
        chunks = pool.unused.length;
    }
    page_pool_trim(&pool, 600);
    g_assert_cmpuint(pool.unused.length, ==, 1);
    page_pool_trim(&pool, 0);
    g_assert_cmpuint(pool.chunks, ==, 0);
    g_assert_true(page_pool_grow(&pool, 600));
    g_assert_false(page_pool_grow(&pool, 600));
    page_pool_put(&pool, page_pool_get(&pool));
    g_assert_cmpuint(pool.chunks, ==, 1);
    page_pool_trim(&pool, 0);
}

static void test_copies_across_batches(void)
{
    const size_t pages = 2 * PAGE_COPY_BATCH + 3;
    const size_t words = pages * POOL_PAGE_SIZE / sizeof(uint32_t);
    g_autofree uint32_t *from = g_new(uint32_t, words);
    g_autofree uint32_t *to = g_new0(uint32_t, words);
    PageCopier copier = {};

    for (size_t i = 0; i < words; i++) {
        from[i] = i + 1;
    }
    for (size_t page = pages; page-- > 0;) {
        page_copier_add(&copier, (char *)to + page * POOL_PAGE_SIZE,
                        (char *)from + page * POOL_PAGE_SIZE);
    }
    page_copier_flush(&copier);
    g_assert_cmpmem(to, words * sizeof(*to), from, words * sizeof(*from));
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/layers/model", test_random_histories_match_the_model);
    g_test_add_func("/layers/deep", test_only_the_oldest_layer_folds);
    g_test_add_func("/layers/pool", test_pool_reuses_pages_and_gives_them_back);
    g_test_add_func("/layers/copies-across-batches",
                    test_copies_across_batches);
    return g_test_run();
}
