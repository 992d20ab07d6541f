/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Decides in which queue a packet of the guest waits, and for which marks. */
#include "speculation/core/net/classify.h"

/* In a key's IP version, these keep other queues apart from TCP's. */
#define QUEUE_UDP 0x100
#define QUEUE_LOOKUPS 0x200
#define QUEUE_NEIGHBOURS 0x400

static Marks classify_committed(const Classifier *classifier)
{
    return classifier->held->gate->committed;
}

bool classify_needs_all(const Classifier *classifier, const Nic *nic)
{
    return nic->origin->by_packet || !flow_gate_is_empty(classifier->held) ||
           !early_flows_is_empty(&classifier->early) ||
           (classifier->hints && hints_learn_senders(classifier->hints));
}

/* Whether a segment that a rule allows may run ahead of speculation @mark. */
static bool classify_allow_segment(Classifier *classifier, const Nic *nic,
                                   const Segment *segment, uint64_t mark,
                                   bool is_input)
{
    Standby standby = classifier->ops->standby();
    EarlyAllowance allowance = {
        .key = { segment->flow, nic->id },
        .segment = segment,
        .is_input = is_input,
        .mark = mark,
        .now_ms = classifier->ops->now_ms(),
    };

    /*
     * A standby can take over from any open checkpoint.  It would go on with a
     * connection that it finds there, with other bytes than the peer has had.
     */
    if (standby != STANDBY_NONE) {
        allowance.opened_since = policy_newest(classifier->policy, mark);
    }
    return standby != STANDBY_MAY_RUN &&
           early_flows_allow(&classifier->early, &allowance);
}

/* Whether @verdict lets the packet out now.  If so, notes it as sent. */
static bool classify_bypass(Classifier *classifier, const Nic *nic,
                            const Packet *packet, size_t size, Verdict verdict,
                            uint64_t mark)
{
    Policy *policy = classifier->policy;

    if (verdict == VERDICT_ALLOW) {
        if (packet->kind == PACKET_TCP
                ? !classify_allow_segment(classifier, nic, &packet->segment,
                                          mark, false)
                : classifier->ops->standby() == STANDBY_MAY_RUN) {
            return false;
        }
        policy->allowed_packets++;
        policy->allowed_bytes += size;
    } else if (verdict != VERDICT_EXEMPT) {
        return false;
    }
    if (policy_note_output(policy, packet)) {
        classifier->ops->learnt();
    }
    return true;
}

bool classify_may_bypass(Classifier *classifier, const Nic *nic, Frame frame,
                         uint64_t mark)
{
    Packet packet;

    packet_parse(&packet, frame.bytes, frame.size);
    return classify_bypass(
        classifier, nic, &packet, frame.size,
        policy_decide(classifier->policy, nic->origin, &packet, mark), mark);
}

static bool classify_repeats_held(const Classifier *classifier,
                                  const Route *route)
{
    GateItem *newest = flow_gate_newest(classifier->held, &route->key);
    Packet held;
    Frame frame;

    if (!newest) {
        return false;
    }
    frame = classifier->ops->frame_of(newest);
    packet_parse(&held, frame.bytes, frame.size);
    return segment_repeats(&route->packet.segment, &held.segment);
}

static void classify_segment(Classifier *classifier, const Nic *nic,
                             Verdict verdict, Route *route)
{
    const Segment *segment = &route->packet.segment;
    const Hints *hints = classifier->hints;
    EarlyRequest request = {
        .key = { segment->flow, nic->id },
        .segment = segment,
        .vm = route->vm,
        .hinted = route->vm,
        .committed = classify_committed(classifier),
        .now_ms = classifier->ops->now_ms(),
    };

    if (hints) {
        request.hinted =
            hints_marks(hints, segment, request.vm, request.committed);
        request.past_explicit = verdict == VERDICT_UNRULED &&
                                ports_have(&hints->past_explicit, segment);
        request.past_replica = ports_have(&hints->past_replica, segment) &&
                               classifier->ops->standby() == STANDBY_READY;
    }
    route->key = request.key;
    route->queue = ROUTE_FLOW;

    /* A blocked sender gets no acknowledgements, and only repeats itself. */
    if (!early_flows_outgoing(&classifier->early, &request, &route->marks) ||
        (verdict == VERDICT_BLOCK &&
         classify_repeats_held(classifier, route))) {
        route->queue = ROUTE_DROP;
    } else if (classify_bypass(classifier, nic, &route->packet, route->size,
                               verdict, route->vm.of[MARK_EXPLICIT])) {
        route->marks = (Marks){};
    } else {
        route->by_hints = hints;
    }
}

/*
 * A router that gets no answer for some seconds cuts off the services that run
 * ahead.  An answer for an address that all have seen tells nothing new.
 */
static void classify_neighbour_reply(const Classifier *classifier, Route *route)
{
    const Hints *hints = classifier->hints;
    bool past_replica =
        hints->past_replica.any && classifier->ops->standby() == STANDBY_READY;

    route->key.flow = segment_sender(&route->packet.segment);
    route->queue = ROUTE_FLOW;
    route->by_hints = true;

    /* It leaves at once or keeps all marks: a rollback discards by them. */
    if (hints_know_sender(hints, &route->key) &&
        !flow_gate_newest(classifier->held, &route->key) &&
        (past_replica || route->vm.of[MARK_REPLICA] <=
                             classify_committed(classifier).of[MARK_REPLICA])) {
        route->marks = (Marks){};
    }
}

