/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A look into the running tracker.  These functions exit on an error. */
#ifndef SPECVM_TRACKER_INSPECT_H
#define SPECVM_TRACKER_INSPECT_H

#include <stdbool.h>
#include <sys/types.h>

#include "records.h"

struct view {
    struct specvm_status status;
    const struct tracker_records *records; /* NULL if no tracker runs */
    int tasks_fd;
    unsigned long long skipped_runs; /* of any hook; the design allows none */
};

extern const char *const source_names[SPECVM_SOURCES];

void view_open(struct view *view);

/* Returns NO_DOMAIN if the tracker does not know the process. */
__u32 view_domain_of(const struct view *view, pid_t pid);

unsigned view_task_count(const struct view *view);
unsigned view_domain_count(const struct view *view);

/* What @domain depends on, committed or not. */
struct dependency view_dependency(const struct view *view, __u32 domain);

struct tracker_records *records_map(int map_fd, bool writable);

/* The cause of an enum fallback, and the way out. */
const char *fallback_text(__u32 fallback);

#endif
