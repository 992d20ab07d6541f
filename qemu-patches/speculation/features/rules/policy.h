/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The VM's output policies, which core/net/rules.h describes.  Each channel has the
 * verdict on what it produces now.  Call with the BQL.
 */
#ifndef SPECULATION_FEATURES_RULES_POLICY_H
#define SPECULATION_FEATURES_RULES_POLICY_H

#include "speculation/gate/output.h"

void spec_policy_init(void);

/* Explicit speculation @id has begun, without rules; or is open no more. */
void spec_policy_open(uint64_t id);
void spec_policy_close(uint64_t id);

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

/* For the gate. */

/* Whether the object's allow property counts for @channel now. */
bool spec_policy_exempts(const SpecChannel *channel);

void spec_policy_update_channel(SpecChannel *channel);

/* Whether held output may have become free to leave, since the last call. */
bool spec_policy_take_change(void);

/* Whether anything on @channel can bypass the gate. */
bool spec_policy_can_allow(const SpecChannel *channel);

/* The newest open speculation that explicit @mark depends on, or 0. */
uint64_t spec_policy_newest(uint64_t mark);

/* As policy_decide(). */
Verdict spec_policy_decide(const SpecChannel *channel, const Packet *packet,
                           uint64_t mark);

/* As policy_allows_up_to() and policy_has_allow(), whatever a verifier holds.
 */
uint64_t spec_policy_allows_up_to(const SpecChannel *channel,
                                  const Packet *packet);
bool spec_policy_has_allow(const SpecChannel *channel, const Packet *packet);

/* As policy_note_output() and hosts_note_input(). */
void spec_policy_note_output(const Packet *packet);
bool spec_policy_note_input(const Packet *packet);

const Hosts *spec_policy_hosts(void);

SpeculationPolicyInfo *spec_policy_query(void);

#endif