/* For what is not TCP.  Returns false if it has no flow. */
static bool classify_key(const Classifier *classifier, const Packet *packet,
                         FlowKey *key)
{
    if (packet->kind == PACKET_UDP) {
        /* A resolver asks for all names from one port. */
        bool is_lookup =
            hosts_are_looked_up(&classifier->policy->hosts, packet);

        key->flow = packet->segment.flow;
        key->flow.ip_version |= is_lookup ? QUEUE_LOOKUPS : QUEUE_UDP;
    } else if (packet->kind == PACKET_NEIGHBOUR) {
        /* Replies have a verdict for each address. */
        key->flow = packet->is_reply ? packet->segment.flow : key->flow;
        key->flow.ip_version |= QUEUE_NEIGHBOURS;
    }
    return key->flow.ip_version;
}

void classify_output(Classifier *classifier, const Nic *nic, Frame frame,
                     Marks vm, bool is_undecided, Route *route)
{
    const Origin *origin = nic->origin;
    const Hints *hints = classifier->hints;
    bool by_flow =
        (hints && hints->table->buckets) || classify_needs_all(classifier, nic);
    uint64_t mark = vm.of[MARK_EXPLICIT];
    Verdict verdict = origin->verdict;
    Packet *packet = &route->packet;

    if (by_flow || is_undecided) {
        packet_parse(packet, frame.bytes, frame.size);
    }
    if (origin->by_packet) {
        verdict = policy_decide(classifier->policy, origin, packet, mark);
    }
    if (is_undecided && verdict == VERDICT_UNRULED &&
        !policy_has_allow(classifier->policy, origin, packet)) {
        unmatched_note(&classifier->policy->unmatched, packet);
    }

    route->queue = ROUTE_NIC;
    route->marks = verdict == VERDICT_EXEMPT ? (Marks){} : vm;
    route->by_hints = false;
    if (!by_flow) {
        return;
    }
    route->key = (FlowKey){ .nic = nic->id };
    route->size = frame.size;
    route->vm = route->marks;

    if (packet->kind == PACKET_TCP) {
        classify_segment(classifier, nic, verdict, route);
    } else if (packet->is_reply && verdict == VERDICT_UNRULED && hints &&
               hints_learn_senders(hints)) {
        classify_neighbour_reply(classifier, route);
    } else {
        if (classify_bypass(classifier, nic, packet, frame.size, verdict,
                            mark)) {
            route->marks = (Marks){};
        }
        if (classify_key(classifier, packet, &route->key) &&
            (origin->by_packet ||
             flow_gate_newest(classifier->held, &route->key))) {
            route->queue = ROUTE_FLOW;
        }
    }
}

void classify_note_held(Classifier *classifier, const Route *route,
                        bool has_left)
{
    Hints *hints = classifier->hints;

    if (!route->by_hints) {
        return;
    }
    /* No rollback can take this one back. */
    if (has_left && !route->vm.of[MARK_EXPLICIT]) {
        hints_note_sender(hints, route->key.nic, &route->packet.segment);
    }
    if (route->packet.kind == PACKET_TCP &&
        !marks_cover(classify_committed(classifier), route->vm)) {
        hints->early_packets += has_left;
        hints->early_bytes += has_left ? route->size : 0;
        hints->waited_packets += !has_left;
    }
}

bool classify_needs_input(const Classifier *classifier, const Nic *nic)
{
    return nic->origin->by_packet || classifier->early.doomed;
}

bool classify_input(Classifier *classifier, const Nic *nic, Frame frame)
{
    Policy *policy = classifier->policy;
    Packet packet;
    uint64_t mark;

    packet_parse(&packet, frame.bytes, frame.size);
    if (packet.kind == PACKET_TCP) {
        early_flows_incoming(&classifier->early, nic->id, &packet.segment);
    }
    if (!nic->origin->by_packet || packet.kind == PACKET_NEIGHBOUR) {
        return true;
    }
    segment_turn(&packet.segment);
    if (packet.kind != PACKET_TCP) {
        if (hosts_note_input(&policy->hosts, &packet)) {
            classifier->ops->learnt();
            return false;
        }
        return !policy_has_allow(policy, nic->origin, &packet);
    }
    /*
     * The peer would send it again, so input alone calls for a reset.  If only
     * a later speculation fails, which has held the ACK, that is just right.
     */
    mark = policy_allows_up_to(policy, nic->origin, &packet);
    return !mark || !policy_has_allow(policy, nic->origin, &packet) ||
           !classify_allow_segment(classifier, nic, &packet.segment, mark,
                                   true);
}

bool classify_input_is_doomed(const Classifier *classifier, const Nic *nic,
                              Frame frame)
{
    Packet packet;

    if (!classifier->early.doomed) {
        return false;
    }
    packet_parse(&packet, frame.bytes, frame.size);
    segment_turn(&packet.segment);
    return packet.kind == PACKET_TCP &&
           early_flows_is_doomed(&classifier->early,
                                 &(FlowKey){ packet.segment.flow, nic->id });
}
