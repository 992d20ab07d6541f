/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The start and the end of each system call.  LSM hooks miss some calls, such
 * as fsync, close and poll, and none runs after a call.  The driver runs these
 * without preemption, so unlike an fexit program they are never skipped.
 */
#ifndef SPECVM_TRACKER_SYSCALLS_H
#define SPECVM_TRACKER_SYSCALLS_H

#include <linux/io_uring.h>

#include "processes.h"
#include "readiness.h"
#include "syscall-classes.h"

#define F_SETFD 2 /* below it are F_DUPFD and F_GETFD */
#define F_DUPFD_CLOEXEC 1030

/* Terminals' ioctls, and those of any descriptor, such as FIONREAD */
#define IS_PLAIN_IOCTL(command) (((command) >> 8 & 0xff) == 'T')

/* Not in the headers of every system that builds this */
#define RING_ZERO_COPY_RECEIVE 58    /* IORING_OP_RECV_ZC */
#define LAST_KNOWN_RING_OPERATION 64 /* IORING_OP_URING_CMD128 */

static __always_inline bool is_32_bit_call(struct task_struct *current)
{
    return current->thread_info.status & TS_COMPAT;
}

static __always_inline enum call_class class_of(struct task_struct *current,
                                                unsigned long call)
{
    if (is_32_bit_call(current)) {
        return CALL_UNKNOWN;
    }
    barrier_var(call);
    if (call < CALL_COUNT) {
        return call_classes[call];
    }
    return call == -1ul ? CALL_INERT : CALL_UNKNOWN; /* -1 ends a sigreturn */
}

/* For calls that set or get a descriptor's state, or a file's locks. */
__noinline int descriptor_control(struct task_state *task, __u32 fd)
{
    struct thing thing = {};
    __u64 file = file_of(fd);

    if (!file) {
        return 0;
    }
    describe_file(file, &thing);
    if (is_in_file_system(&thing)) {
        thing_to_lock(&thing);
    }
    return task_use(task, &thing, USE_READ);
}

__noinline int ioctl_begin(struct task_state *task, __u32 fd, __u32 command)
{
    struct thing thing = {};

    if (!task) {
        return 0;
    }
    describe_file(file_of(fd), &thing);
    if (IS_PLAIN_IOCTL(command) || thing.way == WAY_DEVICE ||
        thing.way == WAY_NONE) {
        task_use(task, &thing, is_in_file_system(&thing) ? USE_TAKE : USE_READ);
    } else {
        task_alter_all(task, __NR_ioctl);
    }
    return 0;
}

__noinline int seek_begin(struct task_state *task, __u32 fd)
{
    struct file *file = (struct file *)file_of(fd);
    struct thing thing = {};

    if (!task) {
        return 0;
    }
    describe_file((__u64)file, &thing);
    if (is_in_file_system(&thing) || !carries_marks(&thing)) {
        task_use(task, &thing,
                 shares_position(file, false) ? USE_READ : USE_TAKE);
    }
    return 0;
}

__noinline int close_begin(struct task_state *task, __u32 fd)
{
    struct dependency needs = {};
    __u64 file = file_of(fd);
    struct thing thing = {};

    if (!task || !file) {
        return 0;
    }
    describe_file(file, &thing);
    if (thing.way == WAY_OTHER_FILE) {
        task_note(task, &thing, ROLE_TAKE); /* FUSE, for one, may flush now */
    } else if (domain_read(task->domain, &needs)) {
        thing_close(&thing, &needs);
    }
    return 0;
}

/*
 * sendfile from a file to a stream is tracked, because web servers live on it.
 * Any other transfer may wait for its input, and pass on whatever comes.
 */
__noinline int transfer_begin(struct task_state *task, __u32 from_fd,
                              __u32 to_fd, long call)
{
    struct thing from = {}, to = {};

    if (!task) {
        return 0;
    }
    describe_mapped((struct file *)file_of(from_fd), &from);
    describe_file(file_of(to_fd), &to);
    if (from.way == WAY_FILE && to.way != WAY_FILE) {
        mapping_lend(from.key);
    }
    if (from.way == WAY_FILE && !(from.flags & THING_OVERLAY) &&
        (to.way == WAY_TCP || to.way == WAY_UNIX) &&
        !(to.flags & THING_DATAGRAM)) {
        task->flags |= TASK_SENDS_FILE;
        task_use(task, &from, USE_TAKE);
        return task_use(task, &to, USE_WRITE);
    }

    domain_learn_latest(task->domain, ALL_SOURCES, WAY_SYSCALL, call);
    task->flags |= TASK_RELAYS | TASK_OWES_ALL;
    task_use(task, &from, from.way == WAY_FILE ? USE_TAKE : USE_READ);
    if (to.flags & THING_DATAGRAM ||
        (!carries_marks(&to) && to.way > WAY_DEVICE)) {
        task_alter_all(task, call);
    }
    task_relay(task, &to);
    return 0;
}

