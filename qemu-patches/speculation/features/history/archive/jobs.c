/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The queue of jobs, their thread, and speculation-await. */
#include "qemu/osdep.h"
#include "block/aio-wait.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-speculation-history.h"
#include "qapi/qapi-visit-speculation-history.h"
#include "qemu/coroutine.h"
#include "qemu/main-loop.h"
#include "speculation/features/history/archive/jobs.h"

#define MAX_WAITING_JOBS 64
#define REMEMBERED_JOBS 256
/* Other commands wait meanwhile. */
#define AWAIT_NS (50 * SCALE_MS)
#define FIRST_GAP_US 50
#define LONGEST_GAP_US 5000

typedef struct Job {
    uint64_t id; /* 0 if nobody awaits it */
    JobRun *run;
    void *opaque;
    char *action;
    SpeculationJobState *state;
    Error *error;
} Job;

typedef struct Step {
    JobStep *run;
    void *opaque;
    Error **errp;
    bool is_done, ok;
} Step;

static GMutex lock;
static GCond changed;
static GQueue waiting;
static Job *remembered[REMEMBERED_JOBS];
static uint64_t last_id;
static Step *step;
static bool has_thread, is_busy, is_stopping;
static int blocking_socket = -1;

static QemuCoSleep awaiting; /* main loop only */

static void job_free(Job *job)
{
    qapi_free_SpeculationJobState(job->state);
    error_free(job->error);
    g_free(job->action);
    g_free(job);
}

static void jobs_wake_monitor(void *opaque)
{
    qemu_co_sleep_wake(&awaiting);
}

static void job_run(Job *job)
{
    SpeculationJobState *state = g_new0(SpeculationJobState, 1);
    Error *error = NULL;

    job->run(job->opaque, state, &error);
    state->done = true;

    g_mutex_lock(&lock);
    job->state = state;
    job->error = error;
    if (!job->id) {
        job_free(job);
    }
    qatomic_set(&is_busy, waiting.length);
    g_mutex_unlock(&lock);
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), jobs_wake_monitor,
                            NULL);
    aio_wait_kick();
}

static void *jobs_thread(void *opaque)
{
    for (;;) {
        Job *job;

        g_mutex_lock(&lock);
        while (!(job = g_queue_pop_head(&waiting))) {
            g_cond_wait(&changed, &lock);
        }
        g_mutex_unlock(&lock);
        job_run(job);
    }
    return NULL;
}

bool jobs_check_room(Error **errp)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

    if (waiting.length >= MAX_WAITING_JOBS) {
        error_setg(errp, "%d jobs on restore points are waiting. Await them",
                   MAX_WAITING_JOBS);
    }
    return waiting.length < MAX_WAITING_JOBS;
}

static uint64_t job_add(JobRun *run, void *opaque, char *action)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);
    Job *job = g_new(Job, 1);
    QemuThread thread;

    *job = (Job){ action ? ++last_id : 0, run, opaque, action };
    if (job->id) {
        g_clear_pointer(&remembered[job->id % REMEMBERED_JOBS], job_free);
        remembered[job->id % REMEMBERED_JOBS] = job;
    }
    g_queue_push_tail(&waiting, job);
    qatomic_set(&is_busy, true);
    g_cond_broadcast(&changed);
    if (!has_thread) {
        has_thread = true;
        qemu_thread_create(&thread, "spec-history", jobs_thread, NULL,
                           QEMU_THREAD_DETACHED);
    }
    return job->id;
}

SpeculationJob *job_submit(JobRun *run, void *opaque, char *action)
{
    SpeculationJob *result = g_new(SpeculationJob, 1);

    result->job = job_add(run, opaque, action);
    return result;
}

void job_submit_quietly(JobRun *run, void *opaque)
{
    job_add(run, opaque, NULL);
}

static SpeculationJobState *job_look(uint64_t id, Error **errp)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);
    Job *job = remembered[id % REMEMBERED_JOBS];

    if (!job || job->id != id) {
        error_setg(errp, "Job %" PRIu64 " is unknown, or too long ago", id);
        return NULL;
    }
    if (job->error) {
        error_setg(errp, "Cannot %s: %s", job->action,
                   error_get_pretty(job->error));
        return NULL;
    }
    return job->state ? QAPI_CLONE(SpeculationJobState, job->state)
                      : g_new0(SpeculationJobState, 1);
}

SpeculationJobState *coroutine_fn qmp_speculation_await(uint64_t job,
                                                        Error **errp)
{
    g_autoptr(SpeculationJobState) state = job_look(job, errp);

    if (!state || state->done) {
        return g_steal_pointer(&state);
    }
    qemu_co_sleep_ns_wakeable(&awaiting, QEMU_CLOCK_REALTIME, AWAIT_NS);
    return job_look(job, errp);
}

/* Steps */

static void job_run_step(void *opaque)
{
    Step *taken;
    bool ok;

    g_mutex_lock(&lock);
    taken = g_steal_pointer(&step);
    g_mutex_unlock(&lock);
    if (!taken) {
        return;
    }
    ok = taken->run(taken->opaque, taken->errp);

    g_mutex_lock(&lock);
    taken->ok = ok;
    taken->is_done = true;
    g_cond_broadcast(&changed);
    g_mutex_unlock(&lock);
}

bool job_may_go_on(Error **errp)
{
    bool may = !qatomic_read(&is_stopping);

    if (!may) {
        error_setg(errp, "QEMU is exiting");
    }
    return may;
}

bool job_on_main(JobStep *run, void *opaque, Error **errp)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);
    Step own = { run, opaque, errp };

    step = &own;
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), job_run_step, NULL);
    while (!own.is_done && !is_stopping) {
        g_cond_wait(&changed, &lock);
    }
    step = NULL;
    return own.is_done ? own.ok : job_may_go_on(errp);
}

bool job_repeat_on_main(JobStep *run, void *opaque, bool *done, Error **errp)
{
    int64_t began_us = g_get_monotonic_time();

    *done = false;
    while (job_on_main(run, opaque, errp)) {
        if (*done) {
            return true;
        }
        g_usleep(MIN(FIRST_GAP_US + (g_get_monotonic_time() - began_us) / 16,
                     LONGEST_GAP_US));
    }
    return false;
}

void job_set_socket(int socket)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

    blocking_socket = socket;
    if (is_stopping && socket >= 0) {
        shutdown(socket, SHUT_RDWR);
    }
}

void jobs_stop(void)
{
    g_mutex_lock(&lock);
    qatomic_set(&is_stopping, true);
    if (blocking_socket >= 0) {
        shutdown(blocking_socket, SHUT_RDWR);
    }
    g_cond_broadcast(&changed);
    g_mutex_unlock(&lock);
    AIO_WAIT_WHILE_UNLOCKED(NULL, qatomic_read(&is_busy));
}
