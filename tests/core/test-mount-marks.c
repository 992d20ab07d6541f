/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Mount marks, against a model of a guest's page cache and its disk. */
#include "speculation/core/gate/mount-marks.h"

#define SEEDS 300
#define STEPS 400

/* Each counts writes: those that a guest has made, and has synced. */
typedef struct Guest {
    bool mounted;
    uint64_t written;
    uint64_t synced;
    uint64_t syncing_generation;
    uint64_t syncing_writes;
    uint64_t boot;
} Guest;

typedef struct Output {
    uint64_t mark;
    uint64_t explicit;
    uint64_t tells_of; /* writes */
    uint64_t boot;
} Output;

typedef struct World {
    MountMarks marks;
    Guest guest;
    Guest checkpoint;
    bool speculating;
    Marks now;
    Marks committed;
    uint64_t last_id;
    uint64_t durable[STEPS + 1]; /* writes of each boot */
    GArray *held;
    unsigned released;
} World;

static void world_flush(World *w, uint64_t writes)
{
    w->guest.synced = MAX(w->guest.synced, writes);
    w->now.of[MARK_DISK]++;
}

static void world_release(World *w)
{
    mount_marks_set_open(&w->marks, w->guest.mounted, w->now);
    mount_marks_advance(&w->marks, w->committed);
    while (w->held->len) {
        Output *oldest = &g_array_index(w->held, Output, 0);

        if (oldest->mark > w->marks.committed ||
            oldest->explicit > w->committed.of[MARK_EXPLICIT]) {
            break;
        }
        if (!mount_marks_is_lost(&w->marks, oldest->mark)) {
            g_assert_cmpuint(oldest->tells_of, <=, w->durable[oldest->boot]);
            w->released++;
        }
        g_array_remove_index(w->held, 0);
    }
}

/* The journal makes nothing of an open speculation durable. */
static void world_sync_journal(World *w)
{
    const Guest *real = w->speculating ? &w->checkpoint : &w->guest;

    w->durable[real->boot] = real->synced;
    if (!w->speculating) {
        w->committed.of[MARK_DISK] = w->now.of[MARK_DISK];
    }
}

static void world_end_speculation(World *w, bool fail)
{
    if (fail) {
        w->guest = w->checkpoint;
        mount_marks_load(&w->marks, w->guest.mounted, 0);
        mount_marks_roll_back(&w->marks, w->last_id);
        while (w->held->len &&
               g_array_index(w->held, Output, w->held->len - 1).explicit ==
                   w->last_id) {
            g_array_set_size(w->held, w->held->len - 1);
        }
    }
    w->speculating = false;
    w->now.of[MARK_EXPLICIT] = 0;
    w->committed.of[MARK_EXPLICIT] = w->last_id;
}

static void world_reset_guest(World *w)
{
    /* Keeps the model to one boot whose flushes are not durable. */
    if (!w->speculating) {
        world_sync_journal(w);
        w->guest = (Guest){ .boot = w->guest.boot + 1 };
        mount_marks_lose(&w->marks, w->now);
    }
}

static void world_step(World *w, GRand *rand)
{
    Guest *guest = &w->guest;
    Output output = { mount_marks_current(&w->marks), w->now.of[MARK_EXPLICIT],
                      guest->written, guest->boot };

    switch (g_rand_int_range(rand, 0, 14)) {
    case 0 ... 2:
        guest->written += guest->mounted;
        break;
    case 3 ... 5:
        g_array_append_val(w->held, output);
        break;
    case 6:
        guest->syncing_generation = mount_marks_close(&w->marks);
        guest->syncing_writes = guest->written;
        break;
    case 7:
        world_flush(w, guest->syncing_writes);
        g_assert_true(
            mount_marks_report(&w->marks, guest->syncing_generation, w->now));
        break;
    case 8:
        world_sync_journal(w);
        break;
    case 9:
        if (w->speculating) {
            world_end_speculation(w, g_rand_boolean(rand));
        } else {
            w->checkpoint = *guest;
            w->speculating = true;
            w->now.of[MARK_EXPLICIT] = ++w->last_id;
        }
        break;
    case 10:
        guest->mounted = g_rand_int_range(rand, 0, 4);
        if (!guest->mounted) {
            world_flush(w, guest->written);
        }
        break;
    case 11:
        if (!g_rand_int_range(rand, 0, 4)) {
            world_reset_guest(w);
        }
        break;
    }
    world_release(w);
    g_assert_cmpuint(mount_marks_current(&w->marks), >=, output.mark);
}

