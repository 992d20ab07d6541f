/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The VM's output policies, which core/net/rules.h describes.  Each channel has
 * the verdict on what it produces now.  Call with the BQL.
 */
#ifndef SPECULATION_FEATURES_RULES_POLICY_H
#define SPECULATION_FEATURES_RULES_POLICY_H

#include "qapi/qapi-types-speculation.h"

void spec_policy_init(void);

/*
 * Checks a controller's rules for speculation @id, or with 0 for a new one.
 * Give them to one of the two below.
 */
GArray *spec_policy_parse(uint64_t id, const SpeculationRuleList *list,
                          Error **errp);
void spec_policy_set(uint64_t id, GArray *rules);
void spec_policy_free(GArray *rules);

/*
 * For a verifier: whatever the rules and hints say, output of speculation @id
 * or later is held, except on the channels in @exempt.  0 ends that.
 */
void spec_policy_hold_from(uint64_t id, const strList *exempt);

/*
 * For predictions, which the operator has not begun: while @narrow, the
 * object's allow property counts only for the channels in @exempt.
 */
void spec_policy_narrow(bool narrow, const strList *exempt);

/* The report on what the guest has tried to reach starts anew. */
void spec_policy_forget_unmatched(void);

SpeculationPolicyInfo *spec_policy_query(void);

#endif
