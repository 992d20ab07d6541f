/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Nothing is pinned.  The driver names one map, and the tracker's programs are
 * those that use it.
 */

#include "inspect.h"

#include <bpf/bpf.h>
#include <err.h>
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device.h"

#define MAX_MAPS 64
#define OTHER_VERSION                          \
    "the running tracker is another version. " \
    "Run 'specvm-guest stop', then 'specvm-guest start'."

const char *const source_names[SPECVM_SOURCES] = {
    [SPECVM_SOURCE_EXPLICIT] = "explicit",
    [SPECVM_SOURCE_DISK] = "disk",
    [SPECVM_SOURCE_REPLICA] = "replica",
    [SPECVM_SOURCE_MOUNT] = "mount",
};

const char *fallback_text(__u32 fallback)
{
    switch (fallback) {
    case FALLBACK_TASKS:
        return "there were more tasks than the tracker has room for. "
               "Start it anew when there are fewer, or with --max-tasks.";
    case FALLBACK_FILES:
        return "more files were mapped or sent than the tracker has room for. "
               "Start it anew.";
    case FALLBACK_SHARING:
        return "processes shared memory in a way that the tracker cannot "
               "follow. Start it anew once they have ended.";
    case FALLBACK_IO_URING:
        return "io_uring was used in a way that this kernel does not show. "
               "Start the tracker anew once that process has ended.";
    default:
        return "the tracker may have missed an event. Start it anew.";
    }
}

struct tracker_records *records_map(int map_fd, bool writable)
{
    void *records = mmap(NULL, sizeof(struct tracker_records),
                         writable ? PROT_READ | PROT_WRITE : PROT_READ,
                         MAP_SHARED, map_fd, 0);

    if (records == MAP_FAILED) {
        err(EXIT_FAILURE, "cannot map the tracker's records");
    }
    return records;
}

static void consider_map(struct view *view, __u32 id)
{
    struct bpf_map_info info = {};
    __u32 size = sizeof(info);
    int map = bpf_map_get_fd_by_id(id);

    if (map < 0 || bpf_obj_get_info_by_fd(map, &info, &size)) {
        err(EXIT_FAILURE, "cannot open the tracker's maps");
    }
    if (view->tasks_fd < 0 && strcmp(info.name, "tasks") == 0) {
        view->tasks_fd = map;
        return;
    }
    if (!view->records && strcmp(info.name, "specvm.bss") == 0 &&
        info.value_size == sizeof(struct tracker_records)) {
        view->records = records_map(map, false);
    }
    close(map);
}

static void consider_program(struct view *view, int program)
{
    __u32 maps[MAX_MAPS] = {};
    struct bpf_prog_info info = {
        .nr_map_ids = MAX_MAPS,
        .map_ids = (uintptr_t)maps,
    };
    __u32 size = sizeof(info);
    bool is_ours = false;

    if (bpf_obj_get_info_by_fd(program, &info, &size)) {
        return;
    }
    for (int i = 0; i < MAX_MAPS; i++) {
        is_ours |= maps[i] == view->status.state_map_id;
    }
    if (!is_ours) {
        return;
    }
    view->skipped_runs += info.recursion_misses;
    for (int i = 0; i < MAX_MAPS && maps[i]; i++) {
        if (!view->records || view->tasks_fd < 0) {
            consider_map(view, maps[i]);
        }
    }
}

void view_open(struct view *view)
{
    __u32 id = 0;

    *view = (struct view){ .tasks_fd = -1 };
    close(device_open(&view->status));
    if (!(view->status.flags & SPECVM_STATUS_TRACKING)) {
        return;
    }
    while (bpf_prog_get_next_id(id, &id) == 0) {
        int program = bpf_prog_get_fd_by_id(id);

        if (program >= 0) {
            consider_program(view, program);
            close(program);
        }
    }
    if (errno == EPERM) {
        errx(EXIT_FAILURE, "cannot read the tracker's maps. Run this as root.");
    }
    if (!view->records || view->tasks_fd < 0 ||
        view->records->layout != RECORDS_LAYOUT) {
        errx(EXIT_FAILURE, OTHER_VERSION);
    }
}

/* Moves @key on to the next task, from 0.  Returns false after the last. */
static bool next_task(const struct view *view, __u64 *key)
{
    return bpf_map_get_next_key(view->tasks_fd, *key ? key : NULL, key) == 0;
}

__u32 view_domain_of(const struct view *view, pid_t pid)
{
    struct task_state task;

    for (__u64 key = 0; next_task(view, &key);) {
        if (bpf_map_lookup_elem(view->tasks_fd, &key, &task) == 0 &&
            task.pid == (__u32)pid) {
            return task.domain;
        }
    }
    return NO_DOMAIN;
}

unsigned view_task_count(const struct view *view)
{
    unsigned count = 0;

    for (__u64 key = 0; next_task(view, &key);) {
        count++;
    }
    return count;
}

unsigned view_domain_count(const struct view *view)
{
    unsigned count = 0;

    for (int id = FIRST_FREE_DOMAIN; id < DOMAIN_COUNT; id++) {
        count += view->records->domains[id].users != 0;
    }
    return count;
}

struct dependency view_dependency(const struct view *view, __u32 id)
{
    struct dependency sum = {};

    for (int depth = 0; id && depth < MAX_DOMAIN_DEPTH; depth++) {
        const struct domain *domain =
            &view->records->domains[id % DOMAIN_COUNT];

        for (int source = 0; source < SPECVM_SOURCES; source++) {
            if (domain->needs.marks.of[source] > sum.marks.of[source]) {
                sum.marks.of[source] = domain->needs.marks.of[source];
                sum.steps[source] = domain->needs.steps[source];
            }
        }
        id = domain->parent;
    }
    return sum;
}
