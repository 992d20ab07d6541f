/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The hooks for fork, exec, exit and signals, and the adoption of tasks. */
#ifndef SPECVM_TRACKER_PROCESSES_H
#define SPECVM_TRACKER_PROCESSES_H

#include <asm/signal.h>
#include <asm/siginfo.h>

#include "files.h"

#define CLONE_SHARING (CLONE_VM | CLONE_FILES | CLONE_FS)

/* What a signal has in place of its siginfo */
#define SEND_SIG_NOINFO 0
#define SEND_SIG_PRIV 1

#define SIGNAL(name) (1ull << SIG##name)
#define TIMER_SIGNALS (SIGNAL(ALRM) | SIGNAL(VTALRM) | SIGNAL(PROF))
#define FAULT_SIGNALS \
    (SIGNAL(SEGV) | SIGNAL(ILL) | SIGNAL(FPE) | SIGNAL(TRAP) | SIGNAL(SYS))
#define JOB_SIGNALS \
    (SIGNAL(STOP) | SIGNAL(TSTP) | SIGNAL(TTIN) | SIGNAL(TTOU) | SIGNAL(CONT))

/* Stands for what wait and getppid can tell without a signal having come. */
static __always_inline void describe_relatives(struct thing *thing)
{
    thing_set(thing, WAY_RELATIVES, 0);
}

/* Returns the task's domain.  Takes over the caller's reference to @domain. */
__noinline __u32 task_add(__u64 address, __u32 domain, __u32 flags, __u32 pid)
{
    static const struct task_state empty;
    struct task_state *task = find_or_insert(&tasks, &address, &empty);

    if (!task) {
        domain_put(domain);
        fall_back(FALLBACK_TASKS);
        return FLOOR_DOMAIN;
    }
    if (__sync_val_compare_and_swap(&task->domain, NO_DOMAIN, domain)) {
        domain_put(domain);
        return task->domain;
    }
    task->flags = flags;
    task->pid = pid;
    return domain;
}

static __always_inline void task_remove(__u64 address)
{
    struct task_state *task = bpf_map_lookup_elem(&tasks, &address);
    __u32 domain;

    if (task) {
        domain = task->domain;
        if (bpf_map_delete_elem(&tasks, &address) == 0) {
            domain_put(domain);
        }
    }
}

/* Without a @domain, it gets a new one. */
__noinline __u32 task_adopt_into(__u64 address, __u32 domain)
{
    struct task_state *known = bpf_map_lookup_elem(&tasks, &address);
    struct task_struct *task = (struct task_struct *)address;
    __u32 flags = TASK_ADOPTED;

    if (known && known->domain) {
        return known->domain;
    }

    /* One that sleeps lightly is not in the middle of changing a file. */
    if (!(FETCH(task, __state) & TASK_INTERRUPTIBLE)) {
        flags |= TASK_OWES_FLOOR;
    }
    return task_add(address, domain ? domain_get(domain) : domain_new(), flags,
                    FETCH(task, tgid));
}

/* Returns the task's domain. */
__noinline __u32 task_adopt(__u64 address)
{
    struct task_struct *task = (struct task_struct *)address;
    struct task_struct *leader = FETCH(task, group_leader);
    struct task_struct *parent = FETCH(leader, real_parent);
    struct mm_struct *memory = FETCH(task, mm);
    __u32 domain = NO_DOMAIN;

    if (memory && memory == FETCH(parent, mm)) {
        domain = task_adopt_into((__u64)FETCH(parent, group_leader), NO_DOMAIN);
    }
    domain = task_adopt_into((__u64)leader, domain);
    return task_adopt_into(address, domain);
}

SEC("lsm/task_alloc")
int BPF_PROG(on_fork, struct task_struct *child, unsigned long flags)
{
    struct task_state *parent = task_current();
    __u64 address = address_of(child);
    struct dependency needs;
    __u32 from, domain;

    from = parent ? parent->domain : NO_DOMAIN;
    if (!from) {
        from = task_adopt(bpf_get_current_task());
    }
    if (flags & CLONE_SHARING || !domain_is_counted(from) ||
        domain_at(from)->shares_memory) {
        domain = domain_get(from);
    } else {
        domain = domain_new();
        needs = domain_at(from)->needs;
        domain_learn(domain, &needs, WAY_FORK, 0);
    }
    task_remove(address); /* in case its last owner's removal failed */
    task_add(address, domain, 0, 0);
    return 0;
}

SEC("lsm/task_free")
int BPF_PROG(on_task_free, struct task_struct *task)
{
    task_remove(address_of(task));
    return 0;
}

/* Descriptors with FD_CLOEXEC are about to be closed. */
SEC("lsm/bprm_check_security")
int BPF_PROG(on_exec_begin)
{
    task_close_all(task_current());
    return 0;
}

/* The old memory is gone, and with it all sharing. */
SEC("lsm/bprm_committed_creds")
int BPF_PROG(on_exec)
{
    struct task_state *task = task_current();
    struct dependency needs = {};
    __u32 old;

    if (!task || task == &kernel_task) {
        return 0;
    }
    task_catch_up(task);
    if (!(task->flags & TASK_ACTED)) {
        task->pending_count = 0;
    }

    /* First the switch, which task_tell() looks for after it has raised. */
    old = __sync_lock_test_and_set(&task->domain, domain_new());
    if (domain_read(old, &needs)) {
        domain_raise(task->domain, &needs);
    }
    domain_put(old);
    task->pid = bpf_get_current_pid_tgid() >> 32;
    return 0;
}

