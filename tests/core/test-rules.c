/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The matching of rules and the following of lookups, by example and fuzzing.
 */
#include "speculation/core/net/rules.h"

#include <string.h>

#include "hex.h"
#include "scopes.h"

#define ALL UINT64_MAX
#define LINK "020000000164 525400000001 "
/* From 10.0.2.15:40000.  A length of 0 stands for the whole frame. */
#define IPV4(protocol, to) \
    LINK "0800 4500 0000 0001 4000 40" protocol " 0000 0a00020f " to " 9c40 "
#define TCP(to, port) \
    IPV4("06", to) port " 00000064 00000000 5002 ffff 0000 0000"
#define UDP(to, port) IPV4("11", to) port " 0000 0000 "
#define IPV6(next, hops, from) \
    LINK "86dd 60000000 0000 " next hops " " from " " FD00("0110") " "
#define FD00(end) "fd00000000000000000000000000" end
#define ARP(operation, from, to)                                \
    LINK "0806 0001 0800 0604 " operation " 525400000001 " from \
         " 000000000000 " to

#define A_TEST "0161 0474657374 00"
#define QUERY(name, type)   \
    UDP("0a000201", "0035") \
    "1234 0100 0001 0000 0000 0000 " name " " type " 0001"
/* As the guest has it once turned.  a.test is b.test, which is 10.0.0.7. */
#define ANSWER(id)                                       \
    UDP("0a000201", "0035")                              \
    id " 8180 0001 0002 0000 0000 " A_TEST " 0001 0001 " \
       "c00c 0005 0001 0000003c 0004 0162c00e "          \
       "c024 0001 0001 0000003c 0004 0a000007"

static const char web[] = TCP("0a000007", "0050");
static const char web6[] = IPV6(
    "06", "40", FD00("0015")) "9c40 0050 00000064 00000000 5002 ffff 0000 0000";
static const char arp[] = ARP("0001", "0a00020f", "0a000201");
static const char solicitation[] =
    IPV6("3a", "ff",
         FD00("0015")) "8700 0000 00000000 " FD00("0110") " 0101 525400000001";

static const Origin nic = { .name = "net", .alias = "net-nic" };

/* A copy of the exact size, so that the sanitizer sees a read past it. */
static Packet *parse_bytes(const uint8_t *bytes, size_t size)
{
    static uint8_t *frame;
    static Packet packet;

    g_free(frame);
    frame = g_memdup2(bytes, size);
    packet_parse(&packet, frame, size);
    return &packet;
}

static Packet *parse(const char *hex)
{
    g_autoptr(GByteArray) bytes = from_hex(hex);

    return parse_bytes(bytes->data, bytes->len);
}

static Verdict decide(const char *hex)
{
    return policy_decide(&policy, &nic, parse(hex), ALL);
}

static Rule to(Verdict verdict, const char *host, uint16_t port)
{
    Rule rule = { .verdict = verdict, .port = port };
    Address network;
    DnsName name;

    if (address_parse(&network, host)) {
        rule.networks = g_array_new(false, false, sizeof(Address));
        g_array_append_val(rule.networks, network);
    } else {
        g_assert_true(dns_name_parse(&name, host));
        rule.host = hosts_get(&policy.hosts, &name);
    }
    return rule;
}

#define BEGIN(id, ...)                               \
    do {                                             \
        Rule rules[] = { __VA_ARGS__ };              \
        scopes_open(id, rules, G_N_ELEMENTS(rules)); \
    } while (0)

static void test_flows(void)
{
    static const struct {
        const char *host, *hex;
        uint16_t port;
        bool matches;
    } cases[] = {
        { "10.0.0.7", web, 80, true },
        { "10.0.0.7", web, 0, true },
        { "10.0.0.7", web, 81, false },
        { "10.0.0.6", web, 80, false },
        { "10.0.0.6/31", web, 80, true },
        { "10.0.0.8/29", web, 80, false },
        { "0.0.0.0/0", web, 80, true },
        { "0.0.0.0/0", web6, 80, false },
        { "a00:7::", web, 80, false },
        { "fd00::110", web6, 80, true },
        { "fd00::/119", web6, 80, true },
        { "fd00::/120", web6, 80, false },
        { "10.0.2.15", web, 0, false },
        { "a.test", web, 80, false },
        { "10.0.0.7", UDP("0a000007", "0050") "00", 80, true },
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        scopes_start_anew();
        BEGIN(1, to(VERDICT_ALLOW, cases[i].host, cases[i].port));
        g_assert_cmpint(decide(cases[i].hex), ==,
                        cases[i].matches ? VERDICT_ALLOW : VERDICT_UNRULED);
    }
    scopes_start_anew();
    BEGIN(1, { .verdict = VERDICT_DEFER, .protocol = PACKET_UDP },
          { .verdict = VERDICT_DEFER, .guest_port = 80 },
          { .verdict = VERDICT_DEFER, .channel = g_strdup("other") },
          { .verdict = VERDICT_BLOCK,
            .channel = g_strdup("net-nic"),
            .guest_port = 40000 },
          { .verdict = VERDICT_ALLOW });
    g_assert_cmpint(decide(web), ==, VERDICT_BLOCK);
    g_assert_cmpint(policy_decide(&policy, &nic, NULL, ALL), ==, VERDICT_ALLOW);
}

