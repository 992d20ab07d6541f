/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The queue and marks that a packet gets, in front of a real gate. */
#include "speculation/core/net/classify.h"

#include "hex.h"
#include "scopes.h"

#define HOST_ONLY (MARK_SOURCES - 1)
#define MARKS(...) ((Marks){ .of = { __VA_ARGS__ } })
#define NO_MARKS ((Marks){})

#define LINK "020000000164 525400000001 "
#define IPV4(protocol, from, to) \
    LINK "0800 4500 0000 0001 4000 40" protocol " 0000 " from " " to " "
#define GUEST "0a00020f"
#define PEER "0a000007"
/* Between the guest's port 40000 and the peer's 80 */
#define TCP(seq, flags)     \
    IPV4("06", GUEST, PEER) \
    "9c40 0050 " seq " 00000001 50" flags " ffff 00000000"
#define ARP_REPLY(from) \
    LINK "0806 0001 0800 0604 0002 525400000001 " from " 020000000164 0a000201"

static const char syn[] = TCP("00000064", "02");
static const char data[] = TCP("00000065", "10") " 61";
static const char more_data[] = TCP("00000066", "10") " 62";
static const char answer[] =
    IPV4("06", PEER, GUEST) "0050 9c40 00000001 00000065 5010 ffff 00000000";
static const char udp[] = IPV4("11", GUEST, PEER) "9c40 0050 0000 0000";
static const char ping[] = IPV4("01", GUEST, PEER) "0800 0000 0000 0000";

typedef struct Item {
    GateItem gate;
    GByteArray *frame;
} Item;

static Gate gate;
static FlowGate flows;
static struct specvm_bucket bucket;
static HintTable table;
static Hints hints;
static Classifier classifier;
static Origin origin;
static const Nic nic = { 7, &origin };
static Standby standby;
static Marks vm;
static Route route;
static int lessons;

static int64_t now_ms(void)
{
    return 0;
}

static Standby get_standby(void)
{
    return standby;
}

static Frame frame_of_bytes(const GByteArray *bytes)
{
    return (Frame){ bytes->data, bytes->len };
}

static Frame frame_of(GateItem *held)
{
    return frame_of_bytes(((Item *)held)->frame);
}

static void learnt(void)
{
    lessons++;
}

static void discard(GateChannel *channel, GateItem *item)
{
    g_byte_array_unref(((Item *)item)->frame);
    g_free(item);
}

static bool release(GateChannel *channel, GateItem *item)
{
    discard(channel, item);
    return true;
}

static void doomed(const FlowKey *key)
{
    flow_gate_discard_flow(&flows, key);
}

static void wake(void)
{
}

static void start_anew(void)
{
    static const ClassifierOps ops = { now_ms, get_standby, frame_of, learnt };
    static const EarlyFlowsOps early_ops = { .doomed = doomed, .wake = wake };
    static const GateChannelOps queue_ops = { release, discard };

    if (classifier.ops) {
        flow_gate_destroy(&flows);
        early_flows_destroy(&classifier.early);
        hints_destroy(&hints);
    }
    gate = (Gate){};
    flow_gate_init(&flows, &gate, &queue_ops);
    scopes_start_anew();
    table = (HintTable){};
    hints = (Hints){};
    hints_init(&hints, &table);
    classifier = (Classifier){ .ops = &ops, .held = &flows, .policy = &policy };
    early_flows_init(&classifier.early, &early_ops);
    origin = (Origin){ .name = "net", .verdict = VERDICT_UNRULED };
    standby = STANDBY_NONE;
    vm = MARKS([MARK_DISK] = 5);
    lessons = 0;
}

static void begin(uint64_t id, const Rule *rule)
{
    scopes_open(id, rule, rule != NULL);
    vm.of[MARK_EXPLICIT] = id;
    origin.verdict = policy_decide(&policy, &origin, NULL, id);
    origin.by_packet = policy_sorts_packets(&policy, &origin);
}

/* The guest says that its connection depends on no more than this. */
static void give_hint(uint64_t disk)
{
    g_autoptr(GByteArray) bytes = from_hex(data);
    Packet packet;

    packet_parse(&packet, bytes->data, bytes->len);
    bucket.hints[0] = (struct specvm_hint){
        .flow = packet.segment.flow,
        .marks.of[SPECVM_SOURCE_DISK] = disk,
    };
    table = (HintTable){ .buckets = &bucket, .count = 1 };
    hints.enabled = true;
    classifier.hints = &hints;
}

