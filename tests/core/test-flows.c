/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The gate of each flow, and connections that run ahead. */
#include "speculation/core/net/early-flows.h"

#include <string.h>

#define EXPLICIT(mark) ((Marks){ .of[MARK_EXPLICIT] = (mark) })
#define REPLICA(mark) ((Marks){ .of[MARK_REPLICA] = (mark) })
#define MODEL_FLOWS 6

typedef struct Item {
    GateItem gate;
    int flow;
    int number;
} Item;

typedef struct Sent {
    Segment segment;
    bool to_guest;
} Sent;

static Gate gate;
static FlowGate flows;
static bool busy;
static int made[MODEL_FLOWS], gone[MODEL_FLOWS];

static EarlyFlows early;
static GArray *sent;
static Marks vm, hinted, committed;
static int64_t now_ms;

static FlowKey key_of(int flow)
{
    return (FlowKey){ .flow = { .remote_port = flow, .ip_version = 4 },
                      .nic = 7 };
}

static bool release(GateChannel *channel, GateItem *gate_item)
{
    Item *item = (Item *)gate_item;

    g_assert_true(marks_cover(gate.committed, gate_item->depends_on));
    if (busy) {
        return false;
    }
    g_assert_cmpint(item->number, ==, gone[item->flow]++);
    g_free(item);
    return true;
}

static void discard(GateChannel *channel, GateItem *gate_item)
{
    Item *item = (Item *)gate_item;

    g_assert_cmpint(item->number, ==, --made[item->flow]);
    g_free(item);
}

static bool hold(int flow, Marks marks)
{
    Item *item = g_new(Item, 1);
    FlowKey key = key_of(flow);

    *item = (Item){ { .depends_on = marks, .bytes = 1 }, flow, made[flow]++ };
    return flow_gate_hold(&flows, &key, &made[flow % 2], &item->gate);
}

static void assert_blocked(GateChannel *channel, void *count)
{
    g_assert_false(
        marks_cover(gate.committed, gate_oldest(channel)->depends_on));
    *(size_t *)count += channel->items.length;
}

/* Order holds in a flow, and nothing waits for another flow. */
static void test_gate_against_model(void)
{
    static const GateChannelOps ops = { release, discard };
    g_autoptr(GRand) rand = g_rand_new_with_seed(3);
    uint64_t mark = 0;

    flow_gate_init(&flows, &gate, &ops);
    for (int round = 0; round < 100000; round++) {
        int flow = g_rand_int_range(rand, 0, MODEL_FLOWS);
        int action = g_rand_int_range(rand, 0, 100);
        uint64_t needed = mark + g_rand_int_range(rand, 0, 2) * (flow % 4);
        bool may_leave = made[flow] == gone[flow] && needed == mark && !busy;
        FlowKey key = key_of(flow);
        size_t held = 0;

        if (action < 70) {
            g_assert_cmpint(hold(flow, REPLICA(needed)), ==, may_leave);
        } else if (action < 75) {
            busy = true;
        } else if (action < 77) {
            flow_gate_discard_flow(&flows, &key);
            g_assert_cmpint(made[flow], ==, gone[flow]);
        } else if (action < 78) {
            flow_gate_discard_owner(&flows, &made[flow % 2]);
            g_assert_cmpint(made[flow], ==, gone[flow]);
        } else {
            busy = false;
            gate_advance(&gate, REPLICA(mark += action % 2));
            flow_gate_sweep(&flows);
            flow_gate_foreach(&flows, &made[0], assert_blocked, &held);
            flow_gate_foreach(&flows, &made[1], assert_blocked, &held);
            g_assert_cmpuint(held, ==, gate.items);
            g_assert_cmpint(flow_gate_is_empty(&flows), ==, !held);
        }
    }
    flow_gate_destroy(&flows);
    g_assert_cmpuint(gate.items + gate.bytes + gate.active.length, ==, 0);
}

static void note_sent(const FlowKey *key, const Segment *segment, bool to_guest)
{
    uint8_t frame[SEGMENT_MAX_BUILT_BYTES];
    Sent each = { *segment, to_guest };

    g_assert_cmpuint(segment_build(segment, frame), <=, sizeof(frame));
    g_array_append_val(sent, each);
}

static void ignore_doom(const FlowKey *key)
{
}

static void ignore_wake(void)
{
}

