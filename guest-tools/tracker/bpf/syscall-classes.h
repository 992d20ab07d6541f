/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The allowlist of system calls. */
#ifndef SPECVM_TRACKER_SYSCALL_CLASSES_H
#define SPECVM_TRACKER_SYSCALL_CLASSES_H

#include <asm/unistd_64.h>

#include "kernel.h"

#define CALL_COUNT 512

enum call_class {
    CALL_UNKNOWN, /* may see and change anything */
    CALL_INERT,

    /* These need nothing done before the call. */
    CALL_HOOKED,
    CALL_OBSERVE, /* may see anything */
    CALL_FLUSH,
    CALL_WRITE_FLAGS,
    CALL_FORK,
    CALL_RELATIVES,
    CALL_POLL,
    CALL_SELECT,
    CALL_EPOLL_WAIT,
    CALL_CONNECT,
    CALL_INSPECT,
    CALL_LAST_WITHOUT_ENTRY = CALL_INSPECT,

    CALL_EPOLL_CTL,
    CALL_BIND,
    CALL_CONTROL,
    CALL_FCNTL,
    CALL_IOCTL,
    CALL_SEEK,
    CALL_CLOSE,
    CALL_REPLACE,
    CALL_CLOSE_RANGE,
    CALL_SENDFILE,
    CALL_SPLICE,
    CALL_TEE,
    CALL_AIO,
    CALL_IO_URING,
    CALL_ON_PID, /* inert for the caller itself, and else unknown */
};

#define INERT(name) [__NR_##name] = CALL_INERT
#define HOOKED(name) [__NR_##name] = CALL_HOOKED
#define OBSERVE(name) [__NR_##name] = CALL_OBSERVE

