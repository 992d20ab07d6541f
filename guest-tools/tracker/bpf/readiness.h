/* SPDX-License-Identifier: GPL-2.0-or-later */
/* poll, select and epoll: that a descriptor is ready is news from it. */
#ifndef SPECVM_TRACKER_READINESS_H
#define SPECVM_TRACKER_READINESS_H

#include "tasks.h"

#define MAX_POLLED 4096

struct poll_entry {
    int fd;
    short events, returned_events;
};

struct polled {
    struct task_state *task;
    const void *entries; /* in user memory */
};

__noinline int descriptor_take(__u32 domain, __u32 fd)
{
    struct thing thing = {};

    describe_file(file_of(fd), &thing);
    return thing_take(domain, &thing);
}

static long take_polled(__u32 index, struct polled *polled)
{
    struct poll_entry entry;

    if (bpf_probe_read_user(&entry, sizeof(entry),
                            polled->entries + index * sizeof(entry))) {
        polled->task->flags |= TASK_OWES_ALL;
    } else if (entry.returned_events) {
        descriptor_take(polled->task->domain, entry.fd);
    }
    return 0;
}

static long take_selected(__u32 index, struct polled *polled)
{
    __u8 bits;

    if (bpf_probe_read_user(&bits, sizeof(bits), polled->entries + index)) {
        polled->task->flags |= TASK_OWES_ALL;
    } else if (bits) {
        for (int bit = 0; bit < 8; bit++) {
            if (bits >> bit & 1) {
                descriptor_take(polled->task->domain, index * 8 + bit);
            }
        }
    }
    return 0;
}

__noinline int poll_end(struct task_state *task, __u64 entries, __u32 count)
{
    struct polled polled = { task, (const void *)entries };

    if (!task) {
        return 0;
    }
    if (count > MAX_POLLED) {
        task->flags |= TASK_OWES_ALL;
    } else {
        bpf_loop(count, take_polled, &polled, 0);
    }
    return 0;
}

__noinline int select_end(struct task_state *task, __u64 set, __u32 count)
{
    struct polled polled = { task, (const void *)set };

    if (!task || !set) {
        return 0;
    }
    if (count > MAX_POLLED) {
        task->flags |= TASK_OWES_ALL;
    } else {
        bpf_loop((count + 7) / 8, take_selected, &polled, 0);
    }
    return 0;
}

static __always_inline void describe_epoll(__u32 fd, struct thing *thing)
{
    struct file *file = (struct file *)file_of(fd);

    thing_set(thing, file ? WAY_EPOLL : WAY_DEVICE,
              (__u64)FETCH(file, private_data));
}

static __always_inline void epoll_wait_end(struct task_state *task, __u32 fd)
{
    struct thing epoll = {};

    describe_epoll(fd, &epoll);
    thing_take(task->domain, &epoll);
}

/* A descriptor that is ready already gets into the set without a wake-up. */
__noinline int epoll_control(struct task_state *task, __u32 epoll_fd, __u32 fd)
{
    struct thing thing = {};

    if (!task) {
        return 0;
    }
    describe_file(file_of(fd), &thing);
    task_use(task, &thing, USE_TAKE);
    describe_epoll(epoll_fd, &thing);
    task_relay(task, &thing);
    return 0;
}

/*
 * Passes marks to an epoll set when one of its members wakes it.  The kernel
 * skips an fentry program that is already running on this CPU; that cannot
 * happen here, since wake-ups run with interrupts off.
 */
SEC("fentry/ep_poll_callback")
int BPF_PROG(on_epoll_wake, struct wait_queue_entry *wait)
{
    struct eppoll_entry *entry =
        (void *)address_of(wait) -
        bpf_core_field_offset(struct eppoll_entry, wait);
    struct epitem *item = FETCH(entry, base);
    __u64 epoll = key_of(WAY_EPOLL, (__u64)FETCH(item, ep));
    struct thing member = {};

    describe_file((__u64)FETCH(item, ffd.file), &member);
    if (member.way == WAY_NONE) {
        return 0;
    }
    if (carries_marks(&member) && !(member.flags & THING_FAILED)) {
        object_forward(member.key, epoll);
    } else {
        object_raise_to_latest(epoll);
    }
    return 0;
}

#endif