static void start_anew(void)
{
    static const EarlyFlowsOps ops = { note_sent, ignore_doom, ignore_wake };

    if (sent) {
        early_flows_destroy(&early);
        g_array_free(sent, true);
    }
    sent = g_array_new(false, false, sizeof(Sent));
    early_flows_init(&early, &ops);
    vm = hinted = committed = (Marks){};
}

static Segment segment_of(int flow, uint8_t flags, uint32_t seq, uint32_t ack)
{
    return (Segment){ .flow = key_of(flow).flow,
                      .flags = flags | SEGMENT_ACK,
                      .seq = seq,
                      .ack = ack,
                      .length = 1,
                      .link_bytes = SEGMENT_MIN_LINK_BYTES };
}

typedef enum Fate {
    LEAVES,
    WAITS,
    DROPPED
} Fate;

/* Flow 0 belongs to a service that has not opted in. */
static Fate send_segment(int flow, uint8_t flags, uint32_t seq, uint32_t ack)
{
    Segment segment = segment_of(flow, flags, seq, ack);
    EarlyRequest request = {
        .key = key_of(flow),
        .segment = &segment,
        .past_explicit = flow,
        .past_replica = flow,
        .vm = vm,
        .hinted = flags & (SEGMENT_FIN | SEGMENT_RST) ? vm : hinted,
        .committed = committed,
        .now_ms = now_ms,
    };
    Marks marks;

    if (!early_flows_outgoing(&early, &request, &marks)) {
        return DROPPED;
    }
    return marks_cover(committed, marks) ? LEAVES : WAITS;
}

static Fate send_data(int flow)
{
    return send_segment(flow, 0, 100, 200);
}

static void pass_seconds(int seconds)
{
    for (int i = 0; i < 10 * seconds; i++) {
        early_flows_tick(&early, committed, now_ms += 100);
    }
}

static bool was_reset(bool guest, uint32_t seq)
{
    for (guint i = 0; i < sent->len; i++) {
        Sent *each = &g_array_index(sent, Sent, i);

        if (each->to_guest == guest && each->segment.flags & SEGMENT_RST &&
            each->segment.seq == seq) {
            return true;
        }
    }
    return false;
}

static void test_only_what_ran_ahead_is_reset(void)
{
    start_anew();
    vm = EXPLICIT(1);
    g_assert_cmpint(send_data(0), ==, WAITS);
    g_assert_cmpint(send_data(1), ==, LEAVES);
    vm = EXPLICIT(2);
    g_assert_cmpint(send_data(2), ==, LEAVES);
    hinted = EXPLICIT(1);
    g_assert_cmpint(send_data(3), ==, WAITS);

    early_flows_roll_back(&early, 2);
    vm = EXPLICIT(1);
    hinted = (Marks){};
    g_assert_cmpuint(early.resets, ==, 1);
    g_assert_cmpint(send_data(1), ==, LEAVES);
    g_assert_cmpint(send_data(2), ==, DROPPED);
    g_assert_cmpint(send_data(3), ==, LEAVES);
}

static void test_resets_have_the_expected_numbers(void)
{
    Segment from_peer = segment_of(1, 0, 260, 170);

    start_anew();
    vm = EXPLICIT(1);
    send_segment(1, 0, 150, 250);
    send_segment(1, 0, 120, 250); /* sent again */
    early_flows_roll_back(&early, 1);
    pass_seconds(1);
    g_assert_true(was_reset(false, 151));
    g_assert_true(was_reset(true, 250));

    /* Each end answers a probe with what it really expects. */
    g_assert_cmpint(send_segment(1, 0, 100, 210), ==, DROPPED);
    segment_turn(&from_peer);
    early_flows_incoming(&early, key_of(1).nic, &from_peer);
    pass_seconds(1);
    g_assert_true(was_reset(true, 210));
    g_assert_true(was_reset(false, 170));
}

static void test_doom_lasts_until_the_socket_is_gone_for_good(void)
{
    start_anew();
    vm = EXPLICIT(1);
    send_data(1);
    early_flows_roll_back(&early, 1);
    vm = (Marks){};
    committed = EXPLICIT(1);
    pass_seconds(1000);
    g_assert_cmpint(send_data(1), ==, DROPPED);

    /* The guest's reset is itself rolled back. */
    vm = EXPLICIT(2);
    g_assert_cmpint(send_segment(1, SEGMENT_RST, 0, 0), ==, WAITS);
    pass_seconds(1000);
    early_flows_roll_back(&early, 2);
    vm = (Marks){};
    committed = EXPLICIT(2);
    pass_seconds(1000);
    g_assert_cmpint(send_data(1), ==, DROPPED);

    g_assert_cmpint(send_segment(1, SEGMENT_RST, 0, 0), ==, LEAVES);
    pass_seconds(1);
    g_assert_true(early_flows_is_empty(&early));
    g_assert_cmpuint(early.doomed, ==, 0);
    g_assert_cmpuint(early.resets, ==, 1);
}

