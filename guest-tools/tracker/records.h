/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The tracker's memory, which its programs write and specvm-guest reads. */
#ifndef SPECVM_TRACKER_RECORDS_H
#define SPECVM_TRACKER_RECORDS_H

#include "specvm-driver.h"

/* A tracker can outlive the package that started it.  Raise on any change. */
#define RECORDS_LAYOUT 1

/* Powers of two */
#define DOMAIN_COUNT 16384
#define OBJECT_COUNT 16384
#define STEP_COUNT 8192

#define DEFAULT_MAX_TASKS 32768

#define NO_DOMAIN 0
#define FLOOR_DOMAIN 1  /* all output depends on it */
#define KERNEL_DOMAIN 2 /* it depends on everything */
#define FIRST_FREE_DOMAIN 3
#define MAX_DOMAIN_DEPTH 32

#define MAX_TAKES 32
#define MAX_PENDING 40

/* What a task used, or did, to come by a mark. */
enum way {
    WAY_NONE,

    /* Objects that carry marks */
    WAY_FILE,
    WAY_DIRECTORY,
    WAY_LOCK,
    WAY_PIPE,
    WAY_PTY,
    WAY_UNIX,
    WAY_TCP,
    WAY_UDP,
    WAY_EVENT,
    WAY_EPOLL,
    WAY_RELATIVES,

    /* Objects that may carry anything */
    WAY_DEVICE,
    WAY_OTHER_FILE,
    WAY_OTHER_SOCKET,

    WAY_FLUSH,
    WAY_CHANGE,
    WAY_FORK,
    WAY_EXIT,
    WAY_SIGNAL,
    WAY_KERNEL_SIGNAL,
    WAY_MAPPING,
    WAY_ASYNC,
    WAY_SYSCALL,
    WAY_ADOPTED,
    WAY_COUNT,
};

/* Why all output depends on the whole VM's marks again. */
enum fallback {
    FALLBACK_NONE,
    FALLBACK_TASKS,
    FALLBACK_FILES,
    FALLBACK_UNKNOWN_TASK,
    FALLBACK_CONTENTION,
    FALLBACK_SHARING,
    FALLBACK_IO_URING,
    FALLBACK_COUNT,
};

/* A link in the story of a mark.  Only "why" depends on these. */
struct step {
    __u32 id;
    __u32 previous; /* 0 where the mark was first taken */
    __u32 pid;
    __u32 way;
    __u64 detail; /* an inode, a port, a signal or a system call */
    char command[16];
};

struct dependency {
    struct specvm_marks marks;
    __u32 steps[SPECVM_SOURCES];
};

/*
 * Tasks that share memory.  Domains that come to share more are linked into a
 * tree, and each depends on all that lies on its way to the root.
 */
struct domain {
    struct dependency needs; /* SPECVM_MARK_ALL: always the latest mark */
    __u32 parent;
    __u32 users;         /* 0: free; else one more than its references */
    __u32 shares_memory; /* so the children of a fork stay in it */
    __u32 unused;
};

enum slot_count {
    COUNT_CHANGING, /* changes under way, whose marks are not known yet */
    COUNT_RELAYING, /* calls under way that may put anything into it */
    COUNT_NOTED,    /* files whose struct file_note says something */
    COUNTS,
};

/* A share in the marks of the objects whose keys lead here. */
struct slot {
    struct dependency needs;
    __u32 counts[COUNTS];
    __u32 unused;
};

/* A kernel object, as far as the tracker cares. */
struct thing {
    __u64 key;
    __u64 detail;
    __u32 device;
    __u8 way;
    __u8 role;
    __u16 flags;
};

/* Only the task itself writes this, once it runs. */
struct task_state {
    __u32 domain;
    __u32 pid;
    __u32 flags;
    __u32 pending_count;
    struct thing pending[MAX_PENDING]; /* used by the current system call */
};

/* The only variable in .bss. */
struct tracker_records {
    /* The loader sets these. */
    __u32 layout;            /* RECORDS_LAYOUT */
    __u8 can_track_io_uring; /* the kernel has the hooks that it takes */
    __u8 adopts_watchers;    /* the second pass over mappings has begun */
    __u8 has_started;        /* every task has its state */

    __u8 has_seen_hook; /* the kernel calls BPF's LSM hooks at all */
    __u32 has_async_io; /* AIO or io_uring may signal any eventfd unseen */
    __u32 fallback;

    /* Apart from the above, which every hook reads. */
    __u32 last_step __attribute__((aligned(64)));
    __u32 last_domain;
    struct domain domains[DOMAIN_COUNT] __attribute__((aligned(64)));
    struct slot slots[OBJECT_COUNT];
    struct step steps[STEP_COUNT];
};

#endif
