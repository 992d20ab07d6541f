/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Rules as QMP has them. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/util.h"
#include "speculation/features/rules/schema.h"
#include "speculation/gate/channels.h"

#define MAX_RULES 256
#define MAX_RULE_ADDRESSES 256

static const Verdict verdicts[] = {
    [SPECULATION_ACTION_DEFER] = VERDICT_DEFER,
    [SPECULATION_ACTION_ALLOW] = VERDICT_ALLOW,
    [SPECULATION_ACTION_BLOCK] = VERDICT_BLOCK,
};

static bool rule_check_channel(const Rule *rule, Error **errp)
{
    bool about_flows = rule_is_about_flows(rule);
    g_autoptr(GString) names = g_string_new("");
    const char *last = NULL;
    SpecChannel *channel;

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        if (about_flows ? channel->kind != SPECULATION_CHANNEL_KIND_NET
                        : channel->kind == SPECULATION_CHANNEL_KIND_EVENT) {
            continue;
        }
        if (spec_channel_is_called(channel, rule->channel)) {
            return true;
        }
        /* The queues of a NIC have one name. */
        if (g_strcmp0(last, channel->name)) {
            g_string_append_printf(names, "%s%s", last ? ", " : "",
                                   channel->name);
        }
        last = channel->name;
    }
    error_setg(errp, "the VM has no %s '%s'. It has: %s",
               about_flows ? "NIC" : "channel", rule->channel,
               last ? names->str : "none");
    return false;
}

static bool rule_add_network(Rule *rule, const char *text)
{
    Address network;

    if (!address_parse(&network, text)) {
        return false;
    }
    if (!rule->networks) {
        rule->networks = g_array_new(false, false, sizeof(Address));
    }
    g_array_append_val(rule->networks, network);
    return true;
}

static bool rule_set_host(Policy *policy, Rule *rule,
                          const SpeculationRule *given, Error **errp)
{
    DnsName name;

    if (given->addresses && !given->host) {
        error_setg(errp, "it has 'addresses' but no 'host'. Give both");
        return false;
    }
    if (QAPI_LIST_LENGTH(given->addresses) > MAX_RULE_ADDRESSES) {
        error_setg(errp, "it has more than %d addresses. Give their network",
                   MAX_RULE_ADDRESSES);
        return false;
    }
    if (given->host && !rule_add_network(rule, given->host)) {
        if (!dns_name_parse(&name, given->host)) {
            error_setg(errp,
                       "'%s' is no host. Give a DNS name in ASCII, an IP "
                       "address or ADDRESS/BITS",
                       given->host);
            return false;
        }
        if (rule->verdict != VERDICT_ALLOW && !given->addresses) {
            error_setg(
                errp,
                "'%s' has no known address, so the rule would hold "
                "nothing that the guest has looked up before. Give its addresses",
                given->host);
            return false;
        }
        rule->host = hosts_get(&policy->hosts, &name);
    }
    for (strList *each = given->addresses; each; each = each->next) {
        if (!rule_add_network(rule, each->value)) {
            error_setg(errp,
                       "'%s' is no address. Give an IP address or "
                       "ADDRESS/BITS",
                       each->value);
            return false;
        }
    }
    return true;
}

static bool rule_from_schema(Policy *policy, Rule *rule,
                             const SpeculationRule *given, Error **errp)
{
    *rule = (Rule){
        .verdict = verdicts[given->action],
        .channel = g_strdup(given->channel),
        .port = given->has_port ? given->port : 0,
        .guest_port = given->has_guest_port ? given->guest_port : 0,
    };
    if (given->has_protocol) {
        rule->protocol = given->protocol == SPECULATION_PROTOCOL_TCP
                             ? PACKET_TCP
                             : PACKET_UDP;
    }
    if (given->has_port != !!rule->port ||
        given->has_guest_port != !!rule->guest_port) {
        error_setg(errp, "0 is no port. Give one from 1 to 65535, or leave it "
                         "out for all");
        return false;
    }
    if (rule->protocol == PACKET_UDP && rule->verdict == VERDICT_BLOCK) {
        error_setg(errp, "nothing makes one UDP sender wait. Defer the flow, "
                         "or block its NIC");
        return false;
    }
    return rule_set_host(policy, rule, given, errp) &&
           (!rule->channel || rule_check_channel(rule, errp));
}

GArray *rules_from_schema(Policy *policy, const SpeculationRuleList *list,
                          Error **errp)
{
    ERRP_GUARD();
    GArray *rules;

    if (QAPI_LIST_LENGTH((SpeculationRuleList *)list) > MAX_RULES) {
        error_setg(errp,
                   "A speculation can have %d rules at most. Give networks in "
                   "place of addresses",
                   MAX_RULES);
        return NULL;
    }
    rules = g_array_new(false, false, sizeof(Rule));
    for (; list; list = list->next) {
        Rule rule;
        bool valid = rule_from_schema(policy, &rule, list->value, errp);

        g_array_append_val(rules, rule);
        if (!valid) {
            error_prepend(errp, "Rule %u is invalid: ", rules->len);
            policy_free_rules(policy, rules);
            return NULL;
        }
    }
    return rules;
}

static void host_to_schema(const Rule *rule, SpeculationRule *shown,
                           size_t *room)
{
    g_autoptr(GArray) all = g_array_new(false, false, sizeof(Address));
    strList **tail = &shown->addresses;

    if (rule->networks) {
        g_array_append_vals(all, rule->networks->data, rule->networks->len);
    }
    for (guint i = 0; rule->host && i < rule->host->addresses->len; i++) {
        Address *learnt = &g_array_index(rule->host->addresses, Address, i);

        if (!addresses_contain(all, learnt)) {
            g_array_append_vals(all, learnt, 1);
        }
    }
    shown->host = rule->host ? g_strdup(rule->host->names->pdata[0]) : NULL;
    for (guint i = 0; i < all->len && (*room || !shown->host); i++) {
        char *text = address_format(&g_array_index(all, Address, i));

        if (shown->host) {
            QAPI_LIST_APPEND(tail, text);
            --*room;
        } else {
            shown->host = text;
        }
    }
    shown->has_addresses = shown->addresses;
}

SpeculationRuleList *rules_to_schema(const GArray *rules, size_t *room)
{
    SpeculationRuleList *list = NULL, **tail = &list;

    for (guint i = 0; i < rules->len; i++) {
        const Rule *rule = &g_array_index(rules, Rule, i);
        SpeculationRule *shown = g_new(SpeculationRule, 1);

        *shown = (SpeculationRule){
            .action = spec_verdict_action(rule->verdict),
            .channel = g_strdup(rule->channel),
            .has_protocol = rule->protocol != PACKET_OTHER,
            .protocol = rule->protocol == PACKET_UDP ? SPECULATION_PROTOCOL_UDP
                                                     : SPECULATION_PROTOCOL_TCP,
            .has_port = rule->port,
            .port = rule->port,
            .has_guest_port = rule->guest_port,
            .guest_port = rule->guest_port,
        };
        host_to_schema(rule, shown, room);
        QAPI_LIST_APPEND(tail, shown);
    }
    return list;
}
