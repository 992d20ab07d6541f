/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Sets the clocks of a VM that has never run to those of another. */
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

/* The host's counter of cycles, which TCG's TSC follows, has no known rate. */
static int64_t host_ticks_in(int64_t ns)
{
    int64_t start_ns, start_ticks, end_ns, end_ticks;

    host_read_clocks(&start_ns, &start_ticks);
    g_usleep(1000);
    host_read_clocks(&end_ns, &end_ticks);
    return (double)(end_ticks - start_ticks) / (end_ns - start_ns) * ns;
}

/* While the clocks are stopped, their offsets are their values. */
void spec_clocks_set(GuestTime then, int64_t elapsed_ns)
{
    timers_state.cpu_clock_offset = then.ns + elapsed_ns;
    timers_state.cpu_ticks_offset = timers_state.cpu_ticks_prev =
        then.ticks + host_ticks_in(elapsed_ns);
}
