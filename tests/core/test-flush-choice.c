/* SPDX-License-Identifier: GPL-2.0-or-later */
/* xsync's choice between early and honest flushes, under modelled loads. */
#include <glib.h>

#include "speculation/core/journal/flush-choice.h"

#define MS G_TIME_SPAN_MILLISECOND
#define SECOND G_TIME_SPAN_SECOND
#define SEEDS 50

typedef struct Load {
    int64_t early_us, honest_us; /* from one flush to the next */
    unsigned outputs;            /* in that time */
} Load;

static const Load clients = { 24 * MS, 15 * MS, 7 };
static const Load clients_on_a_slow_disk = { 800 * MS, 300 * MS, 7 };
static const Load clients_on_a_fast_disk = { 5 * MS, 8 * MS, 7 };
static const Load clients_that_hardly_mind = { 19 * MS, 20 * MS, 7 };
static const Load printing_job = { 1 * MS, 30 * MS, 5 };
static const Load printing_job_on_a_slow_disk = { 1 * MS, 900 * MS, 5 };
static const Load rare_commits = { 3 * SECOND, 3 * SECOND, 100 };
static const Load quiet_job = { 1 * MS, 30 * MS, 1 };

typedef struct Guest {
    FlushChoice choice;
    int64_t now_us;
    GRand *noise;
    unsigned honest_flushes;
} Guest;

/* Returns the throughput over that of the better way. */
static double guest_run(Guest *guest, Load load, int64_t length_us)
{
    int64_t end_us = guest->now_us + length_us;
    unsigned flushes = 0;

    for (; guest->now_us < end_us; flushes++) {
        bool honest = guest->choice.is_honest;

        guest->now_us += (honest ? load.honest_us : load.early_us) *
                         g_rand_double_range(guest->noise, 0.7, 1.3);
        guest->honest_flushes +=
            flush_choice_next(&guest->choice, guest->now_us, load.outputs,
                              honest ? 0 : load.outputs);
    }
    return (double)flushes * MIN(load.early_us, load.honest_us) / length_us;
}

static void for_each_seed(const void *check)
{
    for (int seed = 0; seed < SEEDS; seed++) {
        g_autoptr(GRand) noise = g_rand_new_with_seed(seed);

        ((void (*)(Guest *))check)(&(Guest){ .noise = noise });
    }
}

static void assert_settles(Guest *guest, Load load, int64_t length_us)
{
    guest_run(guest, load, length_us);
    g_assert_cmpfloat(guest_run(guest, load, 4 * length_us), >, 0.95);
}

static void each_load_gets_the_better_way(Guest *guest)
{
    assert_settles(guest, clients, 10 * SECOND);
    assert_settles(guest, printing_job, 40 * SECOND);
    assert_settles(guest, clients_on_a_slow_disk, 200 * SECOND);
    assert_settles(guest, printing_job_on_a_slow_disk, 200 * SECOND);
}

static void a_slower_disk_is_noticed_at_once(Guest *guest)
{
    assert_settles(guest, clients_on_a_fast_disk, 20 * SECOND);
    guest_run(guest, clients, 3 * SECOND);
    g_assert_cmpfloat(guest_run(guest, clients, 5 * SECOND), >, 0.9);
}

static void a_close_result_is_soon_tried_again(Guest *guest)
{
    guest_run(guest, clients_that_hardly_mind, 60 * SECOND);
    guest_run(guest, clients, 8 * SECOND);
    g_assert_cmpfloat(guest_run(guest, clients, 5 * SECOND), >, 0.9);
}

static void little_output_is_worth_no_trial(Guest *guest)
{
    for (int i = 0; i < 5; i++) {
        guest_run(guest, quiet_job, 2 * SECOND);
        guest_run(guest, printing_job, SECOND);
    }
    g_assert_cmpuint(guest->honest_flushes, ==, 0);
    guest_run(guest, printing_job, 2 * SECOND);
    g_assert_cmpuint(guest->honest_flushes, >, 0);
}

static void flushes_are_early_once_the_clients_have_gone(Guest *guest)
{
    guest_run(guest, clients, 30 * SECOND);
    guest_run(guest, quiet_job, SECOND);
    guest->honest_flushes = 0;
    guest_run(guest, quiet_job, 5 * SECOND);
    g_assert_cmpuint(guest->honest_flushes, ==, 0);

    guest_run(guest, clients, 30 * SECOND);
    guest->honest_flushes = 0;
    guest_run(guest, rare_commits, 300 * SECOND);
    g_assert_cmpuint(guest->honest_flushes, ==, 0);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_data_func("/flush-choice/better-way",
                         each_load_gets_the_better_way, for_each_seed);
    g_test_add_data_func("/flush-choice/slower-disk",
                         a_slower_disk_is_noticed_at_once, for_each_seed);
    g_test_add_data_func("/flush-choice/close-result",
                         a_close_result_is_soon_tried_again, for_each_seed);
    g_test_add_data_func("/flush-choice/little-output",
                         little_output_is_worth_no_trial, for_each_seed);
    g_test_add_data_func("/flush-choice/clients-gone",
                         flushes_are_early_once_the_clients_have_gone,
                         for_each_seed);
    return g_test_run();
}
