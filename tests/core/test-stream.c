/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Epochs from encoder to receiver, and a receiver fed with damaged ones. */
#include <zstd.h>

#include "speculation/core/stream/epoch.h"
#include "speculation/core/stream/page-delta.h"

enum {
    BLOCKS = 2,
    PAGES = 96,
    BLOCK_BYTES = PAGES * POOL_PAGE_SIZE
};
enum {
    DISK_BYTES = 1024 * 1024
};

/* Separate allocations, so that the sanitizer sees any access past one. */
typedef struct Side {
    uint8_t *ram[BLOCKS];
    uint8_t *disk;
} Side;

typedef struct World {
    GRand *rand;
    Side primary, standby;
    PageCache *cache;
    PageChanges *changes; /* of the next epoch */
    EpochEncoder *encoder;
    GPtrArray *payloads; /* of GBytes: the epoch that was encoded last */
    uint64_t number;
    EpochBlock blocks[BLOCKS];
    EpochReceiver *receiver;
} World;

static void side_init(Side *side)
{
    for (int block = 0; block < BLOCKS; block++) {
        side->ram[block] = g_malloc0(BLOCK_BYTES);
    }
    side->disk = g_malloc0(DISK_BYTES);
}

static void side_free(Side *side)
{
    for (int block = 0; block < BLOCKS; block++) {
        g_free(side->ram[block]);
    }
    g_free(side->disk);
}

static bool sides_equal(const Side *a, const Side *b)
{
    return !memcmp(a->ram[0], b->ram[0], BLOCK_BYTES) &&
           !memcmp(a->ram[1], b->ram[1], BLOCK_BYTES) &&
           !memcmp(a->disk, b->disk, DISK_BYTES);
}

static void collect(const void *payload, size_t length, bool last, void *opaque)
{
    g_ptr_array_add(((World *)opaque)->payloads, g_bytes_new(payload, length));
}

static EpochReceiver *receiver_new(World *world, uint64_t max_bytes)
{
    static const uint64_t disk_size = DISK_BYTES;

    return epoch_receiver_new(
        &(EpochTarget){ world->blocks, BLOCKS, &disk_size, 1, max_bytes });
}

static World *world_new(int seed, size_t cache_pages)
{
    World *world = g_new0(World, 1);

    world->rand = g_rand_new_with_seed(seed);
    side_init(&world->primary);
    side_init(&world->standby);
    world->cache = page_cache_new(cache_pages);
    world->changes = page_changes_new(world->cache);
    world->encoder = epoch_encoder_new(collect, world);
    world->payloads =
        g_ptr_array_new_with_free_func((GDestroyNotify)g_bytes_unref);
    for (int block = 0; block < BLOCKS; block++) {
        world->blocks[block] = (EpochBlock){ world->standby.ram[block], PAGES };
    }
    world->receiver = receiver_new(world, UINT64_MAX);
    return world;
}

static void world_free(World *world)
{
    epoch_receiver_free(world->receiver);
    g_ptr_array_unref(world->payloads);
    epoch_encoder_free(world->encoder);
    page_changes_free(world->changes);
    page_cache_free(world->cache);
    side_free(&world->primary);
    side_free(&world->standby);
    g_rand_free(world->rand);
    g_free(world);
}

static int pick(World *world, int below)
{
    return g_rand_int_range(world->rand, 0, below);
}

static void scribble(World *world, uint8_t *bytes, size_t length)
{
    for (size_t i = 0; i < length; i++) {
        bytes[i] = g_rand_int(world->rand);
    }
}

static void change_page(World *world)
{
    int block = pick(world, BLOCKS), page = pick(world, PAGES);
    uint8_t *bytes = world->primary.ram[block] + page * POOL_PAGE_SIZE;
    int kind = pick(world, 4), start = pick(world, POOL_PAGE_SIZE);

    if (kind == 0) {
        memset(bytes, 0, POOL_PAGE_SIZE);
    } else if (kind == 1) {
        scribble(world, bytes, POOL_PAGE_SIZE);
    } else if (kind == 2) {
        scribble(world, bytes + start, MIN(20, POOL_PAGE_SIZE - start));
    }
    page_changes_add(world->changes, block, page, bytes, pick(world, 4));
}

