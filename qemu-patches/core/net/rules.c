/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Output policies. */
#include "speculation/core/net/rules.h"

void policy_init(Policy *policy, ScopeWalker *next)
{
    *policy = (Policy){
        .next = next,
        .used = g_array_new(false, false, sizeof(Address)),
    };
}

void policy_destroy(Policy *policy)
{
    g_assert(!policy->ruled);
    g_array_unref(policy->used);
    unmatched_clear(&policy->unmatched);
}

uint64_t policy_newest(const Policy *policy, uint64_t mark)
{
    uint64_t newest = 0;

    for (Scope scope = {}; policy->next(&scope) && scope.id <= mark;) {
        newest = scope.id;
    }
    return newest;
}

void policy_free_rules(Policy *policy, GArray *rules)
{
    if (!rules) {
        return;
    }
    for (guint i = 0; i < rules->len; i++) {
        Rule *rule = &g_array_index(rules, Rule, i);

        g_free(rule->channel);
        g_clear_pointer(&rule->networks, g_array_unref);
        if (rule->host) {
            hosts_put(&policy->hosts, rule->host);
        }
    }
    g_array_unref(rules);
}

GArray *policy_replace(Policy *policy, GArray *old, GArray *rules)
{
    if (rules && !rules->len) {
        g_clear_pointer(&rules, g_array_unref);
    }
    policy->ruled += !!rules - !!old;
    policy_free_rules(policy, old);
    if (!policy->ruled) {
        g_array_set_size(policy->used, 0);
    }
    return rules;
}

bool rule_is_about_flows(const Rule *rule)
{
    return rule->protocol || rule->host || rule->networks || rule->port ||
           rule->guest_port;
}

static bool rule_covers(const Rule *rule, const Origin *origin)
{
    return !rule->channel || !g_strcmp0(rule->channel, origin->name) ||
           !g_strcmp0(rule->channel, origin->alias);
}

static bool rule_has_address(const Rule *rule, const struct specvm_flow *flow)
{
    Address address = address_of(flow->ip_version, flow->remote);

    return (!rule->host && !rule->networks) ||
           (rule->host && addresses_contain(rule->host->addresses, &address)) ||
           (rule->networks && addresses_contain(rule->networks, &address));
}

static bool rule_has_flow(const Rule *rule, const Packet *packet)
{
    const struct specvm_flow *flow = &packet->segment.flow;

    return (!rule->protocol || rule->protocol == packet->kind) &&
           (!rule->port || rule->port == GUINT16_FROM_BE(flow->remote_port)) &&
           (!rule->guest_port ||
            rule->guest_port == GUINT16_FROM_BE(flow->local_port)) &&
           rule_has_address(rule, flow);
}

static Address packet_sender(const Packet *packet)
{
    const struct specvm_flow *flow = &packet->segment.flow;

    return address_of(flow->ip_version, flow->local);
}

static bool policy_has_used(const Policy *policy, const Packet *packet)
{
    Address sender = packet_sender(packet);

    return addresses_contain(policy->used, &sender);
}

bool policy_note_output(Policy *policy, const Packet *packet)
{
    Address sender = packet_sender(packet);

    hosts_note_output(&policy->hosts, packet);
    if (!policy->ruled ||
        (packet->kind != PACKET_TCP && packet->kind != PACKET_UDP) ||
        policy->used->len == POLICY_MAX_USED_ADDRESSES ||
        policy_has_used(policy, packet)) {
        return false;
    }
    g_array_append_val(policy->used, sender);
    return true;
}

static bool rule_matches(const Policy *policy, const Rule *rule,
                         const Packet *packet)
{
    bool allows = rule->verdict == VERDICT_ALLOW;
    DnsQuestion question;

    if (!rule_is_about_flows(rule)) {
        return true;
    }
    if (!packet) {
        return false;
    }
    if (packet->kind == PACKET_NEIGHBOUR) {
        return allows && (!packet->is_reply || !rule->port ||
                          policy_has_used(policy, packet));
    }
    /* With a source route, the header does not name the receiver. */
    if (packet->kind == PACKET_OTHER || packet->has_extras) {
        return !allows;
    }
    return rule_has_flow(rule, packet) ||
           (allows && rule->host && packet_is_lookup(packet, &question) &&
            host_is_called(rule->host, &question.name));
}

static Verdict scope_decide(const Policy *policy, const GArray *rules,
                            const Origin *origin, const Packet *packet)
{
    for (guint i = 0; rules && i < rules->len; i++) {
        const Rule *rule = &g_array_index(rules, Rule, i);

        if (rule_covers(rule, origin) && rule_matches(policy, rule, packet)) {
            return rule->verdict;
        }
    }
    return origin->exempt ? VERDICT_EXEMPT : VERDICT_UNRULED;
}

Verdict policy_decide(const Policy *policy, const Origin *origin,
                      const Packet *packet, uint64_t mark)
{
    bool is_held = origin->held_from && mark >= origin->held_from;
    Verdict strictest = is_held ? VERDICT_DEFER : VERDICT_EXEMPT;
    Scope scope = {};

    if (!policy->next(&scope) || scope.id > mark) {
        return MAX(strictest, VERDICT_UNRULED);
    }
    do {
        Verdict verdict = scope_decide(policy, scope.rules, origin, packet);

        strictest = MAX(strictest, verdict);
    } while (policy->ruled && policy->next(&scope) && scope.id <= mark);
    return strictest;
}

uint64_t policy_allows_up_to(const Policy *policy, const Origin *origin,
                             const Packet *packet)
{
    uint64_t newest = 0;
    Scope scope = {};

    while (policy->next(&scope) &&
           scope_decide(policy, scope.rules, origin, packet) <= VERDICT_ALLOW) {
        newest = scope.id;
    }
    return newest;
}

bool policy_has_allow(const Policy *policy, const Origin *origin,
                      const Packet *packet)
{
    for (Scope scope = {}; policy->ruled && policy->next(&scope);) {
        if (scope_decide(policy, scope.rules, origin, packet) ==
            VERDICT_ALLOW) {
            return true;
        }
    }
    return false;
}

bool policy_sorts_packets(const Policy *policy, const Origin *origin)
{
    for (Scope scope = {}; policy->ruled && policy->next(&scope);) {
        const GArray *rules = scope.rules;

        for (guint n = 0; rules && n < rules->len; n++) {
            const Rule *rule = &g_array_index(rules, Rule, n);

            if (rule_covers(rule, origin) &&
                (rule->verdict != VERDICT_DEFER || rule_is_about_flows(rule))) {
                return true;
            }
        }
    }
    return false;
}