static void test_what_has_no_flow_is_held(void)
{
    static const char *const frames[] = {
        /* The first fragment, a later one, and a source route */
        LINK
        "0800 4500 0000 0001 2000 4011 0000 0a00020f 0a000007 9c40 0050 0000 0000",
        LINK
        "0800 4500 0000 0001 0001 4011 0000 0a00020f 0a000007 9c40 0050 0000 0000",
        LINK
        "0800 4700 0000 0001 0000 4011 0000 0a00020f 0a000007 830704 0a000009 00 9c40 0050 0000 0000",
        IPV6("2c", "40", FD00("0015")) "1100 0001 00000001 9c40 0050 0000 0000",
        LINK
        "0800 4500 001c 0001 0000 4011 0000 0a00020f 0a000007 9c40 0050 0008 0000 " FD00(
            "0000") FD00("0000"),
        IPV4("01", "0a000007") "0050 0000 0000",
        IPV4("06", "0a000007") "0050",
        /* An announcement, probes for a new address, and padded requests */
        ARP("0001", "0a00020f", "0a00020f"),
        ARP("0001", "00000000", "0a00020f"),
        ARP("0003", "0a00020f", "0a000201"),
        ARP("0001", "0a00020f", "0a000201") " " FD00("0000") " 000000",
        IPV6(
            "3a", "ff",
            "00000000000000000000000000000000") "8700 0000 00000000 " FD00("0015"),
        IPV6("3a", "40", FD00("0015")) "8700 0000 00000000 " FD00("0110"),
        IPV6("3a", "ff", FD00("0015")) "8800 0000 20000000 " FD00("0015"),
        IPV6("3a", "ff", FD00("0015")) "8700 0000 00000000 " FD00("0110")
            FD00("0000"),
        LINK,
    };

    for (size_t i = 0; i < G_N_ELEMENTS(frames); i++) {
        g_autofree char *hex = g_strchomp(g_strdup(frames[i]));

        scopes_start_anew();
        BEGIN(1, to(VERDICT_ALLOW, "0.0.0.0/0", 0),
              to(VERDICT_ALLOW, "::/0", 0));
        g_assert_cmpint(decide(hex), ==, VERDICT_UNRULED);
        g_assert_cmpint(decide(arp), ==, VERDICT_ALLOW);
        g_assert_cmpint(decide(solicitation), ==, VERDICT_ALLOW);

        /* It might belong to the flow that is deferred. */
        scopes_start_anew();
        BEGIN(1, { .verdict = VERDICT_DEFER, .port = 22 },
              { .verdict = VERDICT_ALLOW });
        g_assert_cmpint(decide(hex), ==, VERDICT_DEFER);
        g_assert_cmpint(decide(arp), ==, VERDICT_ALLOW);
    }
}

static void test_replies_are_for_addresses_in_use(void)
{
    static const char reply[] = ARP("0002", "0a00020f", "0a000201");

    scopes_start_anew();
    BEGIN(1, to(VERDICT_ALLOW, "10.0.0.7", 80));
    g_assert_false(policy_note_output(&policy, parse(arp)));
    g_assert_cmpint(decide(reply), ==, VERDICT_UNRULED);
    g_assert_true(policy_note_output(&policy, parse(web)));
    g_assert_cmpint(decide(reply), ==, VERDICT_ALLOW);
    g_assert_cmpint(decide(ARP("0002", "0a000242", "0a000201")), ==,
                    VERDICT_UNRULED);

    for (int n = 0; n < 2 * POLICY_MAX_USED_ADDRESSES; n++) {
        Packet *packet = parse(web);

        packet->segment.flow.local[0] = n;
        g_assert_cmpint(policy_note_output(&policy, packet), ==,
                        n + 1 < POLICY_MAX_USED_ADDRESSES);
    }

    /* A client speaks first. */
    scopes_close(1);
    BEGIN(2, to(VERDICT_ALLOW, "10.0.0.7", 0));
    g_assert_cmpint(decide(reply), ==, VERDICT_ALLOW);
}

