/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Output policies: what the open explicit speculations do with output.
 *
 * Each speculation has its own rules, of which the first that matches counts.
 * Output gets the strictest verdict of all the speculations that it depends on,
 * so none can let out what another holds.  Not thread-safe.
 */
#ifndef SPECULATION_CORE_NET_RULES_H
#define SPECULATION_CORE_NET_RULES_H

#include "speculation/core/net/hosts.h"
#include "speculation/core/net/unmatched.h"

#define POLICY_MAX_USED_ADDRESSES 256

/* From lax to strict. */
typedef enum Verdict {
    VERDICT_EXEMPT,  /* no rule, and a channel of the object's allow list */
    VERDICT_ALLOW,   /* it leaves, and a rollback resets its connection */
    VERDICT_UNRULED, /* no rule: it is held, unless a hint lets it out */
    VERDICT_DEFER,
    VERDICT_BLOCK,
} Verdict;

/* What is 0 or NULL matches all. */
typedef struct Rule {
    Verdict verdict;
    char *channel;

    /* With one of these, the rule is about flows. */
    PacketKind protocol;
    Host *host;
    GArray *networks; /* of Address; they count beside the host's own */
    uint16_t port;
    uint16_t guest_port;
} Rule;

/* A channel that output comes from. */
typedef struct Origin {
    const char *name;
    const char *alias; /* may be NULL */
    bool exempt;
    uint64_t held_from; /* no rule lets out this explicit mark or later; or 0 */

    /* For what it produces now, as policy_decide() without a packet says */
    Verdict verdict;
    bool by_packet; /* a NIC whose packets have verdicts of their own */
} Origin;

/* An open speculation, on a walk over them all.  All zero begins one. */
typedef struct Scope {
    uint64_t id;
    const GArray *rules; /* of Rule; NULL for none */
    void *place;         /* the walker's */
} Scope;

/* Steps on, from the oldest to the newest.  Returns false past that. */
typedef bool ScopeWalker(Scope *scope);

typedef struct Policy {
    ScopeWalker *next;
    size_t ruled; /* open speculations with rules */
    Hosts hosts;
    GArray *used;     /* of Address: the guest's, in the flows that have left */
    bool has_changed; /* held output may match now; for the owner to use */

    /* For reports */
    Unmatched unmatched;
    uint64_t allowed_packets;
    uint64_t allowed_bytes;
} Policy;

void policy_init(Policy *policy, ScopeWalker *next);

/* No speculation has rules any more. */
void policy_destroy(Policy *policy);

/* The newest open speculation that explicit @mark depends on, or 0. */
uint64_t policy_newest(const Policy *policy, uint64_t mark);

/*
 * Frees a speculation's @old rules and takes @rules.  Returns what it has from
 * now on.  Either may be NULL, as @rules must be when the speculation closes.
 */
GArray *policy_replace(Policy *policy, GArray *old, GArray *rules);
void policy_free_rules(Policy *policy, GArray *rules);

bool rule_is_about_flows(const Rule *rule);

/*
 * For output with explicit @mark.  Without @packet, it is for the channel as a
 * whole, and rules about flows do not count.
 *
 * A rule that allows a flow also allows what the flow needs: neighbour
 * discovery, and lookups of its host.  If it names the peer's port, the guest
 * speaks first, and need answer only for the addresses that it has used.  Any
 * other rule about flows also holds what cannot be told from its flows, such as
 * fragments.
 */
Verdict policy_decide(const Policy *policy, const Origin *origin,
                      const Packet *packet, uint64_t mark);

/* The newest speculation that, like all before it, lets @packet out; or 0. */
uint64_t policy_allows_up_to(const Policy *policy, const Origin *origin,
                             const Packet *packet);

/* @packet leaves.  Returns whether that can change a verdict. */
bool policy_note_output(Policy *policy, const Packet *packet);

/* Whether some open speculation allows it, whatever else holds it. */
bool policy_has_allow(const Policy *policy, const Origin *origin,
                      const Packet *packet);

/* Whether the packets of a NIC need a look each. */
bool policy_sorts_packets(const Policy *policy, const Origin *origin);

#endif
