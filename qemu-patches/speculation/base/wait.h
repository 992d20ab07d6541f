/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Makes the VM wait at a limit.  Only the vCPUs stop: the run state does not
 * change, and devices, the block layer and the monitor go on.
 */
#ifndef SPECULATION_BASE_WAIT_H
#define SPECULATION_BASE_WAIT_H

#include "qapi/qapi-types-speculation.h"
#include "qemu/notify.h"

void spec_wait_init(void);

typedef struct SpecWaitChange {
    bool was_waiting;
    bool is_waiting;
} SpecWaitChange;

/* @notifier gets that after the vCPUs have stopped, or before they resume. */
void spec_wait_add_notifier(Notifier *notifier);

/*
 * The vCPUs wait while any reason is set.  Any thread, any context: they stop
 * from the main loop a moment later, so every limit has to be soft.
 */
void spec_wait_set(SpeculationWaitReason reason, bool waiting);

bool spec_wait_is_set(SpeculationWaitReason reason);

SpeculationWaitReasonList *spec_wait_reasons(void);

#endif
