/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The reader on damaged and hostile files, and on one that version 1 wrote.
 * "-m slow" fuzzes for much longer.
 */
#include <string.h>
#include <xxhash.h>

#include "speculation/core/journal/store/scan.h"
#include "sim-storage.h"

#define DISK_BYTES (64 * SIM_SECTOR)
#define BATCHES 5
#define RECORDS (3 * BATCHES)
#define SALT 1 /* of the first session on simulated storage */

static uint8_t *batch_at(SimStorage *s, unsigned index)
{
    return s->journal.cached->data + JOURNAL_RING_OFFSET +
           index * JOURNAL_BLOCK;
}

/* Batches of one block each, with no receipt after them. */
static SimStorage *crashed_storage(void)
{
    SimStorage *s = sim_storage_new(DISK_BYTES);
    Journal *journal = sim_storage_start(s, JOURNAL_MIN_CAPACITY, true, NULL);
    uint8_t data[SIM_SECTOR];

    for (unsigned i = 0; i < RECORDS; i++) {
        JournalRequest write = {
            .action = i % 3 ? JOURNAL_WRITE : JOURNAL_ZERO,
            .disk = i % SIM_DISKS,
            .offset = i * SIM_SECTOR,
            .length = SIM_SECTOR,
            .data = i % 3 ? data : NULL,
        };

        memset(data, i, sizeof(data));
        sim_storage_write(s, write, false);
        if (i % 3 == 2) {
            journal_sync_step(journal);
        }
    }
    return s;
}

static void assert_records(SimStorage *s, unsigned count, bool torn)
{
    g_autoptr(GError) error = NULL;
    g_autoptr(JournalScan) scan = journal_scan(&s->journal.file, &error);

    g_assert_no_error(error);
    g_assert_cmpuint(scan->records->len, ==, count);
    g_assert_cmpint(scan->torn, ==, torn);
}

static void assert_refused(SimStorage *s, JournalError cause)
{
    g_autoptr(GError) error = NULL;
    g_autoptr(SimStorage) copy = sim_storage_copy(s);

    g_assert_false(sim_storage_recover(copy, &error));
    g_assert_error(error, JOURNAL_ERROR, (int)cause);
    g_assert_cmpuint(copy->journal.unsynced->len, ==, s->journal.unsynced->len);
    for (unsigned disk = 0; disk < SIM_DISKS; disk++) {
        g_assert_cmpmem(copy->disks[disk].cached->data, DISK_BYTES,
                        s->disks[disk].cached->data, DISK_BYTES);
    }
}

static void test_damage_in_the_middle_is_refused(void)
{
    g_autoptr(SimStorage) s = crashed_storage();

    for (unsigned batch = 0; batch < BATCHES - 1; batch++) {
        for (unsigned at = 0; at < 2 * SIM_SECTOR; at += 29) {
            batch_at(s, batch)[at] ^= 1;
            assert_refused(s, JOURNAL_ERROR_DAMAGED);
            batch_at(s, batch)[at] ^= 1;
        }
    }
    memset(batch_at(s, 0), 0, (BATCHES - 1) * JOURNAL_BLOCK);
    assert_refused(s, JOURNAL_ERROR_DAMAGED);
}

static void test_the_last_batch_is_torn_unless_it_has_a_receipt(void)
{
    g_autoptr(SimStorage) s = crashed_storage();

    assert_records(s, RECORDS, false);
    batch_at(s, BATCHES - 1)[200] ^= 1;
    assert_records(s, RECORDS - 3, true);
    journal_write_receipt(s->client);
    assert_refused(s, JOURNAL_ERROR_DAMAGED);
    batch_at(s, BATCHES - 1)[200] ^= 1;
    assert_records(s, RECORDS, false);
}

static void test_either_header_will_do(void)
{
    g_autoptr(SimStorage) s = crashed_storage();
    uint8_t *first = s->journal.cached->data + 60;

    first[0] ^= 1;
    assert_records(s, RECORDS, false);
    first[JOURNAL_HEADER_ROOM] ^= 1;
    assert_refused(s, JOURNAL_ERROR_DAMAGED);
    first[0] ^= 1;
    assert_records(s, RECORDS, false);
}