static void apply_write(uint8_t *disk, const DiskWrite *write)
{
    if (write->action == JOURNAL_WRITE) {
        memcpy(disk + write->offset, write->data, write->length);
    } else {
        memset(disk + write->offset, 0, write->length);
    }
}

static void change_disk(World *world, int max_length)
{
    size_t length = 1 + pick(world, max_length);
    g_autofree DiskWrite *write = g_malloc(sizeof(*write) + length);

    *write = (DiskWrite){
        .action = JOURNAL_WRITE + pick(world, 4),
        .offset = pick(world, DISK_BYTES - length + 1),
        .length = length,
    };
    scribble(world, write->data, length);
    apply_write(world->primary.disk, write);
    epoch_put_write(world->encoder, write);
}

static PageChanges *take_changes(World *world)
{
    PageChanges *taken = world->changes;

    page_cache_begin_epoch(world->cache);
    world->changes = page_changes_new(world->cache);
    return taken;
}

static void finish_epoch(World *world, PageChanges *changes)
{
    epoch_put_pages(world->encoder, changes);
    page_changes_free(changes);
    epoch_put_end(world->encoder,
                  &(EpochEnd){ ++world->number, EPOCH_WHOLE, 7, 9 });
}

static void encode_epoch(World *world, int changes, int max_write)
{
    g_ptr_array_set_size(world->payloads, 0);
    for (int i = 0; i < changes; i++) {
        if (pick(world, 30)) {
            change_page(world);
        } else {
            change_disk(world, max_write);
        }
    }
    finish_epoch(world, take_changes(world));
}

static bool offer(World *world, const void *payload, size_t length, bool last)
{
    g_autoptr(GError) error = NULL;
    EpochEnd end;
    bool taken =
        epoch_receive(world->receiver, payload, length, last, &end, &error);

    g_assert_true(taken == !error);
    return taken;
}

static bool offer_epoch(World *world)
{
    bool taken = true;

    for (guint i = 0; i < world->payloads->len && taken; i++) {
        size_t length;
        const void *payload =
            g_bytes_get_data(world->payloads->pdata[i], &length);

        taken = offer(world, payload, length, i + 1 == world->payloads->len);
    }
    return taken;
}

static void apply(World *world)
{
    uint64_t pages;
    g_autoptr(GPtrArray) writes = epoch_apply(world->receiver, NULL, &pages);

    for (guint i = 0; i < writes->len; i++) {
        apply_write(world->standby.disk, writes->pdata[i]);
    }
}

static void test_standby_follows_with_any_cache(void)
{
    static const size_t caches[] = { 1, 20, 1000 };
    guint most_payloads = 0;

    for (int seed = 0; seed < 6; seed++) {
        World *world = world_new(seed, caches[seed % G_N_ELEMENTS(caches)]);

        for (int epoch = 0; epoch < 12; epoch++) {
            encode_epoch(world, 20 + pick(world, 300), DISK_WRITE_MAX_DATA);
            most_payloads = MAX(most_payloads, world->payloads->len);
            g_assert_true(offer_epoch(world));
            g_assert_false(sides_equal(&world->primary, &world->standby));
            apply(world);
            g_assert_true(sides_equal(&world->primary, &world->standby));
        }
        world_free(world);
    }
    g_assert_cmpuint(most_payloads, >, 2);
}

static void test_a_small_change_is_small(void)
{
    World *world = world_new(1, 10);
    uint8_t *page = world->primary.ram[0];

    scribble(world, page, POOL_PAGE_SIZE);
    for (int round = 0; round < 2; round++) {
        page[100]++;
        page_changes_add(world->changes, 0, 0, page, true);
        finish_epoch(world, take_changes(world));
    }
    g_assert_cmpuint(g_bytes_get_size(world->payloads->pdata[0]), >, 4096);
    g_assert_cmpuint(g_bytes_get_size(world->payloads->pdata[1]), <, 80);
    world_free(world);
}