/* clang-format off */
static const __u8 call_classes[CALL_COUNT] = {
    /* Only the caller, or those who share its memory, can tell. */
    INERT(brk), INERT(munmap), INERT(mprotect), INERT(mremap), INERT(madvise),
    INERT(mlock), INERT(mlock2), INERT(munlock), INERT(mlockall),
    INERT(munlockall), INERT(mbind), INERT(set_mempolicy), INERT(get_mempolicy),
    INERT(pkey_alloc), INERT(pkey_free), INERT(pkey_mprotect),
    INERT(membarrier), INERT(shmdt), INERT(futex), INERT(futex_waitv),
    INERT(set_robust_list), INERT(set_tid_address), INERT(rseq),
    INERT(arch_prctl), INERT(modify_ldt),
    INERT(rt_sigaction), INERT(rt_sigprocmask), INERT(rt_sigreturn),
    INERT(rt_sigpending), INERT(rt_sigsuspend), INERT(rt_sigtimedwait),
    INERT(sigaltstack), INERT(pause), INERT(signalfd), INERT(signalfd4),
    INERT(sched_yield), INERT(nanosleep), INERT(clock_nanosleep), INERT(alarm),
    INERT(getitimer), INERT(setitimer), INERT(timer_create),
    INERT(timer_settime), INERT(timer_gettime), INERT(timer_getoverrun),
    INERT(timer_delete), INERT(time), INERT(gettimeofday), INERT(clock_gettime),
    INERT(clock_getres), INERT(times), INERT(getrusage), INERT(getcpu),
    INERT(getrandom),
    INERT(dup), INERT(pipe), INERT(pipe2), INERT(socket), INERT(socketpair),
    INERT(eventfd), INERT(eventfd2), INERT(timerfd_create), INERT(epoll_create),
    INERT(epoll_create1), INERT(inotify_init), INERT(inotify_init1),
    INERT(memfd_create), INERT(readahead), INERT(fadvise64), INERT(io_setup),
    INERT(io_destroy), INERT(exit), INERT(exit_group),

    /* Its own attributes.  Others read them through calls that observe. */
    INERT(getpid), INERT(gettid), INERT(getuid), INERT(geteuid), INERT(getgid),
    INERT(getegid), INERT(getresuid), INERT(getresgid), INERT(getgroups),
    INERT(setuid), INERT(setgid), INERT(setreuid), INERT(setregid),
    INERT(setresuid), INERT(setresgid), INERT(setfsuid), INERT(setfsgid),
    INERT(setgroups), INERT(capset), INERT(prctl), INERT(seccomp),
    INERT(personality), INERT(umask), INERT(setsid), INERT(setpgid),
    INERT(getrlimit), INERT(setrlimit),

    /* These show only what unknown calls set. */
    INERT(uname), INERT(getpriority), INERT(sched_getaffinity),
    INERT(sched_getparam), INERT(sched_getscheduler),
    INERT(sched_get_priority_max), INERT(sched_get_priority_min),

    /* The hooks see all that these do. */
    HOOKED(read), HOOKED(write), HOOKED(readv), HOOKED(writev), HOOKED(pread64),
    HOOKED(pwrite64), HOOKED(preadv), HOOKED(pwritev), HOOKED(preadv2),
    HOOKED(getdents), HOOKED(getdents64), HOOKED(fallocate), HOOKED(mmap),
    HOOKED(shmat),
    HOOKED(open), HOOKED(openat), HOOKED(openat2), HOOKED(creat), HOOKED(stat),
    HOOKED(fstat), HOOKED(lstat), HOOKED(newfstatat), HOOKED(statx),
    HOOKED(access), HOOKED(faccessat), HOOKED(faccessat2), HOOKED(readlink),
    HOOKED(readlinkat), HOOKED(chdir), HOOKED(fchdir), HOOKED(chroot),
    HOOKED(getxattr), HOOKED(lgetxattr), HOOKED(fgetxattr), HOOKED(listxattr),
    HOOKED(llistxattr), HOOKED(flistxattr), HOOKED(inotify_add_watch),
    HOOKED(inotify_rm_watch),
    HOOKED(truncate), HOOKED(ftruncate), HOOKED(chmod), HOOKED(fchmod),
    HOOKED(fchmodat), HOOKED(chown), HOOKED(fchown), HOOKED(lchown),
    HOOKED(fchownat), HOOKED(utime), HOOKED(utimes), HOOKED(utimensat),
    HOOKED(futimesat), HOOKED(mkdir), HOOKED(mkdirat), HOOKED(mknod),
    HOOKED(mknodat), HOOKED(rmdir), HOOKED(link), HOOKED(linkat),
    HOOKED(symlink), HOOKED(symlinkat), HOOKED(unlink), HOOKED(unlinkat),
    HOOKED(rename), HOOKED(renameat), HOOKED(renameat2),
    HOOKED(listen), HOOKED(accept), HOOKED(accept4), HOOKED(sendto),
    HOOKED(sendmsg), HOOKED(sendmmsg), HOOKED(recvfrom), HOOKED(recvmsg),
    HOOKED(recvmmsg), HOOKED(setsockopt), HOOKED(shutdown), HOOKED(execve),
    HOOKED(execveat), HOOKED(kill), HOOKED(tkill), HOOKED(tgkill),
    HOOKED(rt_sigqueueinfo), HOOKED(rt_tgsigqueueinfo),
    HOOKED(pidfd_send_signal),

    /* What these change, only calls of the same class can see. */
    OBSERVE(getcwd), OBSERVE(statfs), OBSERVE(fstatfs), OBSERVE(sysinfo),
    OBSERVE(syslog), OBSERVE(mincore), OBSERVE(capget), OBSERVE(getpgid),
    OBSERVE(getpgrp), OBSERVE(getsid), OBSERVE(sched_getattr),
    OBSERVE(ioprio_get), OBSERVE(pidfd_open), OBSERVE(kcmp),
    OBSERVE(process_vm_readv), OBSERVE(name_to_handle_at),
    OBSERVE(open_by_handle_at), OBSERVE(unshare), OBSERVE(setns),
    OBSERVE(restart_syscall), OBSERVE(io_getevents), OBSERVE(io_pgetevents),
    OBSERVE(io_cancel),
    OBSERVE(shmget), OBSERVE(shmctl), OBSERVE(semget), OBSERVE(semop),
    OBSERVE(semtimedop), OBSERVE(semctl), OBSERVE(msgget), OBSERVE(msgsnd),
    OBSERVE(msgrcv), OBSERVE(msgctl), OBSERVE(mq_open), OBSERVE(mq_unlink),
    OBSERVE(mq_timedsend), OBSERVE(mq_timedreceive), OBSERVE(mq_notify),
    OBSERVE(mq_getsetattr), OBSERVE(add_key), OBSERVE(request_key),
    OBSERVE(keyctl), OBSERVE(bpf),

    [__NR_fsync] = CALL_FLUSH,
    [__NR_fdatasync] = CALL_FLUSH,
    [__NR_sync] = CALL_FLUSH,
    [__NR_syncfs] = CALL_FLUSH,
    [__NR_msync] = CALL_FLUSH,
    [__NR_sync_file_range] = CALL_FLUSH,
    [__NR_pwritev2] = CALL_WRITE_FLAGS,
    [__NR_fork] = CALL_FORK,
    [__NR_vfork] = CALL_FORK,
    [__NR_clone] = CALL_FORK,
    [__NR_clone3] = CALL_FORK,
    [__NR_wait4] = CALL_RELATIVES,
    [__NR_waitid] = CALL_RELATIVES,
    [__NR_getppid] = CALL_RELATIVES,
    [__NR_poll] = CALL_POLL,
    [__NR_ppoll] = CALL_POLL,
    [__NR_select] = CALL_SELECT,
    [__NR_pselect6] = CALL_SELECT,
    [__NR_epoll_wait] = CALL_EPOLL_WAIT,
    [__NR_epoll_pwait] = CALL_EPOLL_WAIT,
    [__NR_epoll_pwait2] = CALL_EPOLL_WAIT,
    [__NR_epoll_ctl] = CALL_EPOLL_CTL,
    [__NR_connect] = CALL_CONNECT,
    [__NR_bind] = CALL_BIND,
    [__NR_getsockopt] = CALL_INSPECT,
    [__NR_getsockname] = CALL_INSPECT,
    [__NR_getpeername] = CALL_INSPECT,
    [__NR_timerfd_gettime] = CALL_INSPECT,
    [__NR_flock] = CALL_CONTROL,
    [__NR_timerfd_settime] = CALL_CONTROL,
    [__NR_fcntl] = CALL_FCNTL,
    [__NR_ioctl] = CALL_IOCTL,
    [__NR_lseek] = CALL_SEEK,
    [__NR_close] = CALL_CLOSE,
    [__NR_dup2] = CALL_REPLACE,
    [__NR_dup3] = CALL_REPLACE,
    [__NR_close_range] = CALL_CLOSE_RANGE,
    [__NR_sendfile] = CALL_SENDFILE,
    [__NR_splice] = CALL_SPLICE,
    [__NR_copy_file_range] = CALL_SPLICE,
    [__NR_tee] = CALL_TEE,
    [__NR_io_submit] = CALL_AIO,
    [__NR_io_uring_setup] = CALL_IO_URING,
    [__NR_io_uring_enter] = CALL_IO_URING,
    [__NR_io_uring_register] = CALL_IO_URING,
    [__NR_prlimit64] = CALL_ON_PID,
    [__NR_sched_setaffinity] = CALL_ON_PID,
    [__NR_sched_setparam] = CALL_ON_PID,
    [__NR_sched_setscheduler] = CALL_ON_PID,
    [__NR_sched_setattr] = CALL_ON_PID,
};
/* clang-format on */

#endif
