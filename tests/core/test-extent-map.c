/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The extent map against an array with one owner for each byte. */
#include <string.h>

#include "speculation/core/journal/extent-map.h"

#define SIZE 200
#define STEPS 2000
#define SEEDS 10

static void assert_map_is(ExtentMap *map, const uint64_t *owners)
{
    uint64_t seen[SIZE] = { 0 };
    const Extent *extent;

    for (uint64_t at = 0; (extent = extent_map_first(map, at, UINT64_MAX));
         at = extent->end) {
        g_assert_cmpuint(extent->start, >=, at);
        g_assert_cmpuint(extent->start, <, extent->end);
        g_assert_cmpuint(extent->end, <=, SIZE);
        for (uint64_t i = extent->start; i < extent->end; i++) {
            seen[i] = extent->sequence;
        }
    }
    g_assert_cmpmem(seen, sizeof(seen), owners, sizeof(seen));
}

static void assert_first_is_right(ExtentMap *map, const uint64_t *owners,
                                  uint64_t start, uint64_t end)
{
    const Extent *extent = extent_map_first(map, start, end);

    while (start < end && !owners[start]) {
        start++;
    }
    if (start == end) {
        g_assert_null(extent);
    } else {
        g_assert_true(extent && extent->start <= start && start < extent->end);
    }
}

static void run_history(GRand *rand)
{
    ExtentMap *map = extent_map_new();
    uint64_t owners[SIZE] = { 0 };

    for (uint64_t step = 1; step <= STEPS; step++) {
        uint64_t start = g_rand_int_range(rand, 0, SIZE);
        uint64_t length = g_rand_int_range(rand, 1, step % 20 ? 12 : SIZE);
        uint64_t end = MIN(start + length, SIZE);
        uint64_t owner = g_rand_int_range(rand, 0, 4) ? step : 0;
        g_autoptr(GArray) displaced = NULL;

        assert_first_is_right(map, owners, start, end);
        if (owner) {
            extent_map_set(map, (Extent){ start, end, owner, NULL },
                           &displaced);
        } else {
            extent_map_clear(map, start, end, &displaced);
        }

        if (g_rand_int_range(rand, 0, 4)) {
            for (uint64_t i = start; i < end; i++) {
                owners[i] = owner;
            }
        } else {
            /* What was displaced is enough to undo the change. */
            extent_map_clear(map, start, end, NULL);
            for (unsigned i = 0; displaced && i < displaced->len; i++) {
                extent_map_set(map, g_array_index(displaced, Extent, i), NULL);
            }
        }
        assert_map_is(map, owners);
    }
    extent_map_free(map);
}

static void test_matches_the_model(void)
{
    for (uint32_t seed = 0; seed < SEEDS; seed++) {
        g_autoptr(GRand) rand = g_rand_new_with_seed(seed);

        run_history(rand);
    }
}

static void test_ranges_that_touch_do_not_overlap(void)
{
    ExtentMap *map = extent_map_new();
    uint64_t far = UINT64_C(1) << 62;

    extent_map_set(map, (Extent){ 10, far, 1, NULL }, NULL);
    g_assert_null(extent_map_first(map, 0, 10));
    g_assert_null(extent_map_first(map, far, UINT64_MAX));
    g_assert_null(extent_map_first(map, 20, 20));
    g_assert_nonnull(extent_map_first(map, far - 1, far));
    extent_map_free(map);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/extent-map/matches-the-model", test_matches_the_model);
    g_test_add_func("/extent-map/ranges-that-touch-do-not-overlap",
                    test_ranges_that_touch_do_not_overlap);
    return g_test_run();
}
