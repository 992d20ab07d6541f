/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What a rewound guest may say on its old connections. */
#include "speculation/core/net/stale-flows.h"

#define NIC 7
/* So that the numbers wrap. */
#define GUEST (UINT32_MAX - 5)
#define PEER 1000

static StaleFlows *stale;
static unsigned resets[2], questions;

static void send_segment(const FlowKey *key, const Segment *segment,
                         bool to_guest)
{
    g_assert_cmpuint(key->nic, ==, NIC);
    resets[to_guest] += !!(segment->flags & SEGMENT_RST);
    questions += !(segment->flags & SEGMENT_RST);
}

static void start_anew(void)
{
    g_clear_pointer(&stale, stale_flows_free);
    stale = stale_flows_new(send_segment);
    resets[0] = resets[1] = questions = 0;
}

static Segment segment_of_guest(uint8_t flags)
{
    return (Segment){
        .flow = { .local_port = 80, .remote_port = 5000, .ip_version = 4 },
        .seq = GUEST,
        .ack = PEER,
        .length = 10,
        .flags = flags,
        .link_bytes = SEGMENT_MIN_LINK_BYTES,
    };
}

static StaleVerdict guest_sends(uint8_t flags)
{
    Segment segment = segment_of_guest(flags);
    StaleVerdict verdict = stale_flows_outgoing(stale, NIC, &segment);

    g_assert_cmpuint(segment.length, ==, verdict == STALE_PROBE ? 0 : 10);
    return verdict;
}

static void peer_sends(uint32_t seq, uint32_t ack, uint32_t length)
{
    Segment segment = segment_of_guest(SEGMENT_ACK);

    segment_turn(&segment);
    segment.seq = seq;
    segment.ack = ack;
    segment.length = length;
    stale_flows_incoming(stale, NIC, &segment);
}

static void test_connection_in_step_goes_on(void)
{
    start_anew();
    g_assert_cmpint(guest_sends(SEGMENT_ACK), ==, STALE_PROBE);
    g_assert_cmpint(guest_sends(SEGMENT_ACK), ==, STALE_PROBE);
    peer_sends(PEER, GUEST, 0);
    g_assert_cmpint(guest_sends(SEGMENT_ACK), ==, STALE_PASS);
    g_assert_cmpuint(resets[0] + resets[1] + questions, ==, 0);
}

static void test_connection_that_went_on_is_reset(void)
{
    for (int peer_spoke = 0; peer_spoke < 2; peer_spoke++) {
        start_anew();
        guest_sends(SEGMENT_ACK);
        peer_sends(PEER + peer_spoke, GUEST + 9 * !peer_spoke, 0);
        g_assert_true(resets[0] == 1 && resets[1] == 1);
        g_assert_cmpint(guest_sends(SEGMENT_ACK), ==, STALE_DROP);
        g_assert_cmpint(guest_sends(SEGMENT_SYN), ==, STALE_PASS);
        g_assert_cmpint(guest_sends(SEGMENT_ACK), ==, STALE_PASS);
    }
}

static void test_silent_guest_is_asked(void)
{
    start_anew();
    peer_sends(PEER, GUEST + 9, 0);
    g_assert_cmpuint(questions, ==, 0);
    peer_sends(PEER, GUEST + 9, 4);
    g_assert_cmpuint(questions, ==, 1);
}

int main(int argc, char **argv)
{
    g_test_init(&argc, &argv, NULL);
    g_test_add_func("/stale-flows/in-step", test_connection_in_step_goes_on);
    g_test_add_func("/stale-flows/went-on",
                    test_connection_that_went_on_is_reset);
    g_test_add_func("/stale-flows/silent", test_silent_guest_is_asked);
    return g_test_run();
}
