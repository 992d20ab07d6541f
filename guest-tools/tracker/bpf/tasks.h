/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * How marks pass between a task and the things that it uses.
 *
 * A task gives its marks before it acts, and takes a thing's marks after it has
 * acted: a reader may sleep between its hook and the data's arrival.  So a hook
 * only notes the thing, and the end of the system call settles the notes.
 */
#ifndef SPECVM_TRACKER_TASKS_H
#define SPECVM_TRACKER_TASKS_H

#include "mappings.h"

/* All of these last until the end of the current system call. */
#define TASK_OWES_ALL 0x01   /* it may have seen anything */
#define TASK_OWES_FLOOR 0x02 /* and it may have changed anything */
#define TASK_ACTED 0x04 /* a pending thing has a role other than ROLE_TAKE */
#define TASK_ASYNC 0x08 /* what it starts ends at an unknown time */
#define TASK_SENDS_FILE 0x10
#define TASK_RELAYS 0x20
#define TASK_ADOPTED 0x40 /* the call began before the tracker did */

enum role {
    ROLE_TAKE,
    ROLE_CHANGE,
    ROLE_RELAY,
    ROLE_WATCH,
    ROLE_SHARE,
};

#define USE_TAKE 0x1
#define USE_GIVE 0x2
#define USE_ALTER \
    0x4 /* on a thing that is not understood, it may do anything */

/* A channel goes both ways: a writer notices that someone has read. */
#define USE_READ (USE_TAKE | USE_GIVE)
#define USE_WRITE (USE_READ | USE_ALTER)

/* By the address of the task_struct.  Task storage can fail to be read. */
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, DEFAULT_MAX_TASKS);
    __type(key, __u64);
    __type(value, struct task_state);
} tasks SEC(".maps");

/* Stands for every kernel thread.  Nothing writes to it. */
struct task_state kernel_task = {
    .domain = KERNEL_DOMAIN,
    .flags = TASK_ASYNC,
};

static __always_inline struct task_state *task_find(__u64 address)
{
    struct task_state *task = bpf_map_lookup_elem(&tasks, &address);

    if (!task && READ_ONCE(records.has_started)) {
        fall_back(FALLBACK_UNKNOWN_TASK);
    }
    return task;
}

static __always_inline bool is_kernel_thread(__u32 flags)
{
    return flags & (PF_KTHREAD | PF_IO_WORKER | PF_USER_WORKER);
}

static __always_inline struct task_state *task_current(void)
{
    struct task_struct *current = bpf_get_current_task_btf();

    return is_kernel_thread(current->flags) ? &kernel_task
                                            : task_find((__u64)current);
}

/* Returns whether the thing has been added. */
static __always_inline bool task_note(struct task_state *task,
                                      const struct thing *thing, enum role role)
{
    __u64 count = task->pending_count, last = count - 1;

    barrier_var(last);
    if (last < MAX_PENDING && task->pending[last].key == thing->key &&
        task->pending[last].way == thing->way &&
        task->pending[last].role == role &&
        task->pending[last].flags == thing->flags) {
        return false;
    }
    barrier_var(count);
    if (count >= (role == ROLE_TAKE ? MAX_TAKES : MAX_PENDING)) {
        task->flags |= role == ROLE_TAKE ? TASK_OWES_ALL : TASK_OWES_FLOOR;
        if (role == ROLE_WATCH || role == ROLE_SHARE) {
            fall_back(FALLBACK_FILES);
        }
        return false;
    }
    task->pending[count] = *thing;
    task->pending[count].role = role;
    task->pending_count = count + 1;
    if (role != ROLE_TAKE) {
        task->flags |= TASK_ACTED;
    }
    return true;
}

/* Makes @domain depend on what @thing carries now. */
__noinline int thing_take(__u32 domain, const struct thing *thing)
{
    struct dependency news = {};
    bool any = false;

    if (!thing || thing->way == WAY_NONE) {
        return 0;
    }
    if (!carries_marks(thing) || thing->flags & THING_FAILED) {
        dependency_add_latest(&news, ALL_SOURCES);
        any = true;
    } else {
        /* In this order, because marks move from a mapping to the slots. */
        if (is_in_file_system(thing) && mapping_read(thing->key, &news)) {
            any = true;
        }
        if (object_read(thing->key, thing->device, &news)) {
            any = true;
        }
    }
    if (any) {
        domain_learn(domain, &news, thing->way, thing->detail);
    }
    return 0;
}

/* Takes from what the call has used so far, which may shape the rest. */
__noinline int task_catch_up(struct task_state *task)
{
    if (!task) {
        return 0;
    }
#pragma nounroll
    for (int i = 0; i < MAX_PENDING; i++) {
        if (i >= task->pending_count) {
            break;
        }
        if (task->pending[i].role == ROLE_TAKE) {
            thing_take(task->domain, &task->pending[i]);
        }
    }
    if (task->flags & TASK_OWES_ALL) {
        domain_learn_latest(task->domain, ALL_SOURCES, WAY_SYSCALL, -1);
    }
    return 0;
}

