/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The reading of packets and of the flow table, by example and by fuzzing. */
#include "speculation/core/net/hint-table.h"

#include <glib.h>
#include <string.h>

#include "hex.h"

#define BUCKETS 8
#define DISK(mark) ((Marks){ .of[MARK_DISK] = (mark) })

/* 10.0.2.15:80 to 10.0.2.100:40000, with a timestamp option and "hi". */
static const char ipv4_hex[] =
    "020000000164 525400000001 0800 "
    "4500 0036 0001 4000 4006 0000 0a00020f 0a000264 "
    "0050 9c40 00000064 000000c8 8018 ffff 0000 0000 0101080a0000000100000002 "
    "6869";

/* A SYN-ACK from [fd00::15]:80, under two VLAN tags. */
static const char ipv6_hex[] =
    "020000000164 525400000001 88a8 0001 8100 0002 86dd "
    "60000000 0014 06 40 fd000000000000000000000000000015 "
    "fd000000000000000000000000000100 "
    "0050 9c40 ffffffff 000000c8 5012 ffff 0000 0000";

static const char arp_reply_hex[] =
    "020000000164 525400000001 0806 "
    "0001 0800 06 04 0002 525400000001 0a00020f 020000000164 0a000264";

static const char advertisement_hex[] =
    "020000000164 525400000001 88a8 0001 8100 0002 86dd "
    "60000000 0018 3a ff fe800000000000000000000000000001 "
    "fd000000000000000000000000000100 "
    "88 00 0000 60000000 fd000000000000000000000000000015";

static int rounds(void)
{
    return g_test_slow() ? 2000000 : 200000;
}

/* From a buffer of just that size, so that ASan sees any read past it. */
static bool parse(Segment *segment, const uint8_t *frame, size_t size)
{
    g_autofree uint8_t *exact = g_memdup2(frame, size);
    Packet packet;

    packet_parse(&packet, exact, size);
    memcpy(segment, &packet.segment, sizeof(*segment));
    g_assert_false(packet.is_reply && packet.kind == PACKET_TCP);
    return packet.kind == PACKET_TCP;
}

static Segment sample(const char *hex)
{
    g_autoptr(GByteArray) frame = from_hex(hex);
    Segment segment;

    g_assert_true(parse(&segment, frame->data, frame->len));
    return segment;
}

static void test_parse(void)
{
    Segment four = sample(ipv4_hex), six = sample(ipv6_hex);

    g_assert_cmpuint(four.flow.ip_version, ==, 4);
    g_assert_cmpuint(GUINT32_FROM_BE(four.flow.local[0]), ==, 0x0a00020f);
    g_assert_cmpuint(GUINT32_FROM_BE(four.flow.remote[0]), ==, 0x0a000264);
    g_assert_cmpuint(GUINT16_FROM_BE(four.flow.local_port), ==, 80);
    g_assert_cmpuint(GUINT16_FROM_BE(four.flow.remote_port), ==, 40000);
    g_assert_cmpuint(four.seq, ==, 100);
    g_assert_cmpuint(four.ack, ==, 200);
    g_assert_cmpuint(four.length, ==, 2);

    g_assert_cmpuint(six.flow.ip_version, ==, 6);
    g_assert_cmpuint(GUINT32_FROM_BE(six.flow.remote[3]), ==, 0x100);
    g_assert_cmpuint(six.link_bytes, ==, 22);
    g_assert_cmpuint(six.flags, ==, SEGMENT_SYN | SEGMENT_ACK);
    g_assert_cmpuint(six.length, ==, 1);
}

static void test_parse_refuses(void)
{
    static const struct {
        const char *hex;
        size_t offset;
        uint8_t value;
    } changes[] = {
        { ipv4_hex, 13, 0x06 }, /* ARP */
        { ipv4_hex, 14, 0x44 }, /* a short IP header */
        { ipv4_hex, 14, 0x65 }, /* the other version */
        { ipv4_hex, 17, 0x20 }, /* ends inside the TCP header */
        { ipv4_hex, 20, 0x20 }, /* a first fragment */
        { ipv4_hex, 21, 0x01 }, /* a later one */
        { ipv4_hex, 23, 17 },   /* UDP */
        { ipv4_hex, 46, 0x40 }, /* a short TCP header */
        { ipv4_hex, 46, 0xf0 }, /* one past the end */
        { ipv6_hex, 28, 44 },   /* a fragment header */
    };
    Segment segment;

    for (size_t i = 0; i < G_N_ELEMENTS(changes); i++) {
        g_autoptr(GByteArray) frame = from_hex(changes[i].hex);

        frame->data[changes[i].offset] = changes[i].value;
        g_assert_false(parse(&segment, frame->data, frame->len));
    }
}

