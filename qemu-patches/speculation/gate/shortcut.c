/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Decides when output may go around the gate. */
#include "qemu/osdep.h"
#include "qemu/coroutine.h"
#include "qemu/main-loop.h"
#include "system/runstate.h"
#include "speculation/base/clock.h"
#include "speculation/gate/internal.h"
#include "speculation/gate/shortcut.h"
#include "speculation/trace.h"

#define QUIET_MS 5000
#define RETRY_MS 1000

static const SpecShortcutUser *user;
static QEMUTimer open_timer;
static int64_t quiet_at_ms;
static bool is_open;
static bool may_be_in_use; /* atomic; covers the time for which it is open */

bool spec_shortcut_is_open(void)
{
    return is_open;
}

static void shortcut_set_open(bool open)
{
    if (is_open != open) {
        trace_speculation_shortcut(open);
        is_open = open;
        user->follow();
    }
    qatomic_store_release(&may_be_in_use, open);
}

static void shortcut_try_to_open(void *opaque)
{
    /* Pairs with spec_shortcut_co_close(): it sees this, or we its mark. */
    qatomic_set_mb(&may_be_in_use, true);
    shortcut_set_open(
        spec_now_ms() >= quiet_at_ms && sources_are_quiet() &&
        marks_cover(spec_output_committed(), spec_output_marks()) &&
        user->is_ready());
    if (!is_open) {
        timer_mod(&open_timer, spec_now_ms() + RETRY_MS);
    }
}

void spec_shortcut_close(void)
{
    quiet_at_ms = spec_now_ms() + QUIET_MS;
    if (is_open) {
        shortcut_set_open(false);
        timer_mod(&open_timer, quiet_at_ms);
    }
}

static void shortcut_close_and_wake(void *coroutine)
{
    spec_shortcut_close();
    aio_co_wake(coroutine);
}

void coroutine_fn spec_shortcut_co_close(void)
{
    smp_mb();
    if (qatomic_load_acquire(&may_be_in_use)) {
        /* This context also runs in a drain, which may wait for the caller. */
        aio_bh_schedule_oneshot(qemu_get_aio_context(), shortcut_close_and_wake,
                                qemu_coroutine_self());
        qemu_coroutine_yield();
    }
}

/* A stopped VM can be loaded with a state that needs the gate. */
static void shortcut_follow_run_state(void *opaque, bool running,
                                      RunState state)
{
    if (running) {
        timer_mod(&open_timer, spec_now_ms());
    } else {
        timer_del(&open_timer);
        shortcut_set_open(false);
    }
}

void spec_shortcut_use(const SpecShortcutUser *new_user)
{
    if (!user) {
        user = new_user;
        spec_timer_init(&open_timer, SCALE_MS, shortcut_try_to_open, NULL);
        qemu_add_vm_change_state_handler(shortcut_follow_run_state, NULL);
        shortcut_follow_run_state(NULL, runstate_is_running(), runstate_get());
    }
}
