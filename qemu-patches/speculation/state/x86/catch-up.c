/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Lets a TCG guest live through time that it has missed.
 *
 * Without kvmclock, a guest may keep time by a counter that wraps within
 * seconds.  It counts the wraps in its timer interrupt, so it loses those that
 * a jump skips, and takes some jumps for a step back.  For such a guest all
 * clocks go on from where it last saw them, and make up the lag in steps.
 */
#include "qemu/osdep.h"
#include "block/block_int.h"
#include "hw/core/cpu.h"
#include "qapi/error.h"
#include "qapi/visitor.h"
#include "qemu/seqlock.h"
#include "qemu/timer.h"
#include "system/block-backend.h"
#include "system/cpu-timers.h"
#include "system/cpu-timers-internal.h"
#include "system/cpus.h"
#include "system/tcg.h"
#include "speculation/base/wait.h"
#include "speculation/hooks.h"
#include "speculation/state/x86/catch-up.h"
#include "speculation/state/x86/x86.h"

/* Linux sleeps for up to 45% of a wrap, and may take 50% for a step back. */
#define WRAP_SHARE_OF_JUMP 40

#define STEP_EVERY_NS (1 * SCALE_MS)
/* Small enough that work in progress ends before the guest's timeouts. */
#define BUSY_STEP_NS (20 * SCALE_MS)
/* Beyond the next timer.  A jump that each counter can bear. */
#define IDLE_STEP_NS (100 * SCALE_MS)

static const int64_t wrap_ns[SPEC_COUNTERS] = {
    [SPEC_COUNTER_ACPI_PM] = 4687LL * SCALE_MS, /* 24 bits at 3.58 MHz */
    [SPEC_COUNTER_HPET] = 42950LL * SCALE_MS,   /* 32 bits at 100 MHz */
};

static int64_t read_ns[SPEC_COUNTERS]; /* the last time, or 0 for never */
static GuestTime lag;
static GuestTime waiting_since;
static bool is_waiting;
static QEMUTimer *step_timer;

void speculation_counter_read(SpecCounter counter)
{
    if (step_timer && tcg_enabled()) {
        read_ns[counter] = qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL);
    }
}

static GuestTime clocks_read(void)
{
    return (GuestTime){ qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL),
                        cpu_get_ticks() };
}

GuestTime spec_guest_time(void)
{
    return is_waiting ? waiting_since : clocks_read();
}

static void clocks_move(int64_t ns, int64_t ticks)
{
    seqlock_write_lock(&timers_state.vm_clock_seqlock,
                       &timers_state.vm_clock_lock);
    timers_state.cpu_clock_offset += ns;
    timers_state.cpu_ticks_offset += ticks;
    timers_state.cpu_ticks_prev += ticks;
    seqlock_write_unlock(&timers_state.vm_clock_seqlock,
                         &timers_state.vm_clock_lock);
    lag.ns -= ns;
    lag.ticks -= ticks;

    qemu_clock_notify(QEMU_CLOCK_VIRTUAL);
    if (lag.ns) {
        timer_mod(step_timer,
                  qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) + STEP_EVERY_NS);
    }
}

static bool disks_are_idle(void)
{
    for (BlockBackend *blk = NULL; (blk = blk_all_next(blk));) {
        if (blk_get_attached_dev(blk) && blk_bs(blk) &&
            qatomic_read(&blk_bs(blk)->in_flight)) {
            return false;
        }
    }
    return true;
}

static int64_t catch_up_next_step_ns(void)
{
    int64_t next_timer_ns =
        qemu_clock_deadline_ns_all(QEMU_CLOCK_VIRTUAL, QEMU_TIMER_ATTR_ALL);

    /* The guest has yet to see the last step. */
    if (!next_timer_ns || spec_x86_has_pending_interrupt()) {
        return 0;
    }
    if (all_cpu_threads_idle() && disks_are_idle()) {
        return MAX(next_timer_ns, 0) + IDLE_STEP_NS;
    }
    return BUSY_STEP_NS;
}

static void catch_up_step(void *opaque)
{
    int64_t ns = MIN(catch_up_next_step_ns(), lag.ns);

    clocks_move(ns, (double)ns / lag.ns * lag.ticks);
}

/*
 * A guest that keeps time by a counter reads it whenever it runs, and at least
 * twice in each wrap.
 */
static int64_t jump_limit_ns(int64_t seen_ns, bool stood_still)
{
    int64_t limit_ns = INT64_MAX;

    for (int i = 0; i < SPEC_COUNTERS; i++) {
        int64_t used_since_ns = seen_ns - (stood_still ? wrap_ns[i] / 2 : 0);

        if (read_ns[i] > MAX(used_since_ns, 0)) {
            limit_ns = MIN(limit_ns, wrap_ns[i] / WRAP_SHARE_OF_JUMP);
        }
    }
    return limit_ns;
}

int64_t spec_jump_limit_ns(int64_t seen_ns)
{
    return jump_limit_ns(seen_ns, true);
}

void spec_catch_up(GuestTime seen, int64_t limit_ns)
{
    GuestTime now = clocks_read();

    waiting_since = seen;
    if (now.ns - seen.ns > limit_ns) {
        clocks_move(seen.ns - now.ns, seen.ticks - now.ticks);
    }
}

int64_t spec_catch_up_lag_ns(void)
{
    return lag.ns + (is_waiting ? clocks_read().ns - waiting_since.ns : 0);
}

void spec_catch_up_cancel(void)
{
    lag = (GuestTime){};
    timer_del(step_timer);
}

void spec_catch_up_after_rollback(GuestTime seen)
{
    spec_catch_up(seen, jump_limit_ns(seen.ns, is_waiting));
}

void spec_catch_up_set_waiting(bool waiting)
{
    if (!tcg_enabled() || waiting == is_waiting) {
        return;
    }
    is_waiting = waiting;
    if (waiting) {
        waiting_since = clocks_read();
    } else if (cpu_is_stopped(first_cpu)) { /* else it is too late */
        spec_catch_up(waiting_since, spec_jump_limit_ns(waiting_since.ns));
    }
}

static void catch_up_wait_changed(Notifier *notifier, void *data)
{
    const SpecWaitChange *change = data;

    spec_catch_up_set_waiting(change->is_waiting);
    if (change->was_waiting && !change->is_waiting) {
        spec_x86_tell_stopped();
    }
}

static void lag_get(Object *obj, Visitor *v, const char *name, void *opaque,
                    Error **errp)
{
    visit_type_int(v, name, &(int64_t){ lag.ns }, errp);
}

/* For whoever sets the guest's time in another way. */
static void lag_set(Object *obj, Visitor *v, const char *name, void *opaque,
                    Error **errp)
{
    int64_t ns;

    if (!visit_type_int(v, name, &ns, errp)) {
        return;
    }
    if (ns) {
        error_setg(errp, "The lag can only be set to 0");
        return;
    }
    spec_catch_up_cancel();
}

void spec_catch_up_init(void)
{
    static Notifier wait_changed = { .notify = catch_up_wait_changed };

    spec_wait_add_notifier(&wait_changed);
    step_timer = timer_new_ns(QEMU_CLOCK_VIRTUAL, catch_up_step, NULL);
    object_property_add(qdev_get_machine(), "speculation-clock-lag", "int",
                        lag_get, lag_set, NULL, NULL);
}
