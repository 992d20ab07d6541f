/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Marks, which only rise, and the steps that explain them.
 *
 * Functions here and in the other parts are global where that spares the
 * verifier from checking them at each call.  It then takes their pointers for
 * possibly NULL, and wants them to return a number.  Calls may nest eight deep
 * and share 512 bytes of stack, which some paths nearly use up.
 */
#ifndef SPECVM_TRACKER_MARKS_H
#define SPECVM_TRACKER_MARKS_H

#include "kernel.h"
#include "records.h"

#define SOURCE(name) (1u << SPECVM_SOURCE_##name)
#define ALL_SOURCES ((1u << SPECVM_SOURCES) - 1)
#define ROLLBACK_SOURCES (SOURCE(EXPLICIT) | SOURCE(REPLICA))

#define for_each_source(source) \
    _Pragma("unroll") for (int source = 0; source < SPECVM_SOURCES; source++)

#define MAX_RETRIES 32

struct specvm_tracker_state state SEC(".data.specvm");
struct tracker_records records;

static __always_inline __u64 latest_mark(int source)
{
    return READ_ONCE(state.page.latest.of[source]);
}

static __always_inline bool mark_is_open(int source, __u64 mark)
{
    return mark > READ_ONCE(state.page.committed.of[source]);
}

/* Makes all output depend on the whole VM's marks, until the next start. */
static __always_inline void fall_back(enum fallback reason)
{
    for_each_source(source) {
        READ_ONCE(state.floor.of[source]) = SPECVM_MARK_ALL;
    }
    __sync_val_compare_and_swap(&records.fallback, FALLBACK_NONE, reason);
}

__noinline int mark_raise(__u64 *mark, __u64 to)
{
    if (!mark) {
        return 0;
    }
#pragma nounroll
    for (int try = 0; try < MAX_RETRIES; try ++) {
        __u64 old = READ_ONCE(*mark);

        if (old >= to || __sync_val_compare_and_swap(mark, old, to) == old) {
            return 0;
        }
    }
    fall_back(FALLBACK_CONTENTION);
    return 0;
}

/* For a dependency that other CPUs may raise too. */
static __always_inline void dependency_raise(struct dependency *shared,
                                             const struct dependency *to)
{
    for_each_source(source) {
        if (to->marks.of[source] > READ_ONCE(shared->marks.of[source])) {
            shared->steps[source] = to->steps[source];
            mark_raise(&shared->marks.of[source], to->marks.of[source]);
        }
    }
}

/* For a dependency on the caller's stack. */
__noinline int dependency_add(struct dependency *sum,
                              const struct dependency *more)
{
    if (!sum || !more) {
        return 0;
    }
    for_each_source(source) {
        __u64 mark = READ_ONCE(more->marks.of[source]);

        if (mark > sum->marks.of[source]) {
            sum->marks.of[source] = mark;
            sum->steps[source] = more->steps[source];
        }
    }
    return 0;
}

__noinline int dependency_add_latest(struct dependency *sum, __u32 sources)
{
    if (!sum) {
        return 0;
    }
    for_each_source(source) {
        __u64 mark = latest_mark(source);

        if (sources & (1u << source) && mark > sum->marks.of[source]) {
            sum->marks.of[source] = mark;
            sum->steps[source] = 0;
        }
    }
    return 0;
}

/* Remembers that the current task came by a mark.  Returns the step's id. */
__noinline __u32 step_record(__u32 previous, __u32 way, __u64 detail)
{
    __u32 id = __sync_fetch_and_add(&records.last_step, 1) + 1;
    struct step *step = &records.steps[id % STEP_COUNT];

    step->id = id;
    step->previous = previous;
    step->pid = bpf_get_current_pid_tgid() >> 32;
    step->way = way;
    step->detail = detail;
    bpf_get_current_comm(step->command, sizeof(step->command));
    return id;
}

/* The sources whose latest marks stand for a change to this file system. */
__noinline __u32 change_sources(__u32 device)
{
#pragma nounroll
    for (__u32 i = 0; i < SPECVM_MAX_MOUNTS; i++) {
        if (i >= READ_ONCE(state.mounts.used)) {
            break;
        }
        if (READ_ONCE(state.mounts.devices[i]) == device) {
            return ROLLBACK_SOURCES | SOURCE(MOUNT);
        }
    }
    return ROLLBACK_SOURCES;
}

#endif