static void test_a_reused_port_is_another_connection(void)
{
    start_anew();
    vm = EXPLICIT(1);
    send_segment(1, SEGMENT_SYN, 99, 200);
    early_flows_roll_back(&early, 1);
    committed = EXPLICIT(1);

    g_assert_cmpint(send_segment(1, SEGMENT_SYN, 555, 200), ==, DROPPED);
    g_assert_cmpint(send_segment(1, SEGMENT_SYN, 555, 900), ==, LEAVES);
    g_assert_cmpint(send_segment(1, 0, 556, 900), ==, LEAVES);
}

static uint64_t resets_after_takeover(void)
{
    g_autoptr(GByteArray) bytes = early_flows_save(&early, true);
    EarlyFlows standby;

    early_flows_init(&standby, early.ops);
    g_assert_true(early_flows_take_over(&standby, bytes->data, bytes->len));
    early_flows_destroy(&standby);
    return standby.resets;
}

static void test_the_standby_knows_first(void)
{
    start_anew();
    vm = REPLICA(5);
    committed = REPLICA(4);
    g_assert_cmpint(send_data(0), ==, WAITS);
    g_assert_cmpint(send_data(1), ==, WAITS);
    g_assert_cmpint(send_data(2), ==, WAITS);
    g_assert_cmpuint(resets_after_takeover(), ==, 2);

    vm = REPLICA(7);
    committed = REPLICA(5);
    g_assert_cmpint(send_data(0), ==, WAITS);
    g_assert_cmpint(send_data(1), ==, LEAVES);
    hinted = REPLICA(6);
    g_assert_cmpint(send_data(1), ==, WAITS);
    hinted = (Marks){};

    /* Closed and idle connections are left out, and have to wait again. */
    g_assert_cmpint(send_segment(1, SEGMENT_FIN, 101, 200), ==, WAITS);
    g_assert_cmpint(send_data(1), ==, WAITS);
    g_assert_cmpuint(resets_after_takeover(), ==, 1);
    pass_seconds(EARLY_FLOWS_IDLE_MS / 1000);
    g_assert_cmpuint(resets_after_takeover(), ==, 0);
    g_assert_cmpint(send_data(2), ==, WAITS);
}

static void test_limit(void)
{
    g_autoptr(GByteArray) bytes = NULL;

    start_anew();
    vm = EXPLICIT(1);
    for (int flow = 1; flow <= EARLY_FLOWS_MAX; flow++) {
        g_assert_cmpint(send_data(flow), ==, LEAVES);
    }
    g_assert_cmpint(send_data(EARLY_FLOWS_MAX + 1), ==, WAITS);
    early_flows_roll_back(&early, 1);
    bytes = early_flows_save(&early, true);
    g_assert_cmpuint(bytes->len, <=, EARLY_FLOWS_MAX_SAVED_BYTES);
}

static bool allow(int flow, uint8_t flags, bool is_input, uint64_t opened_since)
{
    Segment segment = segment_of(flow, flags, 100, 200);
    EarlyAllowance allowance = { key_of(flow),         &segment,     is_input,
                                 vm.of[MARK_EXPLICIT], opened_since, now_ms };

    return early_flows_allow(&early, &allowance);
}

static bool is_doomed(int flow)
{
    FlowKey key = key_of(flow);

    return early_flows_is_doomed(&early, &key);
}

static void test_allowed_output_or_input_dooms(void)
{
    start_anew();
    vm = EXPLICIT(1);
    g_assert_true(allow(1, 0, false, 0));
    vm = EXPLICIT(2);
    g_assert_true(allow(2, SEGMENT_FIN, false, 0));
    g_assert_true(allow(3, 0, true, 0));
    early_flows_roll_back(&early, 2);
    g_assert_true(!is_doomed(1) && is_doomed(2) && is_doomed(3));
    g_assert_false(allow(2, 0, false, 0));

    g_assert_true(early_flows_owe_resets(&early));
    pass_seconds(1);
    g_assert_false(early_flows_owe_resets(&early));
    /* The guest is back before that input, and expects it. */
    g_assert_true(was_reset(true, 100));

    committed = EXPLICIT(2);
    pass_seconds(1);
    g_assert_cmpuint(g_hash_table_size(early.flows), ==, early.doomed);
}