SEC("tp_btf/sys_enter")
int BPF_PROG(on_call, struct pt_regs *arguments, long call)
{
    struct task_struct *current = bpf_get_current_task_btf();
    enum call_class class = class_of(current, call);
    struct task_state *task;

    if (class != CALL_UNKNOWN && class <= CALL_LAST_WITHOUT_ENTRY) {
        return 0;
    }
    task = task_find((__u64)current);
    if (!task) {
        return 0;
    }
    switch (class) {
    case CALL_EPOLL_CTL:
        epoll_control(task, arguments->di, arguments->dx);
        break;
    case CALL_BIND:
        task->flags |= TASK_OWES_ALL; /* someone has left the name free */
        descriptor_control(task, arguments->di);
        break;
    case CALL_FCNTL:
        if ((__u32)arguments->si > F_SETFD &&
            (__u32)arguments->si != F_DUPFD_CLOEXEC) {
            descriptor_control(task, arguments->di);
        }
        break;
    case CALL_CONTROL:
        descriptor_control(task, arguments->di);
        break;
    case CALL_IOCTL:
        ioctl_begin(task, arguments->di, arguments->si);
        break;
    case CALL_SEEK:
        seek_begin(task, arguments->di);
        break;
    case CALL_CLOSE:
    case CALL_REPLACE:
        close_begin(task, class == CALL_CLOSE ? READ_ONCE(arguments->di)
                                              : READ_ONCE(arguments->si));
        break;
    case CALL_CLOSE_RANGE:
        task_close_all(task);
        break;
    case CALL_SENDFILE:
        transfer_begin(task, arguments->si, arguments->di, call);
        break;
    case CALL_SPLICE:
        transfer_begin(task, arguments->di, arguments->dx, call);
        break;
    case CALL_TEE:
        transfer_begin(task, arguments->di, arguments->si, call);
        break;
    case CALL_AIO:
    case CALL_IO_URING:
        task->flags |= TASK_ASYNC;
        async_io_begin(task->domain, class == CALL_IO_URING);
        break;
    case CALL_ON_PID:
        if ((int)arguments->di) {
            task_alter_all(task, call);
        }
        break;
    default:
        if (is_32_bit_call(current)) {
            async_io_begin(task->domain, false); /* for all that we can tell */
        }
        task_alter_all(task, call);
    }
    return 0;
}

/*
 * Whether the hooks have seen all that led to this error.  They have not if,
 * say, a permission was lacking, a process had gone or a disk was full.
 */
static __always_inline bool error_is_tracked(struct task_state *task,
                                             long error)
{
    switch (error) {
    case EAGAIN:
    case EBADF:
    case ECHILD:
    case EEXIST:
    case EINPROGRESS:
    case EINTR:
    case EINVAL:
    case EISDIR:
    case ENODATA:
    case ENOENT:
    case ENOSYS:
    case ENOTDIR:
    case ENOTEMPTY:
    case ENOTSOCK:
    case ENOTTY:
    case ENXIO:
    case EOPNOTSUPP:
    case EPIPE:
    case ESPIPE:
        return true;
    case ECONNRESET:
    case ENOTCONN:
    case ETIMEDOUT:
        return task->pending_count && task->pending[0].way == WAY_TCP;
    default:
        return error >= ERESTARTSYS && error <= ERESTART_RESTARTBLOCK;
    }
}

/* Does what a call needs beyond settling its things. */
static __always_inline void call_end(struct task_state *task,
                                     enum call_class class,
                                     struct pt_regs *arguments, long result)
{
    struct thing relatives;

    switch (class) {
    case CALL_UNKNOWN:
        task->flags |= TASK_OWES_FLOOR;
        break;
    case CALL_OBSERVE:
        task->flags |= TASK_OWES_ALL;
        break;
    case CALL_WRITE_FLAGS:
    case CALL_FLUSH:
        if (class == CALL_FLUSH || (__u32)arguments->r9) {
            domain_learn_latest(task->domain, SOURCE(DISK) | ROLLBACK_SOURCES,
                                WAY_FLUSH, 0);
        }
        break;
    case CALL_FORK:
        task->pid = bpf_get_current_pid_tgid() >> 32;
        break;
    case CALL_RELATIVES:
        describe_relatives(&relatives);
        thing_take(task->domain, &relatives);
        break;
    case CALL_POLL:
        if (result > 0) {
            poll_end(task, arguments->di, arguments->si);
        }
        break;
    case CALL_SELECT:
        if (result > 0) {
            select_end(task, arguments->si, arguments->di);
            select_end(task, arguments->dx, arguments->di);
            select_end(task, arguments->r10, arguments->di);
        }
        break;
    case CALL_EPOLL_WAIT:
        if (result > 0) {
            epoll_wait_end(task, arguments->di);
        }
        break;
    case CALL_CONNECT:
    case CALL_INSPECT:
        descriptor_take(task->domain, arguments->di);
        break;
    case CALL_SENDFILE:
    case CALL_SPLICE:
    case CALL_TEE:
        if (task->flags & TASK_ADOPTED) {
            task->flags |= TASK_OWES_FLOOR;
        }
        break;
    default:
        break;
    }
}

SEC("tp_btf/sys_exit")
int BPF_PROG(on_return, struct pt_regs *arguments, long result)
{
    struct task_struct *current = bpf_get_current_task_btf();
    long call = arguments->orig_ax;
    enum call_class class = class_of(current, call);
    struct task_state *task;

    if (class == CALL_INERT) {
        return 0;
    }
    task = task_find((__u64)current);
    if (!task) {
        return 0;
    }
    if (class != CALL_HOOKED) {
        call_end(task, class, arguments, result);
    }
    if (result < 0 && !error_is_tracked(task, -result)) {
        task->flags |= TASK_OWES_ALL;
    }
    task_settle(task, call);
    return 0;
}

/* A few operations of io_uring use tracked things past every hook. */
SEC("?tp_btf/io_uring_submit_req")
int BPF_PROG(on_ring_request, struct io_kiocb *request)
{
    __u8 operation = request->opcode;

    if (operation == IORING_OP_SPLICE || operation == IORING_OP_TEE ||
        operation == IORING_OP_SETXATTR || operation == IORING_OP_FSETXATTR ||
        operation == RING_ZERO_COPY_RECEIVE ||
        operation > LAST_KNOWN_RING_OPERATION) {
        fall_back(FALLBACK_IO_URING);
    }
    return 0;
}

#endif
