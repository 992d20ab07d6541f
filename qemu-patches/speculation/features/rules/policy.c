/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's output policies, and what they mean for each channel. */
#include "qemu/osdep.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-builtin-visit.h"
#include "qapi/qapi-commands-speculation-policy.h"
#include "speculation/base/config.h"
#include "speculation/base/participants.h"
#include "speculation/channels/net/packets.h"
#include "speculation/features/rules/policy.h"
#include "speculation/features/rules/schema.h"
#include "speculation/gate/observers.h"
#include "speculation/gate/output.h"
#include "speculation/timeline/open.h"

/*
 * libvirt passes on no reply above 4 MiB, and gives the monitor up for good at
 * 10 MiB.  These bound that of query-speculation.
 */
#define MAX_OPEN_RULES 4096
#define MAX_LISTED_ADDRESSES 65536

static Policy policy;
static int slot; /* a speculation keeps its rules there */
static uint64_t held_from;
static strList *not_held;
static bool is_narrowed;
static strList *still_exempt;

static bool policy_next(Scope *scope)
{
    Speculation *last = scope->place;
    Speculation *next =
        last ? QTAILQ_NEXT(last, next) : QTAILQ_FIRST(&spec_open);

    if (next) {
        *scope = (Scope){ next->id, next->slots[slot], next };
    }
    return next;
}

static bool names_have(const strList *names, const SpecChannel *channel)
{
    for (; names; names = names->next) {
        if (spec_channel_is_called(channel, names->value)) {
            return true;
        }
    }
    return false;
}

static void policy_update_channel(SpecChannel *channel)
{
    static const Packet neighbour = { .kind = PACKET_NEIGHBOUR };
    Origin *origin = &channel->origin;

    if (channel->kind == SPECULATION_CHANNEL_KIND_EVENT) {
        return;
    }
    origin->exempt =
        channel->allow && (!is_narrowed || names_have(still_exempt, channel));
    origin->held_from = names_have(not_held, channel) ? 0 : held_from;
    origin->verdict =
        policy_decide(&policy, origin, NULL, spec_open_newest_id());
    channel->blocked = origin->verdict == VERDICT_BLOCK;
    if (channel->kind == SPECULATION_CHANNEL_KIND_NET) {
        origin->by_packet = policy_sorts_packets(&policy, origin);
        /* A NIC that waits would take its allowed flows with it. */
        channel->blocked =
            channel->blocked && !policy_has_allow(&policy, origin, &neighbour);
    } else {
        channel->forgets_input = policy_has_allow(&policy, origin, NULL);
    }
}

static void policy_update(void)
{
    SpecChannel *channel;

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        policy_update_channel(channel);
    }
    policy.has_changed = true;
}

static bool policy_may_bypass(SpecChannel *channel, SpecItem *item,
                              uint64_t mark)
{
    return channel->ops->may_bypass
               ? channel->ops->may_bypass(channel, item, mark)
               : policy_decide(&policy, &channel->origin, NULL, mark) <=
                     VERDICT_ALLOW;
}

/* Frees the output that all the speculations which it depends on now allow. */
static void policy_review(void)
{
    static Standby last_standby;
    Standby standby = spec_packets_standby();
    bool has_changed = policy.has_changed || standby != last_standby;
    SpecChannel *channel;

    policy.has_changed = false;
    last_standby = standby;
    if (!has_changed || !spec_open_count()) {
        return;
    }
    QTAILQ_FOREACH(channel, &spec_channels, next) {
        if (channel->kind != SPECULATION_CHANNEL_KIND_EVENT &&
            (channel->allow || policy.ruled)) {
            spec_output_review(channel, policy_may_bypass);
        }
    }
}

void spec_policy_forget_unmatched(void)
{
    unmatched_clear(&policy.unmatched);
}

static void policy_opened(uint64_t id)
{
    policy_update();
    if (!spec_output_is_empty()) {
        spec_output_retry();
    }
}

static void policy_drop_rules(void *rules)
{
    policy_replace(&policy, rules, NULL);
}

static void policy_closed(uint64_t id)
{
    policy_update();
}

GArray *spec_policy_parse(uint64_t id, const SpeculationRuleList *list,
                          Error **errp)
{
    size_t total = QAPI_LIST_LENGTH((SpeculationRuleList *)list);

    for (Scope scope = {}; policy_next(&scope);) {
        total += scope.rules && scope.id != id ? scope.rules->len : 0;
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
    void **kept = &spec_open_lookup(id)->slots[slot];

    *kept = policy_replace(&policy, *kept, rules);
    spec_policy_forget_unmatched();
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
    strList **unmatched_tail = &info->unmatched;
    GPtrArray *unmatched = policy.unmatched.peers;
    size_t room = MAX_LISTED_ADDRESSES;

    for (Scope scope = {}; policy_next(&scope);) {
        if (scope.rules) {
            SpeculationRulesInfo *each = g_new(SpeculationRulesInfo, 1);

            each->id = scope.id;
            each->rules = rules_to_schema(scope.rules, &room);
            QAPI_LIST_APPEND(tail, each);
        }
    }
    for (guint i = 0; unmatched && i < unmatched->len; i++) {
        QAPI_LIST_APPEND(unmatched_tail, g_strdup(unmatched->pdata[i]));
    }
    info->allowed_packets = policy.allowed_packets;
    info->allowed_bytes = policy.allowed_bytes;
    info->reset_connections = spec_classifier.early.resets;
    return info;
}

void spec_policy_init(void)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_BEFORE_GATE,
        .opened = policy_opened,
        .closed = policy_closed,
    };
    static SpecGateObserver observer = {
        .channel_added = policy_update_channel,
        .releasing = policy_review,
    };

    policy_init(&policy, policy_next);
    slot = spec_open_add_slot(policy_drop_rules);
    spec_classifier.policy = &policy;
    spec_gate_observe(&observer);
    spec_participant_add(&participant);
}
