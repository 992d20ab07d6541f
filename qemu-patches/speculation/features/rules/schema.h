/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Rules as QMP has them. */
#ifndef SPECULATION_FEATURES_RULES_SCHEMA_H
#define SPECULATION_FEATURES_RULES_SCHEMA_H

#include "qapi/qapi-types-speculation-policy.h"
#include "speculation/core/net/rules.h"

/* Returns an array for policy_set() or policy_free_rules(), or NULL. */
GArray *rules_from_schema(Policy *policy, const SpeculationRuleList *list,
                          Error **errp);

/* Lists no more addresses of hosts than @room, and takes them off that. */
SpeculationRuleList *rules_to_schema(const GArray *rules, size_t *room);

#endif
