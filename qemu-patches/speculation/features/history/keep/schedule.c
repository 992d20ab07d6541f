/* SPDX-License-Identifier: GPL-2.0-or-later */
/* speculation-keep-every.  The store has the schedule, so it outlasts QEMU. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-speculation-history.h"
#include "system/runstate.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/disks/table.h"
#include "speculation/features/history/keep/keep.h"
#include "speculation/features/history/keep/schedule.h"
#include "speculation/timeline/explicit.h"

#define MIN_INTERVAL_MS 1000
#define MAX_INTERVAL_MS (366LL * 24 * 3600 * 1000)
#define RETRY_MS 1000

static QEMUTimer timer;
static bool is_keeping;
static char *last_error;

const char *schedule_error(void)
{
    return last_error;
}

static SpeculationSchedule *schedule_get(void)
{
    g_autoptr(Store) store = archive_get();

    return store ? points_get_schedule(store) : NULL;
}

static void schedule_note(const Error *error)
{
    g_free(last_error);
    last_error = error ? g_strdup(error_get_pretty(error)) : NULL;
}

static bool schedule_step_kept(void *error, Error **errp)
{
    g_autoptr(SpeculationSchedule) schedule = schedule_get();

    schedule_note(error);
    is_keeping = false;
    if (schedule && !timer_pending(&timer)) {
        timer_mod(&timer, spec_now_ms() + schedule->interval_ms);
    }
    return true;
}

static bool schedule_keep(void *opaque, SpeculationJobState *result,
                          Error **errp)
{
    ERRP_GUARD();
    Keep *keep = keep_new_of_present(
        &(KeepLabel){ SPECULATION_POINT_KIND_PERIODIC }, errp);
    g_autoptr(Pin) pin = keep ? keep_finish(keep, &result->point, errp) : NULL;

    if (pin) {
        points_retire(pin->store);
    }
    job_on_main(schedule_step_kept, *errp, NULL);
    return pin;
}

/* A paused VM would only push its own past out. */
static void schedule_fire(void *opaque)
{
    g_autoptr(SpeculationSchedule) schedule = schedule_get();
    g_autoptr(Error) error = NULL;

    if (!schedule || is_keeping || !runstate_is_running()) {
        return;
    }
    if (!spec_explicit_can_begin(&error) || !keep_check_decided(&error)) {
        schedule_note(error);
        timer_mod(&timer, spec_now_ms() + RETRY_MS);
        return;
    }
    is_keeping = true;
    timer_mod(&timer, spec_now_ms() + schedule->interval_ms);
    job_submit_quietly(schedule_keep, NULL);
}

static void schedule_follow_run_state(void *opaque, bool running,
                                      RunState state)
{
    g_autoptr(SpeculationSchedule) schedule = schedule_get();

    if (running && schedule && !timer_pending(&timer)) {
        timer_mod(&timer, spec_now_ms() + schedule->interval_ms);
    }
}

static bool schedule_step_set(void *opaque, Error **errp)
{
    SpeculationSchedule *schedule = opaque;
    g_autoptr(Store) store = NULL;

    if (schedule->interval_ms ? !(store = table_prepare_keep(errp))
                              : !table_open(&store, errp)) {
        return false;
    }
    if (store) {
        points_set_schedule(store, schedule);
    }
    schedule_note(NULL);
    timer_del(&timer);
    if (schedule->interval_ms) {
        timer_mod(&timer, spec_now_ms() + schedule->interval_ms);
    }
    return true;
}

/* The first point comes first, so that a schedule which cannot work fails. */
static bool schedule_set(void *opaque, SpeculationJobState *result,
                         Error **errp)
{
    g_autofree SpeculationSchedule *schedule = opaque;
    g_autoptr(Store) store = NULL;
    int ret = 0;

    if ((schedule->interval_ms && !schedule_keep(NULL, result, errp)) ||
        !job_on_main(schedule_step_set, schedule, errp)) {
        return false;
    }
    if ((store = archive_get())) {
        ret = store_flush(store);
        points_retire(store);
    }
    return ret >= 0 || archive_fail(ret, errp);
}

SpeculationJob *qmp_speculation_keep_every(SpeculationSchedule *schedule,
                                           Error **errp)
{
    if (!spec_qmp_check_object(errp) || !jobs_check_room(errp)) {
        return NULL;
    }
    if (schedule->interval_ms && (schedule->interval_ms < MIN_INTERVAL_MS ||
                                  schedule->interval_ms > MAX_INTERVAL_MS)) {
        error_setg(errp, "An interval must be from a second to a year");
    } else if (schedule->has_count &&
               (!schedule->count || schedule->count > MAX_PERIODIC_POINTS)) {
        error_setg(errp, "From 1 to %d periodic points can stay",
                   MAX_PERIODIC_POINTS);
    } else if (schedule->has_age_ms && schedule->interval_ms &&
               schedule->age_ms / schedule->interval_ms > MAX_PERIODIC_POINTS) {
        error_setg(errp,
                   "That makes more than %d periodic points. Give a longer "
                   "interval, or let them stay for less time",
                   MAX_PERIODIC_POINTS);
    } else {
        return job_submit(schedule_set, g_memdup2(schedule, sizeof(*schedule)),
                          g_strdup("keep points at an interval"));
    }
    return NULL;
}

void schedule_init(void)
{
    spec_timer_init(&timer, SCALE_MS, schedule_fire, NULL);
    qemu_add_vm_change_state_handler(schedule_follow_run_state, NULL);
}
