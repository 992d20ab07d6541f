/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A journal's policies one by one, and its workers on real threads. */
#include <errno.h>
#include <string.h>

#include "sim-storage.h"

#define KIB 1024
#define MIB (1024 * KIB)
#define DISK_BYTES (256 * KIB)
#define BLOCK (4 * KIB)

static JournalRoute write_block(SimStorage *s, unsigned block, uint8_t fill,
                                bool may_wait)
{
    uint8_t data[BLOCK];

    memset(data, fill, sizeof(data));
    return sim_storage_write(
        s, (JournalRequest){ JOURNAL_WRITE, 0, block * BLOCK, BLOCK, data, 0 },
        may_wait);
}

static uint64_t flush_early(Journal *journal)
{
    bool image_suffices;
    uint64_t mark = journal_flush(journal, &image_suffices);

    journal_acknowledge(journal, mark);
    return mark;
}

static void work(Journal *journal)
{
    while (journal_sync_step(journal) || journal_write_back_step(journal)) {
    }
}

static uint8_t block_after_cut(SimStorage *s, unsigned block)
{
    g_autoptr(GRand) rand = g_rand_new_with_seed(1);
    g_autoptr(SimStorage) after = sim_storage_cut(s, rand);

    g_assert_true(sim_storage_recover(after, NULL));
    return after->disks[0].stable->data[block * BLOCK];
}

static void test_one_sync_serves_many_flushes_and_overwrites_merge(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    Journal *journal = sim_storage_start(s, MIB, true, NULL);
    uint64_t mark = 0;

    for (unsigned i = 1; i <= 100; i++) {
        write_block(s, i % 2, i, false);
        mark = flush_early(journal);
    }
    g_assert_cmpuint(journal_status(journal).durable, <, mark);
    journal_sync_step(journal);
    g_assert_cmpuint(journal_status(journal).durable, ==, mark);
    g_assert_cmpuint(journal_status(journal).counters.syncs, ==, 1);
    g_assert_cmpuint(journal_status(journal).counters.image_flushes, ==, 0);

    work(journal);
    g_assert_cmpuint(journal_status(journal).counters.written_back_bytes, ==,
                     2 * BLOCK);
    g_assert_cmpuint(s->disks[0].stable->data[0], ==, 100);
}

static void test_a_write_goes_straight_only_when_nothing_forbids_it(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    Journal *journal = sim_storage_start(s, MIB, false, NULL);

    g_assert_cmpint(write_block(s, 0, 1, false), ==, JOURNAL_ROUTE_IMAGE);
    journal_begin(journal, 1);
    g_assert_cmpint(write_block(s, 1, 1, false), ==, JOURNAL_ROUTE_APPEND);
    flush_early(journal);
    journal_commit(journal, 1);

    /* A flush is owed. */
    g_assert_cmpint(write_block(s, 2, 1, false), ==, JOURNAL_ROUTE_APPEND);
    journal_sync_step(journal);
    g_assert_cmpuint(s->disks[0].stable->data[0], ==, 1);
    g_assert_cmpint(write_block(s, 3, 1, false), ==, JOURNAL_ROUTE_IMAGE);

    /* A record overlaps. */
    g_assert_cmpint(write_block(s, 1, 2, false), ==, JOURNAL_ROUTE_APPEND);
    work(journal);
    g_assert_cmpint(write_block(s, 1, 3, false), ==, JOURNAL_ROUTE_IMAGE);
}

static void test_with_xsync_only_a_long_run_goes_straight(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(4 * MIB);
    Journal *journal = sim_storage_start(s, 4 * MIB, true, NULL);

    for (unsigned block = 0; block < 1000; block++) {
        write_block(s, block, 1, false);
    }
    g_assert_cmpuint(journal_status(journal).counters.journalled_bytes, <=,
                     2 * MIB);
    flush_early(journal);
    work(journal);
    g_assert_cmpint(write_block(s, 1000, 1, false), ==, JOURNAL_ROUTE_APPEND);
}

