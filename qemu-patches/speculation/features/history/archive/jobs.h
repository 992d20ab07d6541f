/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The thread that keeps, forgets, rewinds and forks, one job after the other.
 * It has no BQL.  For each step that touches the VM it calls job_on_main().
 */
#ifndef SPECULATION_FEATURES_HISTORY_ARCHIVE_JOBS_H
#define SPECULATION_FEATURES_HISTORY_ARCHIVE_JOBS_H

#include "qapi/qapi-types-speculation-history.h"

/* Frees @opaque, whatever happens.  It may fill in the names in @result. */
typedef bool JobRun(void *opaque, SpeculationJobState *result, Error **errp);

/* Fails if too many jobs wait.  Ask before making what a job must free. */
bool jobs_check_room(Error **errp);

/* Takes @action, which completes "Cannot ..." for its errors.  Any thread. */
SpeculationJob *job_submit(JobRun *run, void *opaque, char *action);

/* The same for one that nobody awaits. */
void job_submit_quietly(JobRun *run, void *opaque);

typedef bool JobStep(void *opaque, Error **errp);

/* Runs @step in the main loop itself, where it may pause the VM. */
bool job_on_main(JobStep *step, void *opaque, Error **errp);

/* The same, until the step has set *@done. */
bool job_repeat_on_main(JobStep *step, void *opaque, bool *done, Error **errp);

/* For long work without such steps.  Fails once QEMU exits. */
bool job_may_go_on(Error **errp);

/* While it is not -1, QEMU's exit shuts this socket down. */
void job_set_socket(int socket);

/* QEMU exits.  Fails all steps from now on, and waits for the job's end. */
void jobs_stop(void);

#endif