/* Only what has a flow's queue is really held. */
static void send_frame(const char *hex)
{
    Item *item = g_new0(Item, 1);

    item->frame = from_hex(hex);
    classify_output(&classifier, &nic, frame_of(&item->gate), vm,
                    vm.of[MARK_EXPLICIT], &route);
    item->gate.depends_on = route.marks;
    if (route.queue == ROUTE_FLOW) {
        classify_note_held(
            &classifier, &route,
            flow_gate_hold(&flows, &route.key, &origin, &item->gate));
    } else {
        discard(NULL, &item->gate);
    }
}

#define ASSERT_ROUTE(hex, wanted_queue, wanted_marks)          \
    do {                                                       \
        send_frame(hex);                                       \
        g_assert_cmpint(route.queue, ==, wanted_queue);        \
        g_assert_true(marks_equal(route.marks, wanted_marks)); \
    } while (0)

static void assert_dropped(const char *hex)
{
    send_frame(hex);
    g_assert_cmpint(route.queue, ==, ROUTE_DROP);
}

static bool may_replay(const char *hex)
{
    g_autoptr(GByteArray) bytes = from_hex(hex);

    return classify_input(&classifier, &nic, frame_of_bytes(bytes));
}

static void test_without_rules_or_hints_all_stays_in_order(void)
{
    start_anew();
    g_assert_false(classify_needs_all(&classifier, &nic));
    ASSERT_ROUTE(data, ROUTE_NIC, vm);
    g_assert_null(policy.unmatched.peers);

    begin(1, NULL);
    ASSERT_ROUTE(syn, ROUTE_NIC, vm);
    ASSERT_ROUTE(syn, ROUTE_NIC, vm);
    ASSERT_ROUTE(udp, ROUTE_NIC, vm);
    g_assert_cmpuint(policy.unmatched.peers->len, ==, 2);
    g_assert_cmpstr(policy.unmatched.peers->pdata[0], ==, "10.0.0.7:80");
    g_assert_cmpstr(policy.unmatched.peers->pdata[1], ==, "10.0.0.7:80/udp");

    origin.exempt = true;
    begin(2, NULL);
    ASSERT_ROUTE(data, ROUTE_NIC, NO_MARKS);
}

static void test_a_hint_lowers_the_marks_of_its_flow(void)
{
    start_anew();
    give_hint(0);
    ASSERT_ROUTE(data, ROUTE_FLOW, NO_MARKS);
    g_assert_cmpuint(hints.early_packets, ==, 1);
    ASSERT_ROUTE(udp, ROUTE_NIC, vm);

    give_hint(2);
    ASSERT_ROUTE(data, ROUTE_FLOW, MARKS([MARK_DISK] = 2));
    g_assert_cmpuint(hints.waited_packets, ==, 1);

    hints_raise_floor(&hints, MARK_DISK, 4);
    hints_raise_floor(&hints, MARK_DISK, 3);
    ASSERT_ROUTE(data, ROUTE_FLOW, MARKS([MARK_DISK] = 4));

    hints.enabled = false;
    ASSERT_ROUTE(data, ROUTE_FLOW, vm);
}

static void test_no_hint_covers_a_source_that_the_guest_does_not_know(void)
{
    start_anew();
    give_hint(0);
    vm.of[HOST_ONLY] = 9;
    ASSERT_ROUTE(data, ROUTE_FLOW, MARKS([HOST_ONLY] = 9));
    g_assert_cmpuint(gate.items, ==, 1);
    gate_advance(&gate, MARKS([HOST_ONLY] = 9));
    g_assert_cmpuint(gate.items, ==, 0);
}

static void test_only_named_services_run_ahead_of_a_speculation(void)
{
    start_anew();
    give_hint(0);
    begin(1, NULL);
    ASSERT_ROUTE(data, ROUTE_FLOW, MARKS([MARK_EXPLICIT] = 1));
    ports_add(&hints.past_explicit, 40000);
    ASSERT_ROUTE(data, ROUTE_FLOW, NO_MARKS);

    begin(2, &(Rule){ .verdict = VERDICT_DEFER, .port = 80 });
    ASSERT_ROUTE(data, ROUTE_FLOW, MARKS([MARK_EXPLICIT] = 2));
}

static void test_services_run_ahead_only_of_a_ready_standby(void)
{
    for (Standby each = STANDBY_NONE; each <= STANDBY_MAY_RUN; each++) {
        start_anew();
        give_hint(0);
        ports_add(&hints.past_replica, 40000);
        standby = each;
        vm.of[MARK_REPLICA] = 1;
        ASSERT_ROUTE(data, ROUTE_FLOW, MARKS([MARK_REPLICA] = 1));
        vm.of[MARK_REPLICA] = 2;
        ASSERT_ROUTE(data, ROUTE_FLOW,
                     MARKS([MARK_REPLICA] = each == STANDBY_READY ? 1 : 2));
    }
}