static void test_the_strictest_speculation_counts(void)
{
    static const Origin exempt = { .name = "agent", .exempt = true };

    scopes_start_anew();
    g_assert_cmpint(policy_decide(&policy, &exempt, NULL, ALL), ==,
                    VERDICT_UNRULED);
    scopes_open(2, NULL, 0);
    BEGIN(4, to(VERDICT_ALLOW, "10.0.0.7", 80));
    g_assert_cmpint(decide(web), ==, VERDICT_UNRULED);
    g_assert_true(policy_has_allow(&policy, &nic, parse(web)));
    scopes_close(2);
    g_assert_cmpint(decide(web), ==, VERDICT_ALLOW);

    BEGIN(6, { .verdict = VERDICT_DEFER });
    for (uint64_t mark = 4; mark < 8; mark++) {
        g_assert_cmpint(policy_decide(&policy, &nic, parse(web), mark), ==,
                        mark < 6 ? VERDICT_ALLOW : VERDICT_DEFER);
        g_assert_cmpint(policy_decide(&policy, &exempt, NULL, mark), ==,
                        mark < 6 ? VERDICT_EXEMPT : VERDICT_DEFER);
    }
    g_assert_cmpuint(policy_allows_up_to(&policy, &nic, parse(web)), ==, 4);
    g_assert_true(policy_sorts_packets(&policy, &nic));
    scopes_close(4);
    g_assert_false(policy_sorts_packets(&policy, &nic));
    g_assert_cmpuint(policy_newest(&policy, 5), ==, 0);
}

static void test_only_plain_lookups_of_the_host_pass(void)
{
    static const char *const allowed[] = {
        QUERY(A_TEST, "0001"),
        QUERY("0141 0454655354 00", "001c"),
        QUERY("055f68747470 045f746370 " A_TEST, "0021"),
        UDP("0a000201", "0035") "1234 0100 0001 0000 0000 0001 " A_TEST
                                " 0001 0001 00 0029 04d0 00000000 0000",
    };
    static const char *const held[] = {
        QUERY("0162 0474657374 00", "0001"),
        QUERY("0178 " A_TEST, "0001"),
        QUERY("06612e74657374 00", "0001"),
        QUERY("026100 0474657374 00", "0001"),
        QUERY("025f78 045f746370 " A_TEST, "0021"),
        QUERY("0161 c00c", "0001"),
        QUERY(A_TEST, "0010"),
        QUERY(A_TEST, "0001") " 00",
        ANSWER("1234"),
        UDP("0a000201", "0036") "1234 0100 0001 0000 0000 0000 " A_TEST
                                " 0001 0001",
        UDP("0a000201", "0035") "1234 0100 0001 0000 0000 0001 " A_TEST
                                " 0001 0001 00 0010 0001 00000000 0000",
    };

    scopes_start_anew();
    BEGIN(1, to(VERDICT_ALLOW, "A.test.", 80));
    for (size_t i = 0; i < G_N_ELEMENTS(allowed); i++) {
        g_assert_cmpint(decide(allowed[i]), ==, VERDICT_ALLOW);
    }
    for (size_t i = 0; i < G_N_ELEMENTS(held); i++) {
        g_assert_cmpint(decide(held[i]), ==, VERDICT_UNRULED);
    }
}

static void test_only_answers_to_its_lookups_teach(void)
{
    scopes_start_anew();
    BEGIN(1, to(VERDICT_ALLOW, "a.test", 80));
    g_assert_false(hosts_note_input(&policy.hosts, parse(ANSWER("1234"))));
    hosts_note_output(&policy.hosts, parse(QUERY(A_TEST, "0001")));
    g_assert_false(hosts_note_input(&policy.hosts, parse(ANSWER("1235"))));
    g_assert_cmpint(decide(web), ==, VERDICT_UNRULED);

    g_assert_true(hosts_note_input(&policy.hosts, parse(ANSWER("1234"))));
    g_assert_cmpint(decide(web), ==, VERDICT_ALLOW);
    g_assert_cmpint(decide(TCP("0a000007", "0051")), ==, VERDICT_UNRULED);
    g_assert_cmpint(decide(QUERY("0162 0474657374 00", "0001")), ==,
                    VERDICT_ALLOW);

    /* It is known as long as some rule has the name. */
    BEGIN(2, to(VERDICT_ALLOW, "a.test", 80));
    scopes_close(1);
    g_assert_cmpint(decide(web), ==, VERDICT_ALLOW);
    scopes_close(2);
    BEGIN(3, to(VERDICT_ALLOW, "a.test", 80));
    g_assert_cmpint(decide(web), ==, VERDICT_UNRULED);
}

