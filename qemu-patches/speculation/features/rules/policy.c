/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's output policies, and what they mean for each channel. */
#include "qemu/osdep.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-builtin-visit.h"
#include "qapi/qapi-commands-speculation-policy.h"
#include "speculation/features/replica/status.h"
#include "speculation/features/rules/packets.h"
#include "speculation/features/rules/policy.h"
#include "speculation/features/rules/schema.h"
#include "speculation/base/config.h"
#include "speculation/timeline/explicit.h"

/*
 * libvirt passes on no reply above 4 MiB, and gives the monitor up for good at
 * 10 MiB.  These bound that of query-speculation.
 */
#define MAX_OPEN_RULES 4096
#define MAX_LISTED_ADDRESSES 65536

static Policy policy;
static uint64_t held_from;
static strList *not_held;
static bool is_narrowed;
static strList *still_exempt;
static bool changed;

static bool names_have(const strList *names, const SpecChannel *channel)
{
    for (; names; names = names->next) {
        if (spec_channel_is_called(channel, names->value)) {
            return true;
        }
    }
    return false;
}

bool spec_policy_exempts(const SpecChannel *channel)
{
    return channel->allow &&
           (!is_narrowed || names_have(still_exempt, channel));
}

static Origin origin_of(const SpecChannel *channel)
{
    return (Origin){ channel->name, channel->alias,
                     spec_policy_exempts(channel) };
}

static bool policy_holds(const SpecChannel *channel, uint64_t mark)
{
    return held_from && mark >= held_from && !names_have(not_held, channel);
}

Verdict spec_policy_decide(const SpecChannel *channel, const Packet *packet,
                           uint64_t mark)
{
    Origin origin = origin_of(channel);
    Verdict verdict;

    if (channel->kind == SPECULATION_CHANNEL_KIND_EVENT) {
        return VERDICT_UNRULED;
    }
    verdict = policy_decide(&policy, &origin, packet, mark);
    return policy_holds(channel, mark) ? MAX(verdict, VERDICT_DEFER) : verdict;
}

bool spec_policy_has_allow(const SpecChannel *channel, const Packet *packet)
{
    Origin origin = origin_of(channel);

    return channel->kind != SPECULATION_CHANNEL_KIND_EVENT &&
           policy_has_allow(&policy, &origin, packet);
}

bool spec_policy_can_allow(const SpecChannel *channel)
{
    return policy.scopes->len && (channel->allow || policy.ruled);
}

uint64_t spec_policy_newest(uint64_t mark)
{
    return policy_newest(&policy, mark);
}

uint64_t spec_policy_allows_up_to(const SpecChannel *channel,
                                  const Packet *packet)
{
    Origin origin = origin_of(channel);

    return policy_allows_up_to(&policy, &origin, packet);
}

static void policy_has_learnt(void)
{
    changed = true;
    spec_output_retry();
}

void spec_policy_note_output(const Packet *packet)
{
    if (policy_note_output(&policy, packet)) {
        policy_has_learnt();
    }
}

bool spec_policy_note_input(const Packet *packet)
{
    bool is_answer = hosts_note_input(&policy.hosts, packet);

    if (is_answer) {
        policy_has_learnt();
    }
    return is_answer;
}

const Hosts *spec_policy_hosts(void)
{
    return &policy.hosts;
}

void spec_policy_update_channel(SpecChannel *channel)
{
    static const Packet neighbour = { .kind = PACKET_NEIGHBOUR };
    uint64_t mark = policy_newest(&policy, UINT64_MAX);
    Origin origin = origin_of(channel);

    channel->verdict = spec_policy_decide(channel, NULL, mark);
    channel->blocked = channel->verdict == VERDICT_BLOCK;
    if (channel->kind == SPECULATION_CHANNEL_KIND_NET) {
        channel->by_packet = policy_sorts_packets(&policy, &origin);
        /* A NIC that waits would take its allowed flows with it. */
        channel->blocked =
            channel->blocked && !spec_policy_has_allow(channel, &neighbour);
    } else {
        channel->forgets_input = spec_policy_has_allow(channel, NULL);
    }
}

static void policy_update(void)
{
    SpecChannel *channel;

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        spec_policy_update_channel(channel);
    }
    changed = true;
}

bool spec_policy_take_change(void)
{
    static SpeculationReplicationState known_state;
    bool any = changed || known_state != replica_status.state;

    changed = false;
    known_state = replica_status.state;
    return any;
}

void spec_policy_open(uint64_t id)
{
    policy_open(&policy, id);
    policy_update();
    if (!spec_output_is_empty()) {
        spec_output_retry();
    }
}

void spec_policy_close(uint64_t id)
{
    policy_close(&policy, id);
    policy_update();
}

GArray *spec_policy_parse(uint64_t id, const SpeculationRuleList *list,
                          Error **errp)
{
    size_t total = QAPI_LIST_LENGTH((SpeculationRuleList *)list);

    for (guint i = 0; i < policy.scopes->len; i++) {
        Scope *scope = &g_array_index(policy.scopes, Scope, i);

        total += scope->rules && scope->id != id ? scope->rules->len : 0;
    }
    if (total > MAX_OPEN_RULES) {
        error_setg(errp,
                   "Open speculations can have %d rules in all. Give fewer, or "
                   "commit or fail a speculation first",
                   MAX_OPEN_RULES);
        return NULL;
    }
    return rules_from_schema(&policy, list, errp);
}

void spec_policy_free(GArray *rules)
{
    policy_free_rules(&policy, rules);
}

void spec_policy_set(uint64_t id, GArray *rules)
{
    policy_set(&policy, id, rules);
    spec_packets_forget_unmatched();
    policy_update();
    spec_output_retry();
}

void spec_policy_hold_from(uint64_t id, const strList *exempt)
{
    qapi_free_strList(not_held);
    not_held = QAPI_CLONE(strList, exempt);
    held_from = id;
    policy_update();
    spec_output_retry();
}

void spec_policy_narrow(bool narrow, const strList *exempt)
{
    qapi_free_strList(still_exempt);
    still_exempt = QAPI_CLONE(strList, exempt);
    is_narrowed = narrow;
    policy_update();
}

void qmp_speculation_set_rules(uint64_t id, SpeculationRuleList *list,
                               Error **errp)
{
    GArray *rules;

    if (spec_qmp_check_object(errp) && spec_open_find(id, errp) &&
        (rules = spec_policy_parse(id, list, errp))) {
        spec_policy_set(id, rules);
        spec_output_release();
    }
}

SpeculationPolicyInfo *spec_policy_query(void)
{
    SpeculationPolicyInfo *info = g_new0(SpeculationPolicyInfo, 1);
    SpeculationRulesInfoList **tail = &info->speculations;
    size_t room = MAX_LISTED_ADDRESSES;

    for (guint i = 0; i < policy.scopes->len; i++) {
        Scope *scope = &g_array_index(policy.scopes, Scope, i);

        if (scope->rules) {
            SpeculationRulesInfo *each = g_new(SpeculationRulesInfo, 1);

            each->id = scope->id;
            each->rules = rules_to_schema(scope->rules, &room);
            QAPI_LIST_APPEND(tail, each);
        }
    }
    spec_packets_query(info);
    return info;
}

void spec_policy_init(void)
{
    policy_init(&policy);
}