static void test_only_durable_writes_are_told_of(void)
{
    for (uint32_t seed = 0; seed < SEEDS; seed++) {
        g_autoptr(GRand) rand = g_rand_new_with_seed(seed);
        g_autoptr(GArray) held = g_array_new(false, false, sizeof(Output));
        World w = { .held = held };

        for (int step = 0; step < STEPS; step++) {
            world_step(&w, rand);
        }

        /* One more sync lets everything go. */
        world_end_speculation(&w, false);
        world_flush(&w, w.guest.written);
        mount_marks_report(&w.marks, mount_marks_close(&w.marks), w.now);
        world_sync_journal(&w);
        world_release(&w);
        g_assert_cmpuint(held->len, ==, 0);
        g_assert_cmpuint(w.released, >, 0);
        mount_marks_clear(&w.marks);
    }
}

static void test_an_open_generation_cannot_be_reported(void)
{
    MountMarks marks = {};

    mount_marks_set_open(&marks, true, (Marks){});
    g_assert_false(
        mount_marks_report(&marks, mount_marks_current(&marks), (Marks){}));
    g_assert_false(mount_marks_report(&marks, UINT64_MAX, (Marks){}));
    mount_marks_advance(&marks, (Marks){});
    g_assert_cmpuint(marks.committed, <, mount_marks_current(&marks));
}

static void test_a_reset_loses_only_what_was_not_reported(void)
{
    MountMarks marks = {};
    uint64_t reported, unreported;

    mount_marks_set_open(&marks, true, (Marks){});
    reported = mount_marks_close(&marks);
    mount_marks_report(&marks, reported, (Marks){});
    unreported = mount_marks_current(&marks);
    mount_marks_lose(&marks, (Marks){});
    mount_marks_advance(&marks, (Marks){});

    g_assert_cmpuint(marks.committed, ==, mount_marks_current(&marks));
    g_assert_false(mount_marks_is_lost(&marks, reported));
    g_assert_true(mount_marks_is_lost(&marks, unreported));
    g_assert_false(mount_marks_is_lost(&marks, mount_marks_current(&marks)));
}

static void test_a_rolled_back_reset_loses_nothing(void)
{
    const Marks speculating = { .of[MARK_EXPLICIT] = 1 };
    MountMarks marks = {};
    uint64_t before;

    mount_marks_set_open(&marks, true, (Marks){});
    before = mount_marks_current(&marks);
    mount_marks_lose(&marks, speculating);
    mount_marks_advance(&marks, (Marks){});
    mount_marks_load(&marks, true, 0);
    mount_marks_roll_back(&marks, 1);
    mount_marks_advance(&marks, speculating);
    g_assert_cmpuint(marks.committed, <, before);

    mount_marks_report(&marks, mount_marks_close(&marks), (Marks){});
    mount_marks_advance(&marks, speculating);
    g_assert_cmpuint(marks.committed, >=, before);
    g_assert_false(mount_marks_is_lost(&marks, before));
}

static void test_a_flood_of_resets_takes_bounded_memory(void)
{
    MountMarks marks = {};
    uint64_t lost[1000];
    Marks now = {};

    for (size_t i = 0; i < G_N_ELEMENTS(lost); i++) {
        now.of[MARK_DISK]++;
        mount_marks_set_open(&marks, true, now);
        lost[i] = mount_marks_current(&marks);
        mount_marks_lose(&marks, now);
    }
    g_assert_cmpuint(marks.reports.length, ==, MOUNT_MAX_REPORTS);
    mount_marks_advance(&marks, now);
    for (size_t i = 0; i < G_N_ELEMENTS(lost); i++) {
        g_assert_true(mount_marks_is_lost(&marks, lost[i]));
    }
    g_assert_false(mount_marks_is_lost(&marks, mount_marks_current(&marks)));
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/mount-marks/only-durable-writes-are-told-of",
                    test_only_durable_writes_are_told_of);
    g_test_add_func("/mount-marks/an-open-generation-cannot-be-reported",
                    test_an_open_generation_cannot_be_reported);
    g_test_add_func("/mount-marks/a-reset-loses-only-what-was-not-reported",
                    test_a_reset_loses_only_what_was_not_reported);
    g_test_add_func("/mount-marks/a-rolled-back-reset-loses-nothing",
                    test_a_rolled_back_reset_loses_nothing);
    g_test_add_func("/mount-marks/a-flood-of-resets-takes-bounded-memory",
                    test_a_flood_of_resets_takes_bounded_memory);
    return g_test_run();
}