/* As apt asks.  The answer's target is b.test, at port 80. */
static void test_service_record_leads_to_an_alias(void)
{
    static const char name[] = "055f68747470 045f746370 " A_TEST " 0021 0001";
    g_autofree char *query = g_strconcat(
        UDP("0a000201", "0035") "1234 0100 0001 0000 0000 0000 ", name, NULL);
    g_autofree char *answer = g_strconcat(
        UDP("0a000201", "0035") "1234 8180 0001 0001 0000 0000 ", name,
        " c00c 0021 0001 0000003c 000e 0000 0000 0050 0162 0474657374 00",
        NULL);
    const char *next = QUERY("0162 0474657374 00", "0001");

    scopes_start_anew();
    BEGIN(1, to(VERDICT_ALLOW, "a.test", 80));
    hosts_note_output(&policy.hosts, parse(query));
    g_assert_cmpint(decide(next), ==, VERDICT_UNRULED);
    g_assert_true(hosts_note_input(&policy.hosts, parse(answer)));
    g_assert_cmpint(decide(next), ==, VERDICT_ALLOW);
}

static void test_limits_of_what_is_learnt(void)
{
    g_autoptr(GByteArray) answer = from_hex(ANSWER("1234"));
    g_autoptr(GByteArray) query = from_hex(QUERY(A_TEST, "0001"));
    const size_t id = 14 + 20 + 8;
    Host *host;

    scopes_start_anew();
    BEGIN(1, to(VERDICT_ALLOW, "a.test", 80));
    host = policy.hosts.hosts->data;
    hosts_note_output(&policy.hosts, parse_bytes(query->data, query->len));
    for (int n = 0; n < 2 * HOST_MAX_ADDRESSES; n++) {
        memcpy(answer->data + answer->len - 2, &n, 2);
        answer->data[answer->len - 19] = 'b' + n % 25;
        hosts_note_input(&policy.hosts, parse_bytes(answer->data, answer->len));
    }
    g_assert_cmpuint(host->addresses->len, ==, HOST_MAX_ADDRESSES);
    g_assert_cmpuint(host->names->len, ==, 1 + HOST_MAX_ALIASES);

    query->data[id]++;
    for (int n = 0; n < HOSTS_MAX_LOOKUPS; n++) {
        g_assert_true(hosts_note_input(&policy.hosts, parse(ANSWER("1234"))));
        hosts_note_output(&policy.hosts, parse_bytes(query->data, query->len));
    }
    g_assert_false(hosts_note_input(&policy.hosts, parse(ANSWER("1234"))));
}

/* Whatever passes goes to the host, asks for it, or finds a neighbour. */
static void test_fuzz(void)
{
    static const char *const seeds[] = {
        web, web6, arp, solicitation, QUERY(A_TEST, "0001"), ANSWER("1234"),
    };
    g_autoptr(GRand) rand = g_rand_new_with_seed(8);
    int rounds = g_test_slow() ? 2000000 : 100000, passed = 0;

    for (int round = 0; round < rounds; round++) {
        g_autoptr(GByteArray) bytes =
            from_hex(seeds[round % G_N_ELEMENTS(seeds)]);
        size_t size = round % 5 ? bytes->len : round / 5 % bytes->len;
        Packet *packet;

        for (int n = g_rand_int_range(rand, 0, 4); n--;) {
            bytes->data[g_rand_int_range(rand, 0, bytes->len)] =
                n % 2 ? 0xc0 : g_rand_int(rand);
        }
        scopes_start_anew();
        BEGIN(1, to(VERDICT_ALLOW, "10.0.0.7", 80),
              to(VERDICT_ALLOW, "a.test", 1));
        hosts_note_output(&policy.hosts, parse(QUERY(A_TEST, "0001")));
        packet = parse_bytes(bytes->data, size);
        if (policy_decide(&policy, &nic, packet, ALL) == VERDICT_ALLOW) {
            passed++;
            g_assert_true(
                packet->kind == PACKET_NEIGHBOUR ||
                !memcmp(bytes->data + 30, "\x0a\x00\x00\x07", 4) ||
                !g_ascii_strncasecmp((char *)bytes->data + 54, "\1a\4test", 8));
        }
        hosts_note_input(&policy.hosts, packet);
    }
    g_assert_cmpint(passed, >, rounds / 10);
    g_assert_cmpint(passed, <, rounds / 2);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/rules/flows", test_flows);
    g_test_add_func("/rules/no-flow", test_what_has_no_flow_is_held);
    g_test_add_func("/rules/replies", test_replies_are_for_addresses_in_use);
    g_test_add_func("/rules/nesting", test_the_strictest_speculation_counts);
    g_test_add_func("/rules/lookups", test_only_plain_lookups_of_the_host_pass);
    g_test_add_func("/rules/answers", test_only_answers_to_its_lookups_teach);
    g_test_add_func("/rules/service", test_service_record_leads_to_an_alias);
    g_test_add_func("/rules/limits", test_limits_of_what_is_learnt);
    g_test_add_func("/rules/fuzz", test_fuzz);
    return g_test_run();
}