/* Fills 32 pages, which is one chunk.  Returns its size on the wire. */
static size_t send_pages(World *world, bool is_noise)
{
    g_ptr_array_set_size(world->payloads, 0);
    for (int page = 0; page < 32; page++) {
        uint8_t *bytes = world->primary.ram[0] + page * POOL_PAGE_SIZE;

        scribble(world, bytes, POOL_PAGE_SIZE);
        for (int i = 0; !is_noise && i < POOL_PAGE_SIZE; i++) {
            bytes[i] = 'a' + bytes[i] % 4;
        }
        page_changes_add(world->changes, 0, page, bytes, true);
    }
    finish_epoch(world, take_changes(world));
    g_assert_true(offer_epoch(world));
    apply(world);
    g_assert_true(sides_equal(&world->primary, &world->standby));
    return g_bytes_get_size(world->payloads->pdata[0]);
}

static void test_noise_turns_compression_off_only_briefly(void)
{
    World *world = world_new(1, 100);
    size_t half = 16 * POOL_PAGE_SIZE;
    int uncompressed = 0;

    for (int i = 0; i < 100; i++) {
        send_pages(world, true);
    }
    while (send_pages(world, false) > half) {
        g_assert_cmpint(++uncompressed, <=, 16);
    }
    g_assert_cmpint(uncompressed, >, 0);

    /* Text that replaces noise is not sent as its XOR with that. */
    send_pages(world, true);
    send_pages(world, true);
    g_assert_cmpuint(send_pages(world, false), <, half);
    world_free(world);
}

static void test_an_epoch_that_waits_keeps_its_own_pages(void)
{
    World *world = world_new(4, 50);
    PageChanges *waiting = take_changes(world);
    Side expected;

    side_init(&expected);
    for (int epoch = 0; epoch < 40; epoch++) {
        for (int i = 0; i < 100; i++) {
            change_page(world);
        }
        g_ptr_array_set_size(world->payloads, 0);
        finish_epoch(world, waiting);
        g_assert_true(offer_epoch(world));
        apply(world);
        g_assert_true(sides_equal(&expected, &world->standby));

        waiting = take_changes(world);
        for (int block = 0; block < BLOCKS; block++) {
            memcpy(expected.ram[block], world->primary.ram[block], BLOCK_BYTES);
        }
    }
    page_changes_free(waiting);
    side_free(&expected);
    world_free(world);
}

static void test_a_cycle_larger_than_the_cache_copies_only_the_excess(void)
{
    World *world = world_new(5, PAGES - 6);

    for (int round = 0; round < 5; round++) {
        for (int page = 0; page < PAGES; page++) {
            uint8_t *bytes = world->primary.ram[0] + page * POOL_PAGE_SIZE;

            bytes[8]++;
            page_changes_add(world->changes, 0, page, bytes, true);
        }
        g_assert_cmpuint(page_changes_bytes(world->changes) / POOL_PAGE_SIZE,
                         ==, round ? 6 : PAGES);
        finish_epoch(world, take_changes(world));
    }
    world_free(world);
}

static void test_epochs_out_of_order_or_too_large_are_refused(void)
{
    World *world = world_new(2, 10);

    encode_epoch(world, 20, 100);
    g_assert_true(offer_epoch(world));
    apply(world);
    g_assert_false(offer_epoch(world));

    epoch_receiver_free(world->receiver);
    world->receiver = receiver_new(world, 1000);
    g_assert_false(offer_epoch(world));
    world_free(world);
}