static void test_other_files_are_refused(void)
{
    g_autoptr(SimStorage) s = crashed_storage();
    GByteArray *file = s->journal.cached;

    file->data[JOURNAL_HEADER_ROOM + 8]++;
    assert_refused(s, JOURNAL_ERROR_NEWER);
    file->data[JOURNAL_HEADER_ROOM + 8]--;
    g_byte_array_set_size(file, file->len - 1);
    assert_refused(s, JOURNAL_ERROR_DAMAGED);

    /* An empty image that is named by mistake is not taken over. */
    memset(file->data, 0, file->len);
    assert_refused(s, JOURNAL_ERROR_FOREIGN);
    g_byte_array_set_size(file, 0);
    assert_refused(s, JOURNAL_ERROR_BLANK);
}

static void test_an_earlier_session_never_replays(void)
{
    g_autoptr(SimStorage) crashed = crashed_storage();
    g_autoptr(SimStorage) s = sim_storage_copy(crashed);

    g_assert_true(sim_storage_recover(s, NULL));
    sim_storage_start(s, JOURNAL_MIN_CAPACITY, true, NULL);
    assert_records(s, 0, false);
}

static void put(GByteArray *out, uint64_t value, unsigned width)
{
    value = GUINT64_TO_LE(value);
    g_byte_array_append(out, (uint8_t *)&value, width);
}

static void put_text(GByteArray *out, const char *text)
{
    g_byte_array_append(out, (const uint8_t *)text, strlen(text));
}

/* Built from docs/journal.md, without the encoder.  It must never change. */
static void write_version_1(SimStorage *s)
{
    g_autoptr(GByteArray) body = g_byte_array_new();
    g_autoptr(GByteArray) head = g_byte_array_new();
    g_autoptr(GByteArray) out = g_byte_array_new();
    /* generation, session (2), salt, capacity, tail, synced, applied, commit */
    const uint64_t fields[] = { 7, 1, 2, 99, 65536, 69632, 0, 5, 5 };

    for (unsigned i = 0; i < G_N_ELEMENTS(fields); i++) {
        put(body, fields[i], 8);
    }
    put(body, 0, 4); /* flags */
    put(body, 1, 4); /* disks */
    put(body, DISK_BYTES, 8);
    put(body, 0, 8); /* stamp */
    put(body, 0, 4); /* kind */
    for (unsigned i = 0; i < 3; i++) {
        put(body, 3, 4);
        put_text(body, "raw");
    }
    put_text(out, "SPECVMJ\n");
    put(out, 1, 4);
    put(out, 24 + body->len, 4);
    put(out, XXH3_64bits(body->data, body->len), 8);
    g_byte_array_append(out, body->data, body->len);
    g_byte_array_set_size(s->journal.cached, 262144 + 65536);
    memset(s->journal.cached->data, 0, s->journal.cached->len);
    memcpy(s->journal.cached->data + 131072, out->data, out->len);

    /* Applied already, committed, and uncommitted. */
    g_byte_array_set_size(body, 0);
    for (uint64_t sequence = 4; sequence <= 6; sequence++) {
        put(body, sequence, 8);
        put(body, sequence * 2, 8); /* offset */
        put(body, 2, 8);            /* length */
        put(body, 0, 4);            /* disk */
        put(body, 1, 4);            /* a write */
        put_text(body, "ok");
    }
    put(head, 69632, 8);
    put(head, 64 + body->len, 4);
    put(head, 3, 4);
    put(head, 69632, 8); /* synced */
    put(head, 6, 8);     /* committed */
    put(head, 0, 8);     /* aborted */
    put(head, XXH3_64bits_withSeed(body->data, body->len, 99), 8);
    g_byte_array_set_size(out, 0);
    put_text(out, "SPECVMB\n");
    put(out, XXH3_64bits_withSeed(head->data, head->len, 99), 8);
    g_byte_array_append(out, head->data, head->len);
    g_byte_array_append(out, body->data, body->len);
    memcpy(s->journal.cached->data + 262144 + 4096, out->data, out->len);
}

static void test_version_1_stays_readable(void)
{
    g_autoptr(SimStorage) s = sim_storage_new(DISK_BYTES);

    write_version_1(s);
    g_assert_true(sim_storage_recover(s, NULL));
    g_assert_cmpmem(s->disks[0].stable->data + 8, 6, "\0\0ok\0\0", 6);
}