static void assert_reply_is_from(const char *hex, size_t kind, Segment sender)
{
    g_autoptr(GByteArray) frame = from_hex(hex);
    struct specvm_flow expected = segment_sender(&sender), found;
    Packet reply;

    for (size_t size = 0; size <= frame->len; size++) {
        g_autofree uint8_t *exact = g_memdup2(frame->data, size);

        packet_parse(&reply, exact, size);
        g_assert_cmpint(reply.is_reply, ==, size == frame->len);
    }
    found = segment_sender(&reply.segment);
    g_assert_cmpmem(&found, sizeof(found), &expected, sizeof(expected));

    frame->data[kind]--; /* a request, which names whom the guest looks for */
    packet_parse(&reply, frame->data, frame->len);
    g_assert_false(reply.is_reply);
}

static void test_neighbour_replies(void)
{
    assert_reply_is_from(arp_reply_hex, 21, sample(ipv4_hex));
    assert_reply_is_from(advertisement_hex, 62, sample(ipv6_hex));
}

static uint32_t sum(const uint8_t *bytes, size_t size)
{
    uint32_t total = 0;

    for (size_t i = 0; i < size; i++) {
        total += bytes[i] << (i % 2 ? 0 : 8);
    }
    return total;
}

static void assert_rebuilds(Segment segment)
{
    uint8_t frame[SEGMENT_MAX_BUILT_BYTES];
    size_t size = segment_build(&segment, frame);
    const uint8_t *ip = frame + segment.link_bytes;
    Segment again;

    g_assert_true(parse(&again, frame, size));
    segment_turn(&again);
    segment_turn(&again);
    again.length = segment.length;
    g_assert_cmpmem(&again, offsetof(Segment, link) + again.link_bytes,
                    &segment, offsetof(Segment, link) + segment.link_bytes);

    if (segment.flow.ip_version == 4) {
        g_assert_cmpuint(sum(ip, 20) % 0xffff, ==, 0);
        g_assert_cmpuint((sum(ip + 12, 8 + 20) + 6 + 20) % 0xffff, ==, 0);
    } else {
        g_assert_cmpuint((sum(ip + 8, 32 + 20) + 6 + 20) % 0xffff, ==, 0);
    }
}

static void test_fuzz_packets(void)
{
    static const uint8_t telling[] = { 0, 6, 0x08, 0x45, 0x4f, 0x81, 0xff };
    g_autoptr(GRand) rand = g_rand_new_with_seed(1);
    g_autoptr(GByteArray) four = from_hex(ipv4_hex);
    g_autoptr(GByteArray) six = from_hex(ipv6_hex);
    int parsed = 0;

    for (int round = 0; round < rounds(); round++) {
        GByteArray *seed = round % 2 ? four : six;
        uint8_t frame[160] = {};
        size_t size = g_rand_int_range(rand, 0, sizeof(frame));
        Segment segment;

        memcpy(frame, seed->data, seed->len);
        for (int n = g_rand_int_range(rand, 0, 8); n; n--) {
            frame[g_rand_int_range(rand, 0, seed->len)] =
                g_rand_boolean(rand)
                    ? g_rand_int(rand)
                    : telling[g_rand_int_range(rand, 0, sizeof(telling))];
        }
        if (parse(&segment, frame, size)) {
            parsed++;
            g_assert_cmpuint(segment.length, <, size);
            assert_rebuilds(segment);
        }
    }
    g_assert_cmpint(parsed, >, rounds() / 10);
    g_assert_cmpint(parsed, <, rounds() / 2);
}

static struct specvm_hint *place_of(struct specvm_bucket *buckets,
                                    const Segment *segment, int way)
{
    return &buckets[specvm_flow_hash(&segment->flow) % BUCKETS].hints[way];
}

static uint64_t disk_mark(const HintTable *table, const Segment *segment)
{
    return hint_table_marks(table, segment, DISK(9), DISK(2)).of[MARK_DISK];
}

static void test_lookup(void)
{
    struct specvm_bucket buckets[BUCKETS] = {};
    HintTable table = { .buckets = buckets, .count = BUCKETS };
    Segment segment = sample(ipv4_hex), other = segment;
    struct specvm_hint *hint = place_of(buckets, &segment, 3);
    __u64 *mark = &hint->marks.of[SPECVM_SOURCE_DISK];

    g_assert_cmpuint(disk_mark(&(HintTable){}, &segment), ==, 9);
    g_assert_cmpuint(disk_mark(&table, &segment), ==, 9);

    hint->flow = segment.flow;
    *mark = 5;
    g_assert_cmpuint(disk_mark(&table, &segment), ==, 5);
    other.flow.remote_port++;
    g_assert_cmpuint(disk_mark(&table, &other), ==, 9);

    other = segment;
    other.flags |= SEGMENT_FIN;
    g_assert_cmpuint(disk_mark(&table, &other), ==, 9);
    other.flags = SEGMENT_RST;
    g_assert_cmpuint(disk_mark(&table, &other), ==, 9);

    hint->sequence = 1;
    g_assert_cmpuint(disk_mark(&table, &segment), ==, 9);
    hint->sequence = 2;

    *mark = SPECVM_MARK_ALL;
    g_assert_cmpuint(disk_mark(&table, &segment), ==, 9);

    /* After a takeover */
    table.base = DISK(1000);
    *mark = 999;
    g_assert_cmpuint(disk_mark(&table, &segment), ==, 0);
    *mark = 1004;
    g_assert_cmpuint(disk_mark(&table, &segment), ==, 4);
}

