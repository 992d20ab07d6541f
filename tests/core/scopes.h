/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A policy, and a list of open speculations for it. */
#ifndef TESTS_SCOPES_H
#define TESTS_SCOPES_H

#include "speculation/core/net/rules.h"

#define MAX_ID 7

static Policy policy;
static bool is_open[MAX_ID + 1];
static GArray *rules_of[MAX_ID + 1];

static bool scopes_next(Scope *scope)
{
    for (uint64_t id = scope->id + 1; id <= MAX_ID; id++) {
        if (is_open[id]) {
            *scope = (Scope){ .id = id, .rules = rules_of[id] };
            return true;
        }
    }
    return false;
}

static void scopes_open(uint64_t id, const Rule *rules, size_t count)
{
    GArray *array = g_array_new(false, false, sizeof(Rule));

    is_open[id] = true;
    rules_of[id] =
        policy_replace(&policy, NULL, g_array_append_vals(array, rules, count));
}

static void scopes_close(uint64_t id)
{
    is_open[id] = false;
    rules_of[id] = policy_replace(&policy, rules_of[id], NULL);
}

static void scopes_start_anew(void)
{
    if (policy.next) {
        for (uint64_t id = 1; id <= MAX_ID; id++) {
            scopes_close(id);
        }
        policy_destroy(&policy);
        g_assert_null(policy.hosts.hosts);
    }
    policy_init(&policy, scopes_next);
}

#endif