/* Passes what @from depends on to another task. */
__noinline int task_tell(__u32 from, __u64 address, __u32 way, __u64 detail)
{
    struct task_state *task = bpf_map_lookup_elem(&tasks, &address);
    __u32 domain;

    if (!task) {
        return 0; /* a kernel thread, or one that falls back when it acts */
    }
    domain = READ_ONCE(task->domain);
    domain_tell(from, domain, way, detail);
    if (READ_ONCE(task->domain) != domain) {
        domain_tell(from, READ_ONCE(task->domain), way, detail);
    }
    return 0;
}

/* Comes before the task's files are closed and its parent is told. */
SEC("tp_btf/sched_process_exit")
int BPF_PROG(on_exit)
{
    struct task_struct *current = bpf_get_current_task_btf();
    struct task_state *task = task_current();
    struct thing relatives;

    if (!task || task == &kernel_task) {
        return 0;
    }
    task_settle(task, -1);
    if (address_of(current->children.next) != address_of(&current->children)) {
        describe_relatives(&relatives);
        task_use(task, &relatives, USE_GIVE);
    }
    if (current->signal->live.counter == 0) {
        task_close_all(task);
        task_tell(task->domain, address_of(current->real_parent), WAY_EXIT, 0);
        task_tell(task->domain, address_of(current->parent), WAY_EXIT, 0);
    }
    return 0;
}

/*
 * Runs under the receiver's signal lock, so before it can see the signal.  In
 * an interrupt, the current task has nothing to do with it.
 */
SEC("raw_tp/signal_generate")
int BPF_PROG(on_signal, int number, __u64 info, __u64 receiver)
{
    __u64 signal = number < 64 ? 1ull << number : 0;
    struct task_state *sender;
    struct thing relatives;
    int code = SI_USER;

    if (info == SEND_SIG_PRIV) {
        code = SI_KERNEL;
    } else if (info != SEND_SIG_NOINFO) {
        code = FETCH((struct kernel_siginfo *)info, si_code);
    }
    if (code == SI_TIMER || (code == SI_KERNEL && signal & TIMER_SIGNALS) ||
        (signal & FAULT_SIGNALS && receiver == bpf_get_current_task())) {
        return 0;
    }
    if (code != SI_USER && code != SI_QUEUE && code != SI_TKILL &&
        !(number == SIGCHLD && code >= CLD_EXITED && code <= CLD_CONTINUED)) {
        task_tell(KERNEL_DOMAIN, receiver, WAY_KERNEL_SIGNAL, number);
        sender = &kernel_task;
    } else {
        sender = task_current();
        if (!sender) {
            return 0;
        }
        task_tell(sender->domain, receiver,
                  number == SIGCHLD && code > 0 ? WAY_EXIT : WAY_SIGNAL,
                  number);
    }
    if (signal & JOB_SIGNALS) {
        describe_relatives(&relatives);
        task_use(sender, &relatives, USE_GIVE);
    }
    return 0;
}

/* The loader runs the rest, with the hooks in place and before hints start. */

SEC("iter/task")
int adopt_tasks(struct bpf_iter__task *context)
{
    struct task_struct *task = context->task;

    if (task && !(task->flags & PF_KTHREAD)) {
        task_adopt(address_of(task));
    }
    return 0;
}

static __always_inline void async_io_begin(__u32 domain, bool is_io_uring)
{
    records.has_async_io = true;
    domain_follow(domain, ALL_SOURCES, WAY_ASYNC, 0);
    if (is_io_uring && !records.can_track_io_uring) {
        fall_back(FALLBACK_IO_URING);
    }
}

/* Writers go first, so that readers can join them. */
SEC("iter/task_vma")
int adopt_mappings(struct bpf_iter__task_vma *context)
{
    struct vm_area_struct *area = context->vma;
    struct task_struct *task = context->task;
    bool is_shared, may_write;
    struct thing thing = {};
    struct file *file;
    __u32 domain;

    if (!task || !area || !area->vm_file) {
        return 0;
    }
    is_shared = area->vm_flags & VM_MAYSHARE;
    may_write = is_shared && area->vm_flags & VM_MAYWRITE;
    if (!may_write && !records.adopts_watchers) {
        return 0;
    }
    domain = task_adopt(address_of(task));
    file = describe_mapped((struct file *)address_of(area->vm_file), &thing);
    if (!mapping_is_tracked(domain, &thing, is_shared, may_write)) {
        if (NAME_STARTS(anonymous_name(file), "[io_uring]")) {
            async_io_begin(domain, true);
        } else if (BPF_CORE_READ(file, f_inode, i_sb, s_magic) ==
                   AIO_RING_MAGIC) {
            async_io_begin(domain, false);
        }
    } else if (may_write) {
        thing.detail = (__u64)FETCH(file, f_mapping);
        mapping_add_writer(domain, &thing);
    } else {
        mapping_add_watcher(domain, thing.key);
    }
    return 0;
}

#endif
