/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Makes the VM wait at a limit. */
#include "qemu/osdep.h"
#include "qapi/qapi-events-speculation.h"
#include "qemu/main-loop.h"
#include "system/cpus.h"
#include "system/runstate.h"
#include "speculation/base/wait.h"
#include "speculation/hooks.h"

static unsigned reasons;   /* a bit for each; atomic */
static unsigned announced; /* what the last event said */
static QEMUBH *wait_bh;
static NotifierList notifiers = NOTIFIER_LIST_INITIALIZER(notifiers);

void spec_wait_add_notifier(Notifier *notifier)
{
    notifier_list_add(&notifiers, notifier);
}

bool speculation_vcpus_wait(void)
{
    return qatomic_read(&reasons) != 0;
}

bool spec_wait_is_set(SpeculationWaitReason reason)
{
    return qatomic_read(&reasons) & (1u << reason);
}

static SpeculationWaitReasonList *wait_list(unsigned bits)
{
    SpeculationWaitReasonList *list = NULL, **tail = &list;

    for (int reason = 0; reason < SPECULATION_WAIT_REASON__MAX; reason++) {
        if (bits & (1u << reason)) {
            QAPI_LIST_APPEND(tail, reason);
        }
    }
    return list;
}

SpeculationWaitReasonList *spec_wait_reasons(void)
{
    return wait_list(qatomic_read(&reasons));
}

void spec_wait_set(SpeculationWaitReason reason, bool waiting)
{
    if (spec_wait_is_set(reason) == waiting) {
        return;
    }
    if (waiting) {
        qatomic_or(&reasons, 1u << reason);
    } else {
        qatomic_and(&reasons, ~(1u << reason));
    }
    qemu_bh_schedule(wait_bh);
}

static void wait_apply(void *opaque)
{
    unsigned now = qatomic_read(&reasons);

    if (now) {
        pause_all_vcpus();
    }
    notifier_list_notify(&notifiers, &(SpecWaitChange){ announced, now });
    if (!now) {
        /* Even a reason that came and went may have kept them from resuming. */
        resume_all_vcpus();
    }
    if (now != announced) {
        g_autoptr(SpeculationWaitReasonList) list = wait_list(now);

        announced = now;
        qapi_event_send_speculation_waiting(list);
    }
}

void spec_wait_init(void)
{
    wait_bh = aio_bh_new(iohandler_get_aio_context(), wait_apply, NULL);
}