static void mutate(GRand *rand, uint8_t *bytes, size_t length)
{
    static const uint64_t edges[] = { 0,         1,          64,
                                      4096,      DISK_BYTES, UINT32_MAX,
                                      INT64_MAX, UINT64_MAX, UINT64_MAX - 511 };
    size_t at = g_rand_int_range(rand, 0, length - 8);

    if (g_rand_boolean(rand)) {
        bytes[at] ^= 1 << g_rand_int_range(rand, 0, 8);
    } else {
        memcpy(bytes + at / 4 * 4,
               &edges[g_rand_int_range(rand, 0, G_N_ELEMENTS(edges))],
               g_rand_boolean(rand) ? 4 : 8);
    }
}

/* Checksums would stop nearly every mutation at the door, so these mend them.
 */

static void mutate_header(GRand *rand, SimStorage *s)
{
    uint8_t *header = s->journal.cached->data;
    uint32_t length;

    mutate(rand, header + 8, 220);
    memcpy(&length, header + 12, sizeof(length));
    length = GUINT32_FROM_LE(length);
    if (length >= 24 && length <= JOURNAL_HEADER_ROOM) {
        uint64_t sum = GUINT64_TO_LE(XXH3_64bits(header + 24, length - 24));

        memcpy(header + 16, &sum, sizeof(sum));
    }
    memcpy(header + JOURNAL_HEADER_ROOM, header, JOURNAL_BLOCK);
}

static void mutate_batch(GRand *rand, SimStorage *s)
{
    uint8_t *bytes = batch_at(s, g_rand_int_range(rand, 0, BATCHES));
    JournalBatch batch;
    uint64_t sum;

    mutate(rand, bytes + 16, JOURNAL_BATCH_HEAD + 2 * JOURNAL_RECORD_HEAD - 8);
    sum = GUINT64_TO_LE(XXH3_64bits_withSeed(bytes + 16, 48, SALT));
    memcpy(bytes + 8, &sum, sizeof(sum));
    if (journal_batch_decode(bytes, SALT, &batch) &&
        batch.length <= JOURNAL_BLOCK) {
        journal_batch_seal(bytes, &batch, SALT);
    }
}

/* QEMU refuses a journal whose disks are not the ones at hand. */
static bool is_for_our_disks(const JournalScan *scan)
{
    GArray *disks = scan->header.disks;
    bool ours = disks->len == SIM_DISKS;

    for (unsigned i = 0; ours && i < SIM_DISKS; i++) {
        ours = g_array_index(disks, JournalDisk, i).size == DISK_BYTES;
    }
    return ours;
}

/* The sanitizers judge, and storage asserts that requests are within bounds. */
static void test_fuzz(void)
{
    g_autoptr(GRand) rand = g_rand_new_with_seed(0);
    g_autoptr(SimStorage) original = crashed_storage();
    unsigned rounds = g_test_slow() ? 50000 : 2000, replayed = 0, refused = 0;

    while (rounds--) {
        g_autoptr(SimStorage) s = sim_storage_copy(original);
        GByteArray *file = s->journal.cached;
        g_autoptr(JournalScan) scan = NULL;
        g_autoptr(GError) error = NULL;

        for (int n = g_rand_int_range(rand, 1, 4); n; n--) {
            (g_rand_int_range(rand, 0, 3) ? mutate_batch : mutate_header)(rand,
                                                                          s);
        }
        if (!g_rand_int_range(rand, 0, 20)) {
            g_byte_array_set_size(
                file,
                g_rand_int_range(rand, 0, 2 << g_rand_int_range(rand, 0, 18)));
        }

        scan = journal_scan(&s->journal.file, &error);
        g_assert_true(!scan != !error);
        refused += !scan;
        if (scan && is_for_our_disks(scan)) {
            replayed += sim_storage_recover(s, NULL);
        }
    }
    g_assert_cmpuint(replayed, >, 100);
    g_assert_cmpuint(refused, >, 100);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/journal/reader/damage-in-the-middle",
                    test_damage_in_the_middle_is_refused);
    g_test_add_func("/journal/reader/torn-tail",
                    test_the_last_batch_is_torn_unless_it_has_a_receipt);
    g_test_add_func("/journal/reader/either-header",
                    test_either_header_will_do);
    g_test_add_func("/journal/reader/other-files",
                    test_other_files_are_refused);
    g_test_add_func("/journal/reader/earlier-session",
                    test_an_earlier_session_never_replays);
    g_test_add_func("/journal/reader/version-1", test_version_1_stays_readable);
    g_test_add_func("/journal/reader/fuzz", test_fuzz);
    return g_test_run();
}