static void test_neighbours_hear_only_of_known_addresses(void)
{
    start_anew();
    give_hint(0);
    ports_add(&hints.past_explicit, 40000);
    send_frame(data);
    begin(1, NULL);
    ASSERT_ROUTE(ARP_REPLY(GUEST), ROUTE_FLOW, NO_MARKS);
    ASSERT_ROUTE(ARP_REPLY("0a000242"), ROUTE_FLOW, vm);

    vm.of[MARK_REPLICA] = 1;
    ASSERT_ROUTE(ARP_REPLY(GUEST), ROUTE_FLOW, vm);

    /* Behind a held one, a rollback must be able to find it. */
    vm.of[MARK_REPLICA] = 0;
    ASSERT_ROUTE(ARP_REPLY(GUEST), ROUTE_FLOW, vm);
}

static void test_a_rollback_dooms_what_a_rule_has_allowed(void)
{
    g_autoptr(GByteArray) input = from_hex(answer);

    start_anew();
    begin(1, &(Rule){ .verdict = VERDICT_ALLOW, .port = 80 });
    ASSERT_ROUTE(syn, ROUTE_FLOW, NO_MARKS);
    ASSERT_ROUTE(udp, ROUTE_FLOW, NO_MARKS);
    ASSERT_ROUTE(ping, ROUTE_NIC, vm);
    g_assert_cmpuint(policy.allowed_packets, ==, 2);
    g_assert_cmpint(lessons, ==, 1);
    g_assert_false(may_replay(answer));
    g_assert_true(may_replay(ping));
    g_assert_false(
        classify_input_is_doomed(&classifier, &nic, frame_of_bytes(input)));

    early_flows_roll_back(&classifier.early, 1);
    assert_dropped(data);
    g_assert_true(
        classify_input_is_doomed(&classifier, &nic, frame_of_bytes(input)));
}

static void test_a_standby_narrows_what_rules_allow(void)
{
    start_anew();
    begin(1, &(Rule){ .verdict = VERDICT_ALLOW, .port = 80 });
    standby = STANDBY_MAY_RUN;
    ASSERT_ROUTE(syn, ROUTE_FLOW, vm);
    ASSERT_ROUTE(udp, ROUTE_FLOW, vm);

    /* The standby may have a connection that is older than the speculation. */
    standby = STANDBY_READY;
    ASSERT_ROUTE(data, ROUTE_FLOW, vm);
    ASSERT_ROUTE(syn, ROUTE_FLOW, NO_MARKS);
    ASSERT_ROUTE(data, ROUTE_FLOW, NO_MARKS);
}

static void test_no_rule_opens_a_held_channel(void)
{
    g_autoptr(GByteArray) bytes = from_hex(syn);
    Frame frame = frame_of_bytes(bytes);

    start_anew();
    origin.held_from = 1;
    begin(1, &(Rule){ .verdict = VERDICT_ALLOW, .port = 80 });
    ASSERT_ROUTE(syn, ROUTE_FLOW, vm);
    g_assert_false(classify_may_bypass(&classifier, &nic, frame, 1));
    origin.held_from = 2;
    g_assert_true(classify_may_bypass(&classifier, &nic, frame, 1));
}

static void test_a_blocked_flow_keeps_no_repeats(void)
{
    start_anew();
    begin(1, &(Rule){ .verdict = VERDICT_BLOCK, .port = 80 });
    ASSERT_ROUTE(data, ROUTE_FLOW, vm);
    assert_dropped(data);
    ASSERT_ROUTE(more_data, ROUTE_FLOW, vm);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/classify/plain",
                    test_without_rules_or_hints_all_stays_in_order);
    g_test_add_func("/classify/hint", test_a_hint_lowers_the_marks_of_its_flow);
    g_test_add_func("/classify/host-source",
                    test_no_hint_covers_a_source_that_the_guest_does_not_know);
    g_test_add_func("/classify/past-explicit",
                    test_only_named_services_run_ahead_of_a_speculation);
    g_test_add_func("/classify/past-replica",
                    test_services_run_ahead_only_of_a_ready_standby);
    g_test_add_func("/classify/neighbours",
                    test_neighbours_hear_only_of_known_addresses);
    g_test_add_func("/classify/allow",
                    test_a_rollback_dooms_what_a_rule_has_allowed);
    g_test_add_func("/classify/standby",
                    test_a_standby_narrows_what_rules_allow);
    g_test_add_func("/classify/held", test_no_rule_opens_a_held_channel);
    g_test_add_func("/classify/block", test_a_blocked_flow_keeps_no_repeats);
    return g_test_run();
}