/* Fills in the open marks that the task depends on; false if there are none. */
static __always_inline bool task_read(struct task_state *task,
                                      struct dependency *needs)
{
    if (task->pending_count) {
        task_catch_up(task);
    }
    return domain_read(task->domain, needs);
}

/* Before the task uses @thing, in the ways that @use has USE_ bits for. */
__noinline int task_use(struct task_state *task, const struct thing *thing,
                        __u32 use)
{
    struct dependency needs = {};

    if (!task || !thing || thing->way == WAY_NONE) {
        return 0;
    }
    if (use & USE_GIVE && task_read(task, &needs)) {
        if (carries_marks(thing)) {
            object_raise(thing->key, &needs);
        } else if (use & USE_ALTER && thing->way != WAY_DEVICE) {
            /* What goes into a device comes out of one, untrusted. */
            domain_learn(FLOOR_DOMAIN, &needs, thing->way, thing->detail);
        }
    }
    if (use & USE_TAKE && !(task->flags & TASK_ASYNC)) {
        task_note(task, thing, ROLE_TAKE);
    }
    return 0;
}

__noinline int change_publish(__u32 domain, const struct thing *file)
{
    struct dependency needs = {};

    if (file && domain_read(domain, &needs)) {
        object_raise(file->key, &needs);
        if (file->flags & THING_CONTENT) {
            mapping_tell(file, &needs);
        }
    }
    return 0;
}

/* Before the task changes a file or a directory. */
__noinline int task_change(struct task_state *task, const struct thing *file)
{
    if (!task || !file) {
        return 0;
    }
    if (task->pending_count) {
        task_catch_up(task);
    }
    if (!(task->flags & TASK_ASYNC)) {
        if (task_note(task, file, ROLE_CHANGE)) {
            object_count(file->key, COUNT_CHANGING, 1);
        }
    } else if (!(file->flags & THING_VOLATILE)) {
        file_flag(file->key, NOTE_OPAQUE);
    }

    /* Mappings and borrowed pages show the bytes before the call has ended. */
    if (file->flags & THING_MAPPED || object_has(file->key, COUNT_NOTED)) {
        domain_learn_latest(task->domain, change_sources(file->device),
                            WAY_CHANGE, file->detail);
    }
    return change_publish(task->domain, file);
}

/* Before the task lets data into @thing whose marks it cannot know yet. */
static __always_inline void task_relay(struct task_state *task,
                                       const struct thing *thing)
{
    if (carries_marks(thing) && task_note(task, thing, ROLE_RELAY)) {
        object_count(thing->key, COUNT_RELAYING, 1);
    }
}

/* Before a call that may change whatever others can see. */
static __always_inline void task_alter_all(struct task_state *task, long call)
{
    domain_tell(task->domain, FLOOR_DOMAIN, WAY_SYSCALL, call);
    task->flags |= TASK_OWES_FLOOR;
}

__noinline int thing_finish(__u32 domain, const struct thing *thing)
{
    if (!thing) {
        return 0;
    }
    switch (thing->role) {
    case ROLE_CHANGE:
        domain_learn_latest(domain, change_sources(thing->device), WAY_CHANGE,
                            thing->detail);
        change_publish(domain, thing);
        object_count(thing->key, COUNT_CHANGING, -1);
        if (thing->flags & THING_FLUSHES) {
            domain_learn_latest(domain, SOURCE(DISK), WAY_FLUSH, 0);
        }
        break;
    case ROLE_RELAY:
        change_publish(domain, thing);
        object_count(thing->key, COUNT_RELAYING, -1);
        break;
    case ROLE_WATCH:
        mapping_add_watcher(domain, thing->key);
        break;
    case ROLE_SHARE:
        mapping_add_writer(domain, thing);
        break;
    }
    return 0;
}

__noinline int task_finish_acts(struct task_state *task)
{
    if (!task) {
        return 0;
    }
#pragma nounroll
    for (int i = 0; i < MAX_PENDING; i++) {
        if (i >= task->pending_count) {
            break;
        }
        if (task->pending[i].role != ROLE_TAKE) {
            thing_finish(task->domain, &task->pending[i]);
        }
    }
    return 0;
}

/* At the end of system call @call. */
static __always_inline void task_settle(struct task_state *task, long call)
{
    __u32 flags = task->flags;

    if (!flags) {
        if (task->pending_count == 1) {
            thing_take(task->domain, &task->pending[0]);
        } else if (task->pending_count) {
            task_catch_up(task);
        }
        task->pending_count = 0;
        return;
    }

    if (flags & (TASK_OWES_ALL | TASK_OWES_FLOOR | TASK_ADOPTED)) {
        domain_learn_latest(task->domain, ALL_SOURCES,
                            flags & TASK_ADOPTED ? WAY_ADOPTED : WAY_SYSCALL,
                            call);
    }
    task_catch_up(task);
    if (flags & TASK_ACTED) {
        task_finish_acts(task);

        /* A new mapping shows what was written until it was on record. */
        task_catch_up(task);
    }
    if (flags & TASK_OWES_FLOOR) {
        domain_learn_latest(FLOOR_DOMAIN, ALL_SOURCES, WAY_SYSCALL, call);
    }
    task->pending_count = 0;
    task->flags = 0;
}

#endif
