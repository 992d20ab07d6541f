/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The host's clock, and the stepped one that replaces it under qtest.
 *
 * qtest's own clock will not do: it is the guest's, so its timers neither run
 * in a stopped VM nor may pause the vCPUs.
 */
#include "qemu/osdep.h"
#include "qemu/config-file.h"
#include "qemu/cutils.h"
#include "qemu/main-loop.h"
#include "qemu/option.h"
#include "system/qtest.h"
#include "speculation/base/clock.h"

static bool is_stepped;
/* Not 0, which often stands for "never". */
static int64_t stepped_ns = 3600 * NANOSECONDS_PER_SECOND;
/* QEMU sorts these timers, but does not run them. */
static QEMUTimerListGroup stepped_timers;
/* Set to 0, so that its successor is the earliest of the others. */
static QEMUTimer list_head;

int64_t spec_now_ns(void)
{
    return is_stepped ? qatomic_read_i64(&stepped_ns) : get_clock();
}

static QEMUTimer *clock_due_timer(int64_t ns)
{
    QEMUTimer *timer = list_head.next;

    return timer && timer->expire_time <= ns ? timer : NULL;
}

/* Each timer runs at its own time. */
static void clock_advance(int64_t end_ns)
{
    QEMUTimer *timer;

    while ((timer = clock_due_timer(end_ns))) {
        qatomic_set_i64(&stepped_ns, MAX(stepped_ns, timer->expire_time));
        timer_del(timer);
        timer->cb(timer->opaque);
    }
    qatomic_set_i64(&stepped_ns, end_ns);
}

static bool clock_command(CharBackend *chr, gchar **words)
{
    int64_t ns;

    if (strcmp(words[0], "speculation_clock_step")) {
        return false;
    }
    if (qemu_strtoi64(words[1], NULL, 0, &ns) || ns < 0 ||
        ns >= INT64_MAX - stepped_ns) {
        qtest_sendf(chr, "FAIL the step must be a number of nanoseconds\n");
    } else {
        clock_advance(stepped_ns + ns);
        qtest_sendf(chr, "OK\n");
    }
    return true;
}

/* A timer that is set to the present needs no step. */
static void clock_poll(Notifier *notifier, void *data)
{
    MainLoopPoll *poll = data;

    if (poll->state != MAIN_LOOP_POLL_FILL) {
        clock_advance(stepped_ns);
    } else if (clock_due_timer(stepped_ns)) {
        poll->timeout = 0;
    }
}

void spec_clock_init(void)
{
    static Notifier poll_notifier = { .notify = clock_poll };
    /* The accelerator does not exist yet, so qtest_enabled() cannot tell. */
    QemuOpts *accel = qemu_opts_find(qemu_find_opts("accel"), NULL);

    is_stepped = !g_strcmp0(qemu_opt_get(accel, "accel"), "qtest");
    if (!is_stepped) {
        return;
    }
    timerlistgroup_init(&stepped_timers, NULL, NULL);
    timer_init_full(&list_head, &stepped_timers, QEMU_CLOCK_REALTIME, SCALE_NS,
                    0, NULL, NULL);
    timer_mod(&list_head, 0);
    main_loop_poll_add_notifier(&poll_notifier);
    qtest_set_command_cb(clock_command);
}

void spec_timer_init(QEMUTimer *timer, int scale, QEMUTimerCB *cb, void *opaque)
{
    timer_init_full(timer, is_stepped ? &stepped_timers : NULL,
                    QEMU_CLOCK_REALTIME, scale, 0, cb, opaque);
}