static void test_table_sizes(void)
{
    g_assert_true(hint_table_is_valid(4096, 1));
    g_assert_true(hint_table_is_valid(4096, SPECVM_MAX_BUCKETS));
    g_assert_false(hint_table_is_valid(4096, 0));
    g_assert_false(hint_table_is_valid(4096, 3));
    g_assert_false(hint_table_is_valid(4096, 2 * SPECVM_MAX_BUCKETS));
    g_assert_false(hint_table_is_valid(4096, 1ULL << 63));
    g_assert_false(hint_table_is_valid(4100, 1));
    g_assert_false(hint_table_is_valid(-64ULL, 1));
}

static uint64_t wild_mark(GRand *rand)
{
    uint64_t small = g_rand_int_range(rand, 0, 8);

    return g_rand_int_range(rand, 0, 4) ? small : ~small;
}

/* Whatever the table holds, no output waits for a mark that will not come. */
static void test_fuzz_table(void)
{
    g_autoptr(GRand) rand = g_rand_new_with_seed(2);
    g_autofree struct specvm_bucket *buckets =
        g_new0(struct specvm_bucket, BUCKETS);
    HintTable table = { .buckets = buckets, .count = BUCKETS };
    Segment segment = sample(ipv6_hex);
    int lowered = 0;

    for (int round = 0; round < rounds(); round++) {
        struct specvm_hint *hint;
        Marks vm, committed, marks;

        segment.flow.remote_port = g_rand_int_range(rand, 0, 64);
        hint = place_of(buckets, &segment, round % SPECVM_BUCKET_HINTS);
        hint->flow = segment.flow;
        hint->sequence = g_rand_int(rand);
        for (int source = 0; source < MARK_SOURCES; source++) {
            hint->marks.of[source % SPECVM_SOURCES] = wild_mark(rand);
            table.base.of[source] = wild_mark(rand) / 2;
            vm.of[source] = g_rand_int_range(rand, 0, 8);
            committed.of[source] = g_rand_int_range(rand, 0, 8);
        }
        for (int n = 0; n < 16; n++) {
            ((uint8_t *)buckets)[g_rand_int_range(
                rand, 0, BUCKETS * sizeof(*buckets))] = g_rand_int(rand);
        }
        marks = hint_table_marks(&table, &segment, vm, committed);
        g_assert_true(marks_cover(vm, marks));
        for (int source = SPECVM_SOURCES; source < MARK_SOURCES; source++) {
            g_assert_cmpuint(marks.of[source], ==, vm.of[source]);
        }
        lowered += !marks_equal(vm, marks);
    }
    g_assert_cmpint(lowered, >, rounds() / 10);
}

typedef struct Race {
    struct specvm_hint *hint;
    struct specvm_flow flows[2];
    int stop;
} Race;

/* As the driver does.  The flow's marks are high, its rival's are 0. */
static gpointer replace_for_ever(gpointer opaque)
{
    Race *race = opaque;
    volatile struct specvm_hint *hint = race->hint;

    for (int turn = 0; !g_atomic_int_get(&race->stop); turn ^= 1) {
        hint->sequence++;
        __atomic_thread_fence(__ATOMIC_RELEASE);
        hint->flow = race->flows[turn];
        hint->marks.of[SPECVM_SOURCE_DISK] = turn ? 0 : 5;
        __atomic_thread_fence(__ATOMIC_RELEASE);
        hint->sequence++;
    }
    return NULL;
}

static void test_no_torn_hint(void)
{
    struct specvm_bucket buckets[BUCKETS] = {};
    HintTable table = { .buckets = buckets, .count = BUCKETS };
    Segment segment = sample(ipv4_hex);
    Race race = { .hint = place_of(buckets, &segment, 0),
                  .flows = { segment.flow, segment.flow } };
    GThread *writer;

    race.flows[1].remote_port++;
    writer = g_thread_new("guest", replace_for_ever, &race);
    for (int round = 0; round < 10 * rounds(); round++) {
        g_assert_cmpuint(disk_mark(&table, &segment), >=, 5);
    }
    g_atomic_int_set(&race.stop, true);
    g_thread_join(writer);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/hints/parse", test_parse);
    g_test_add_func("/hints/parse-refuses", test_parse_refuses);
    g_test_add_func("/hints/neighbour-replies", test_neighbour_replies);
    g_test_add_func("/hints/fuzz-packets", test_fuzz_packets);
    g_test_add_func("/hints/lookup", test_lookup);
    g_test_add_func("/hints/table-sizes", test_table_sizes);
    g_test_add_func("/hints/fuzz-table", test_fuzz_table);
    g_test_add_func("/hints/no-torn-hint", test_no_torn_hint);
    return g_test_run();
}
