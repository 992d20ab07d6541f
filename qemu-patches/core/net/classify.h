/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Decides in which queue a packet of the guest waits, and for which marks.
 * Not thread-safe.
 *
 * A packet depends on all that the VM does, unless a rule lets it out, or a
 * hint says that its flow depends on less.  While there are neither, all
 * packets of a NIC's queue stay in order, and none is parsed.
 */
#ifndef SPECULATION_CORE_NET_CLASSIFY_H
#define SPECULATION_CORE_NET_CLASSIFY_H

#include "speculation/core/net/early-flows.h"
#include "speculation/core/net/hints.h"
#include "speculation/core/net/rules.h"

/* Whether another host could go on with the guest's connections. */
typedef enum Standby {
    STANDBY_NONE,
    STANDBY_SYNCING,
    STANDBY_READY,   /* it can take over, and has not */
    STANDBY_MAY_RUN, /* the guest may be running there, with its addresses */
} Standby;

typedef struct Frame {
    const uint8_t *bytes; /* untrusted, and out of the guest's reach */
    size_t size;
} Frame;

typedef struct ClassifierOps {
    int64_t (*now_ms)(void); /* the clock of early_flows_tick() */
    Standby (*standby)(void);
    Frame (*frame_of)(GateItem *held);

    /* A packet has taught the rules something: held output may now match. */
    void (*learnt)(void);
} ClassifierOps;

typedef struct Classifier {
    const ClassifierOps *ops;
    const FlowGate *held; /* its gate says what has committed */
    EarlyFlows early;
    Policy *policy;
    Hints *hints; /* NULL if the guest has no way to give any */
} Classifier;

/* A queue of a NIC. */
typedef struct Nic {
    uint64_t id; /* as in FlowKey */
    const Origin *origin;
} Nic;

typedef enum RouteQueue {
    ROUTE_DROP,
    ROUTE_NIC,  /* behind the NIC's other packets that have no flow's queue */
    ROUTE_FLOW, /* behind the earlier packets with the same key */
} RouteQueue;

typedef struct Route {
    RouteQueue queue;
    FlowKey key;
    Marks marks;

    /* For classify_note_held() */
    bool by_hints;
    Packet packet;
    size_t size;
    Marks vm;
} Route;

/* Whether classify_output() must see packets even while the gate is open. */
bool classify_needs_all(const Classifier *classifier, const Nic *nic);

/*
 * Routes a frame that the guest sends while the VM depends on @vm.  With
 * @is_undecided, some speculation waits for its owner, who may want to know
 * what the guest has tried to reach.
 */
void classify_output(Classifier *classifier, const Nic *nic, Frame frame,
                     Marks vm, bool is_undecided, Route *route);

/* The gate has taken the packet of @route, and has let it out at once or not.
 */
void classify_note_held(Classifier *classifier, const Route *route,
                        bool has_left);

/*
 * Whether the rules of the open speculations up to @mark now let a held frame
 * out.  If so, it is noted as sent.
 */
bool classify_may_bypass(Classifier *classifier, const Nic *nic, Frame frame,
                         uint64_t mark);

/* If not, classify_input() would do nothing and return true. */
bool classify_needs_input(const Classifier *classifier, const Nic *nic);

/* The guest has received @frame.  Returns whether a rollback may replay it. */
bool classify_input(Classifier *classifier, const Nic *nic, Frame frame);

/* Whether recorded input belongs to a connection that is being reset. */
bool classify_input_is_doomed(const Classifier *classifier, const Nic *nic,
                              Frame frame);

#endif