static void test_marks_wait_only_for_their_own_speculations(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    Journal *journal = sim_storage_start(s, MIB, true, NULL);
    uint64_t before, inside;

    write_block(s, 0, 1, false);
    before = flush_early(journal);
    journal_begin(journal, 1);
    write_block(s, 0, 2, false);
    inside = flush_early(journal);
    work(journal);
    g_assert_cmpuint(journal_status(journal).durable, ==, before);

    journal_abort(journal, 1);
    work(journal);
    g_assert_cmpuint(journal_status(journal).durable, ==, inside);
    g_assert_cmpuint(block_after_cut(s, 0), ==, 1);
}

static void test_a_speculation_larger_than_the_ring(const void *commit)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    Journal *journal = sim_storage_start(s, JOURNAL_MIN_CAPACITY, true, NULL);
    unsigned blocks = DISK_BYTES / BLOCK;

    journal_begin(journal, 1);
    for (unsigned block = 0; block < blocks; block++) {
        write_block(s, block, 7, false);
        work(journal);
    }
    g_assert_true(journal_status(journal).full);
    g_assert_cmpuint(block_after_cut(s, 0), ==, 0);

    commit ? journal_commit(journal, 1) : journal_abort(journal, 1);
    g_assert_false(journal_status(journal).full);
    work(journal);
    g_assert_true(journal_status(journal).empty);
    for (unsigned block = 0; block < blocks; block++) {
        g_assert_cmpuint(s->disks[0].stable->data[block * BLOCK], ==,
                         commit ? 7 : 0);
    }
}

static int assert_all_or_nothing(void *opaque, SimFile *file, bool sync)
{
    g_autoptr(SimStorage) after = sim_storage_copy(file->storage);
    uint8_t *disk;

    g_assert_true(sim_storage_recover(after, NULL));
    disk = after->disks[0].stable->data;
    g_assert_cmpuint(disk[BLOCK], ==, disk[10 * BLOCK]);
    return 0;
}

static void test_a_speculation_that_fits_replays_whole_or_not_at_all(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    Journal *journal = sim_storage_start(s, JOURNAL_MIN_CAPACITY, true, NULL);

    /* These leave room for only a part of it, until they are written back. */
    for (unsigned i = 0; i < 10; i++) {
        write_block(s, 0, 1, false);
    }
    journal_sync_step(journal);
    journal_begin(journal, 1);
    for (unsigned block = 1; block <= 10; block++) {
        write_block(s, block, 7, false);
    }
    journal_commit(journal, 1);
    s->before = assert_all_or_nothing;
    work(journal);
    g_assert_cmpuint(s->disks[0].stable->data[10 * BLOCK], ==, 7);
}

static void test_memory_is_capped(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    Journal *journal = sim_storage_start(s, 64 * MIB, true, NULL);

    while (write_block(s, 0, 1, true) == JOURNAL_ROUTE_APPEND) {
        g_assert_cmpuint(journal_status(journal).pending, <, 33 * MIB);
    }
    /* A drain cannot wait. */
    g_assert_cmpint(write_block(s, 0, 1, false), ==, JOURNAL_ROUTE_APPEND);
    journal_sync_step(journal);
    g_assert_cmpuint(journal_status(journal).pending, ==, 0);
}

static int fail_syncs_of(void *failing, SimFile *file, bool sync)
{
    return sync && file == failing ? -EIO : 0;
}

static void test_records_are_counted_too(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    Journal *journal = sim_storage_start(s, MIB, true, NULL);
    JournalRequest zero = { JOURNAL_ZERO, 0, 0, BLOCK, NULL, 0 };

    journal_begin(journal, 1);
    for (int n = 0; n < 16384; n++) {
        g_assert_false(journal_status(journal).full);
        sim_storage_write(s, zero, false);
    }
    g_assert_true(journal_status(journal).full);
}