/* A peer can make any records, and give them the right checksums. */
static void test_forged_records_stay_in_bounds(void)
{
    g_autofree uint8_t *records = g_malloc(EPOCH_MAX_CHUNK);
    g_autofree uint8_t *forged = g_malloc(2 * EPOCH_MAX_CHUNK);
    World *world = world_new(3, 10);
    int taken = 0, refused = 0;

    for (int round = 0; round < 4000; round++) {
        size_t length, size;
        const void *payload;

        world->number = 0;
        encode_epoch(world, 1 + pick(world, 6), 64);
        payload = g_bytes_get_data(world->payloads->pdata[0], &length);
        size = ZSTD_decompress(records, EPOCH_MAX_CHUNK, payload, length);
        for (int flips = 1 + pick(world, 3); flips; flips--) {
            records[pick(world, pick(world, 2) ? size : MIN(size, 24))] ^=
                1 << pick(world, 8);
        }
        size -= pick(world, 8) ? 0 : pick(world, size);
        length = ZSTD_compress(forged, 2 * EPOCH_MAX_CHUNK, records, size, 1);
        if (!pick(world, 8)) {
            forged[pick(world, length)] ^= 1 + pick(world, 255);
        }

        epoch_receiver_free(world->receiver);
        world->receiver = receiver_new(world, UINT64_MAX);
        if (offer(world, forged, length, true)) {
            apply(world);
            taken++;
        } else {
            refused++;
        }
    }
    g_assert_cmpint(taken, >, 100);
    g_assert_cmpint(refused, >, 100);
    world_free(world);
}

static bool frame_is_taken(const uint8_t *frame, uint64_t index, size_t length)
{
    StreamHead head;

    return stream_head_decode(frame, index, &head, NULL) &&
           head.length == length &&
           stream_payload_check(&head, frame + STREAM_HEAD_BYTES, NULL);
}

static void test_every_flipped_bit_of_a_frame_is_noticed(void)
{
    static const char payload[] = "some payload";
    uint8_t frame[STREAM_HEAD_BYTES + sizeof(payload)];

    stream_head_encode(frame, 5, STREAM_ACK, payload, sizeof(payload));
    memcpy(frame + STREAM_HEAD_BYTES, payload, sizeof(payload));
    g_assert_true(frame_is_taken(frame, 5, sizeof(payload)));
    g_assert_false(frame_is_taken(frame, 6, sizeof(payload)));
    for (size_t bit = 0; bit < 8 * sizeof(frame); bit++) {
        frame[bit / 8] ^= 1 << bit % 8;
        g_assert_false(frame_is_taken(frame, 5, sizeof(payload)));
        frame[bit / 8] ^= 1 << bit % 8;
    }
}

static void test_greeting_names_another_version(void)
{
    g_autoptr(GError) error = NULL;
    uint8_t greeting[STREAM_GREETING_BYTES];

    stream_greeting_encode(greeting);
    g_assert_cmpmem(greeting, sizeof(greeting), "SPECVMR\n\1\0\0\0", 12);
    g_assert_true(stream_greeting_check(greeting, NULL));
    greeting[8] = 2;
    g_assert_false(stream_greeting_check(greeting, &error));
    g_assert_nonnull(strstr(error->message, "version 2"));
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/epoch/follows", test_standby_follows_with_any_cache);
    g_test_add_func("/epoch/small", test_a_small_change_is_small);
    g_test_add_func("/epoch/noise",
                    test_noise_turns_compression_off_only_briefly);
    g_test_add_func("/epoch/waits",
                    test_an_epoch_that_waits_keeps_its_own_pages);
    g_test_add_func("/epoch/cycle",
                    test_a_cycle_larger_than_the_cache_copies_only_the_excess);
    g_test_add_func("/epoch/refused",
                    test_epochs_out_of_order_or_too_large_are_refused);
    g_test_add_func("/epoch/fuzz", test_forged_records_stay_in_bounds);
    g_test_add_func("/stream/flips",
                    test_every_flipped_bit_of_a_frame_is_noticed);
    g_test_add_func("/stream/greeting", test_greeting_names_another_version);
    return g_test_run();
}
