/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Those who follow what happens at the gate. */
#ifndef SPECULATION_GATE_OBSERVERS_H
#define SPECULATION_GATE_OBSERVERS_H

#include "qemu/queue.h"
#include "speculation/gate/channels.h"

/* Any may be NULL.  They are called with the BQL unless noted. */
typedef struct SpecGateObserver {
    /* It has no output yet. */
    void (*channel_added)(SpecChannel *channel);

    /*
     * The gate takes this output, which depends on @marks.  While an explicit
     * speculation is open, none goes around the gate.
     */
    void (*output)(const SpecChannel *channel, Marks marks, const void *data,
                   size_t length);

    /* As spec_source_raised(), in its thread. */
    void (*raised)(MarkSource source, uint64_t mark, bool guest_sees);

    /* Before and after the gate lets out what has committed. */
    void (*releasing)(void);
    void (*released)(void);

    QSLIST_ENTRY(SpecGateObserver) next;
} SpecGateObserver;

/* For good, while the object is created.  Their order is not defined. */
void spec_gate_observe(SpecGateObserver *observer);

#endif