static void test_writes_that_cannot_wait_are_refused_in_the_end(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    g_autofree uint8_t *data = g_malloc0(DISK_BYTES);
    JournalRequest write = { JOURNAL_WRITE, 0, 0, DISK_BYTES, data, 0 };
    int kept = 0;

    journal_begin(sim_storage_start(s, 64 * MIB, true, NULL), 1);
    while (sim_storage_write(s, write, false) == JOURNAL_ROUTE_APPEND) {
        g_assert_cmpint(++kept, <=, 1024 * MIB / DISK_BYTES);
    }
    g_assert_cmpint(kept, >, 1000 * MIB / DISK_BYTES);
}

static void test_names_must_fit_the_header(void)
{
    g_autofree char *name = g_strnfill(63 * KIB, 'x');
    JournalDisk disk = { .name = name, .format = "raw", .location = "disk" };
    g_autoptr(GArray) disks = g_array_new(false, false, sizeof(JournalDisk));

    for (int count = 1; count <= 3; count++) {
        JournalHeader header = { .disks = g_array_append_val(disks, disk) };
        g_autoptr(GByteArray) bytes = journal_header_encode(&header);

        g_assert_cmpint(bytes != NULL, ==, count < 3);
    }
}

static void test_a_failed_sync_is_not_trusted(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    Journal *journal = sim_storage_start(s, MIB, true, NULL);
    uint64_t mark;

    write_block(s, 0, 1, false);
    mark = flush_early(journal);
    s->before = fail_syncs_of;
    s->opaque = &s->journal;
    journal_sync_step(journal);
    g_assert_cmpint(journal_status(journal).fault.error, ==, EIO);
    g_assert_cmpuint(journal_status(journal).durable, <, mark);
    g_assert_cmpuint(block_after_cut(s, 0), ==, 0);

    s->opaque = &s->disks[0];
    journal_sync_step(journal);
    g_assert_cmpint(journal_status(journal).fault.error, ==, 0);
    g_assert_cmpuint(block_after_cut(s, 0), ==, 1);

    journal_write_back_step(journal);
    g_assert_cmpuint(journal_status(journal).fault.disk, ==, 0);
    s->before = NULL;
    work(journal);
    g_assert_true(journal_status(journal).empty);
    g_assert_cmpuint(s->disks[0].stable->data[0], ==, 1);
}

static void test_losing_a_straight_write_is_final(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    Journal *journal = sim_storage_start(s, MIB, false, NULL);
    uint64_t mark;

    write_block(s, 0, 1, false);
    mark = flush_early(journal);
    s->before = fail_syncs_of;
    s->opaque = &s->disks[0];
    journal_sync_step(journal);
    s->before = NULL;
    work(journal);
    g_assert_true(journal_status(journal).fault.permanent);
    g_assert_cmpuint(journal_status(journal).durable, <, mark);
}

static GMutex change_lock;
static GCond change;

static void note_change(void)
{
    g_mutex_lock(&change_lock);
    g_cond_broadcast(&change);
    g_mutex_unlock(&change_lock);
}

/* A wake-up that is lost anywhere makes this hang until Meson's timeout. */
static void await_durable(Journal *journal, uint64_t mark, bool empty)
{
    JournalStatus status;

    g_mutex_lock(&change_lock);
    while (status = journal_status(journal),
           status.durable < mark || (empty && !status.empty)) {
        g_cond_wait(&change, &change_lock);
    }
    g_mutex_unlock(&change_lock);
}

static void *run_syncer(void *journal)
{
    journal_run_syncer(journal);
    return NULL;
}

static void *run_write_back(void *journal)
{
    journal_run_write_back(journal);
    return NULL;
}

