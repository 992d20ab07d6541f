/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A short stop of the guest. */
#include "qemu/osdep.h"
#include "block/aio-wait.h"
#include "block/block.h"
#include "exec/cpu-common.h"
#include "qemu/timer.h"
#include "system/block-backend.h"
#include "system/cpus.h"
#include "system/iothread.h"
#include "system/runstate.h"
#include "speculation/base/participants.h"
#include "speculation/gate/shortcut.h"
#include "speculation/hooks.h"
#include "speculation/state/pause.h"
#include "speculation/state/x86/catch-up.h"
#include "speculation/state/x86/x86.h"
#include "speculation/trace.h"

static int64_t began_ns, total_ns;
static GSList *drained_nodes; /* each with a reference */

void spec_pause_begin(void)
{
    assert(!speculation_is_paused() && !qemu_in_coroutine());
    /* This is slow, so the guest runs on meanwhile. */
    spec_shortcut_close();
    began_ns = get_clock();
    pause_all_vcpus();
    /* KVM queues some writes to devices, which the vCPUs think are done. */
    qemu_flush_coalesced_mmio_buffer();
    spec_set_paused(true);
    SPEC_RUN_STEP(paused);
}

static void pause_nothing(void *opaque)
{
}

/* A handler that was running when the drain began may have taken a request. */
static int pause_wait_for_iothread(Object *obj, void *opaque)
{
    IOThread *iothread = (IOThread *)object_dynamic_cast(obj, TYPE_IOTHREAD);

    if (iothread) {
        aio_wait_bh_oneshot(iothread_get_aio_context(iothread), pause_nothing,
                            NULL);
    }
    return 0;
}

/* Only the devices' own nodes: write-back goes on underneath them. */
static void pause_drain_devices(void)
{
    for (BlockBackend *blk = NULL; (blk = blk_all_next(blk));) {
        BlockDriverState *bs = blk_bs(blk);

        if (!blk_get_attached_dev(blk)) {
            continue;
        }
        if (bs) {
            bdrv_ref(bs);
            drained_nodes = g_slist_prepend(drained_nodes, bs);
            bdrv_drained_begin(bs);
        } else {
            blk_drain(blk);
        }
    }
    object_child_foreach(object_get_objects_root(), pause_wait_for_iothread,
                         NULL);
}

/* A block job that ends during the drain gives its device another node. */
static bool pause_is_drained(void)
{
    for (BlockBackend *blk = NULL; (blk = blk_all_next(blk));) {
        if (blk_get_attached_dev(blk) &&
            (blk_has_queued_requests(blk) ||
             (blk_bs(blk) && !g_slist_find(drained_nodes, blk_bs(blk))))) {
            return false;
        }
    }
    return true;
}

static bool pause_meets_other_drain(void)
{
    for (BlockBackend *blk = NULL; (blk = blk_all_next(blk));) {
        if (blk_get_attached_dev(blk) && blk_in_drain(blk)) {
            return true;
        }
    }
    return false;
}

void spec_pause_undrain(void)
{
    while (drained_nodes) {
        BlockDriverState *bs = drained_nodes->data;

        drained_nodes = g_slist_delete_link(drained_nodes, drained_nodes);
        bdrv_drained_end(bs);
        bdrv_unref(bs);
    }
}

bool spec_pause_try_drain(void)
{
    assert(speculation_is_paused() && !drained_nodes);
    spec_x86_forget_last_reading();
    pause_drain_devices();

    /*
     * A drain parks the next step of a request that has several.  The guest
     * adds no work now, so letting those through comes to an end.
     */
    while (!pause_is_drained()) {
        spec_pause_undrain();
        if (pause_meets_other_drain()) {
            return false;
        }
        pause_drain_devices();
    }
    SPEC_RUN_STEP(drained);
    return true;
}

void spec_pause_drain(void)
{
    while (!spec_pause_try_drain()) {
        aio_poll(qemu_get_aio_context(), false);
    }
}

int64_t spec_pause_end(void)
{
    int64_t length_ns;

    spec_pause_undrain();
    spec_set_paused(false);
    SPEC_RUN_STEP(resuming);
    /* Before the wake-up, after which a vCPU may take this thread's core. */
    length_ns = get_clock() - began_ns;
    total_ns += length_ns;
    spec_catch_up_set_waiting(speculation_vcpus_wait());
    resume_all_vcpus();
    trace_speculation_pause(length_ns);
    return length_ns;
}

int64_t spec_pause_total_ns(void)
{
    return total_ns;
}
