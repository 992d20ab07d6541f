/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Sets the VM's clocks to those of another time or VM. */
#include "qemu/osdep.h"
#include "qemu/seqlock.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/cpu-timers-internal.h"
#include "speculation/state/x86/clocks.h"

/* Both at one moment: this thread may lose its core between two readings. */
static void host_read_clocks(int64_t *ns, int64_t *ticks)
{
    int64_t least_gap_ns = INT64_MAX;

    for (int attempt = 0; attempt < 8; attempt++) {
        int64_t before_ns = get_clock();
        int64_t counter = cpu_get_host_ticks();
        int64_t gap_ns = get_clock() - before_ns;

        if (!attempt || gap_ns < least_gap_ns) {
            least_gap_ns = gap_ns;
            *ns = before_ns;
            *ticks = counter;
        }
    }
}

static int64_t start_ns, start_ticks;

void spec_clocks_init(void)
{
    host_read_clocks(&start_ns, &start_ticks);
}

/* While the clocks are stopped, their offsets are their values. */
void spec_clocks_set(GuestTime then, int64_t elapsed_ns)
{
    int64_t now_ns, now_ticks;

    host_read_clocks(&now_ns, &now_ticks);
    /* The host's counter of cycles, which TCG follows, has no known rate. */
    then.ticks +=
        (double)(now_ticks - start_ticks) / (now_ns - start_ns) * elapsed_ns;
    then.ns += elapsed_ns;

    seqlock_write_lock(&timers_state.vm_clock_seqlock,
                       &timers_state.vm_clock_lock);
    timers_state.cpu_ticks_prev = then.ticks;
    timers_state.cpu_clock_offset =
        then.ns - (timers_state.cpu_ticks_enabled ? now_ns : 0);
    timers_state.cpu_ticks_offset =
        then.ticks - (timers_state.cpu_ticks_enabled ? now_ticks : 0);
    seqlock_write_unlock(&timers_state.vm_clock_seqlock,
                         &timers_state.vm_clock_lock);
    spec_catch_up_cancel();
    qemu_clock_notify(QEMU_CLOCK_VIRTUAL);
}