static void test_workers_keep_up_on_threads(const void *xsync)
{
    g_autoptr(GRand) rand = g_rand_new_with_seed(0);
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    Journal *journal =
        sim_storage_start(s, JOURNAL_MIN_CAPACITY, xsync, note_change);
    GThread *syncer = g_thread_new("syncer", run_syncer, journal);
    GThread *write_back = g_thread_new("write-back", run_write_back, journal);
    uint8_t blocks[DISK_BYTES / BLOCK] = { 0 }, saved[sizeof(blocks)], found;

    for (uint64_t id = 1; id <= 300; id++) {
        bool keep = g_rand_int_range(rand, 0, 3);
        uint64_t mark;

        memcpy(saved, blocks, sizeof(saved));
        journal_begin(journal, id);
        for (int n = g_rand_int_range(rand, 0, 24); n; n--) {
            unsigned block = g_rand_int_range(rand, 0, sizeof(blocks));

            sim_storage_read(s, 0, block * BLOCK, &found, 1, NULL);
            g_assert_cmpuint(found, ==, blocks[block]);
            blocks[block] = g_rand_int(rand);
            write_block(s, block, blocks[block], false);
        }
        mark = flush_early(journal);
        journal_hurry(journal, mark);
        if (keep) {
            journal_commit(journal, id);
        } else {
            journal_abort(journal, id);
            memcpy(blocks, saved, sizeof(saved));
        }
        if (g_rand_boolean(rand)) {
            await_durable(journal, mark, false);
        }
    }

    journal_set_draining(journal, true);
    await_durable(journal, 0, true);
    journal_stop(journal);
    g_thread_join(syncer);
    g_thread_join(write_back);
    for (unsigned block = 0; block < sizeof(blocks); block++) {
        g_assert_cmpuint(s->disks[0].stable->data[block * BLOCK], ==,
                         blocks[block]);
    }
}

static void test_a_steady_guest_is_synced_before_it_answers(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);
    Journal *journal = sim_storage_start(s, MIB, true, note_change);
    GThread *syncer = g_thread_new("syncer", run_syncer, journal);
    int64_t began = g_get_monotonic_time();

    for (unsigned reply = 0; reply < 50; reply++) {
        uint64_t mark;

        write_block(s, 0, 1, false);
        flush_early(journal);
        write_block(s, 1, 1, false);
        mark = flush_early(journal);
        if (reply < 5) {
            journal_hurry(journal, mark);
        }
        await_durable(journal, mark, false);
        journal_note_output(journal);
    }
    /* By the clock alone, each would have waited 4 s. */
    g_assert_cmpint(g_get_monotonic_time() - began, <, G_TIME_SPAN_MINUTE);
    journal_stop(journal);
    g_thread_join(syncer);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/journal/group-commit",
                    test_one_sync_serves_many_flushes_and_overwrites_merge);
    g_test_add_func("/journal/straight/rules",
                    test_a_write_goes_straight_only_when_nothing_forbids_it);
    g_test_add_func("/journal/straight/xsync",
                    test_with_xsync_only_a_long_run_goes_straight);
    g_test_add_func("/journal/marks",
                    test_marks_wait_only_for_their_own_speculations);
    g_test_add_data_func("/journal/full/commit", "commit",
                         test_a_speculation_larger_than_the_ring);
    g_test_add_data_func("/journal/full/abort", NULL,
                         test_a_speculation_larger_than_the_ring);
    g_test_add_func("/journal/full/atomic",
                    test_a_speculation_that_fits_replays_whole_or_not_at_all);
    g_test_add_func("/journal/memory", test_memory_is_capped);
    g_test_add_func("/journal/fault/repeated",
                    test_a_failed_sync_is_not_trusted);
    g_test_add_func("/journal/fault/final",
                    test_losing_a_straight_write_is_final);
    g_test_add_data_func("/journal/threads/xsync", "xsync",
                         test_workers_keep_up_on_threads);
    g_test_add_data_func("/journal/threads/honest", NULL,
                         test_workers_keep_up_on_threads);
    g_test_add_func("/journal/threads/rhythm",
                    test_a_steady_guest_is_synced_before_it_answers);
    g_test_add_func("/journal/records", test_records_are_counted_too);
    g_test_add_func("/journal/names", test_names_must_fit_the_header);
    /* It takes 1 GiB of memory. */
    if (g_test_slow()) {
        g_test_add_func("/journal/hard-limit",
                        test_writes_that_cannot_wait_are_refused_in_the_end);
    }
    return g_test_run();
}