static void test_what_a_standby_has_is_not_allowed(void)
{
    start_anew();
    vm = EXPLICIT(1);
    g_assert_false(allow(1, 0, false, 1));
    g_assert_false(allow(1, SEGMENT_SYN, true, 1));
    g_assert_true(allow(1, SEGMENT_SYN, false, 1));
    g_assert_true(allow(1, 0, false, 1));
    vm = EXPLICIT(2);
    g_assert_false(allow(1, 0, false, 2));
}

static void test_only_open_connections_count_towards_the_limit(void)
{
    start_anew();
    vm = EXPLICIT(1);
    for (int flow = 1; flow <= EARLY_FLOWS_MAX; flow++) {
        /* The first is older than the speculation, and the second half open. */
        g_assert_true(allow(flow, flow == 1 ? 0 : SEGMENT_SYN, false, 0));
        g_assert_true(allow(flow, SEGMENT_FIN, false, 0));
        g_assert_true(allow(flow, flow == 2 ? 0 : SEGMENT_FIN, true, 0));
    }
    g_assert_false(allow(EARLY_FLOWS_MAX + 1, SEGMENT_SYN, false, 0));
    pass_seconds(2);
    g_assert_true(allow(EARLY_FLOWS_MAX + 1, SEGMENT_SYN, false, 0));
    early_flows_roll_back(&early, 1);
    g_assert_true(is_doomed(1) && is_doomed(2));
    g_assert_cmpuint(early.doomed, ==, 3);
}

/* Or a rollback would leave the earlier item, and a later commit release it. */
static void test_allowed_item_behind_a_held_one_goes_with_it(void)
{
    static const GateChannelOps ops = { release, discard };

    gate = (Gate){};
    busy = false;
    flow_gate_init(&flows, &gate, &ops);
    g_assert_false(hold(0, EXPLICIT(1)));
    g_assert_false(hold(0, (Marks){}));
    gate_discard(&gate, MARK_EXPLICIT, 1);
    g_assert_cmpuint(gate.items, ==, 0);
    flow_gate_destroy(&flows);
}

static void test_fuzz_takeover(void)
{
    g_autoptr(GRand) rand = g_rand_new_with_seed(4);
    g_autoptr(GByteArray) saved = NULL;
    int accepted = 0;

    start_anew();
    vm = REPLICA(1);
    send_data(1);
    send_data(2);
    saved = early_flows_save(&early, true);

    for (int round = 0; round < 20000; round++) {
        size_t size = saved->len - (round % 4 ? 0 : round % saved->len);
        g_autofree uint8_t *bytes = g_memdup2(saved->data, size);

        for (int n = 0; n < 20; n++) {
            bytes[g_rand_int_range(rand, 0, size)] = g_rand_int(rand);
        }
        start_anew();
        accepted += early_flows_take_over(&early, bytes, size);
        early_flows_tick(&early, committed, 0);
    }
    g_assert_cmpint(accepted, >, 5000);
    g_assert_cmpint(accepted, <, 15000);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/flows/gate-against-model", test_gate_against_model);
    g_test_add_func("/flows/only-ahead", test_only_what_ran_ahead_is_reset);
    g_test_add_func("/flows/numbers", test_resets_have_the_expected_numbers);
    g_test_add_func("/flows/doom-lasts",
                    test_doom_lasts_until_the_socket_is_gone_for_good);
    g_test_add_func("/flows/reused", test_a_reused_port_is_another_connection);
    g_test_add_func("/flows/standby", test_the_standby_knows_first);
    g_test_add_func("/flows/limit", test_limit);
    g_test_add_func("/flows/allowed", test_allowed_output_or_input_dooms);
    g_test_add_func("/flows/allowed-standby",
                    test_what_a_standby_has_is_not_allowed);
    g_test_add_func("/flows/allowed-limit",
                    test_only_open_connections_count_towards_the_limit);
    g_test_add_func("/flows/allowed-behind-held",
                    test_allowed_item_behind_a_held_one_goes_with_it);
    g_test_add_func("/flows/fuzz-takeover", test_fuzz_takeover);
    return g_test_run();
}
