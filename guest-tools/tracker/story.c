/* SPDX-License-Identifier: GPL-2.0-or-later */

#include "story.h"

#include <ctype.h>
#include <stdio.h>

#define MINOR_BITS 20

/* A "%llu" in the text stands for the step's detail. */
static const struct {
    const char *name, *text;
} ways[WAY_COUNT] = {
    [WAY_NONE] = { "unknown", "did something" },
    [WAY_FILE] = { "file", "used the file with inode %llu" },
    [WAY_DIRECTORY] = { "directory",
                        "looked into the directory with inode %llu" },
    [WAY_LOCK] = { "lock", "used the locks of the file with inode %llu" },
    [WAY_PIPE] = { "pipe", "used the pipe or FIFO with inode %llu" },
    [WAY_PTY] = { "pty", "used a pseudo-terminal" },
    [WAY_UNIX] = { "unix", "used a Unix socket" },
    [WAY_TCP] = { "tcp", "used a TCP socket on port %llu" },
    [WAY_UDP] = { "udp", "used a UDP socket on port %llu" },
    [WAY_EVENT] = { "event", "used an eventfd or a timerfd" },
    [WAY_EPOLL] = { "epoll", "was woken through epoll" },
    [WAY_RELATIVES] = { "relatives", "asked after its parent or its children" },
    [WAY_DEVICE] = { "device", "used a device that is not tracked" },
    [WAY_OTHER_FILE] = { "other-file",
                         "used a kind of file that is not tracked" },
    [WAY_OTHER_SOCKET] = { "other-socket",
                           "used a kind of socket that is not tracked" },
    [WAY_FLUSH] = { "flush", "flushed" },
    [WAY_CHANGE] = { "change",
                     "changed the file or directory with inode %llu" },
    [WAY_FORK] = { "fork", "started a child" },
    [WAY_EXIT] = { "exit", "exited or stopped" },
    [WAY_SIGNAL] = { "signal", "sent signal %llu" },
    [WAY_KERNEL_SIGNAL] = { "kernel-signal", "sent signal %llu" },
    [WAY_MAPPING] = { "mapping",
                      "mapped a device, or a disk's file for writing" },
    [WAY_ASYNC] = { "async", "used io_uring, AIO or 32-bit system calls" },
    [WAY_SYSCALL] = { "syscall",
                      "made a system call whose outcome is not tracked" },
    [WAY_ADOPTED] = { "adopted",
                      "ended a system call that is older than the tracker" },
};

void story_read(struct story *story, const struct tracker_records *records,
                __u32 id)
{
    story->length = 0;
    while (id && story->length < MAX_STORY) {
        struct step *step = &story->steps[story->length];

        *step = records->steps[id % STEP_COUNT];
        if (step->id != id || step->way >= WAY_COUNT) {
            break;
        }

        /* A process's own name must not break a terminal or JSON. */
        step->command[sizeof(step->command) - 1] = '\0';
        for (char *c = step->command; *c; c++) {
            if (!isprint((unsigned char)*c) || *c == '"' || *c == '\\') {
                *c = '?';
            }
        }
        if (step->way == WAY_KERNEL_SIGNAL) {
            step->pid = 0;
            snprintf(step->command, sizeof(step->command), "kernel");
        }
        story->length++;
        id = step->previous;
    }
    story->is_whole = !id;
}

static void print_deed(const struct step *step)
{
    printf(ways[step->way].text, (unsigned long long)step->detail);
    if (step->way == WAY_SYSCALL && (long long)step->detail >= 0) {
        printf(" (number %llu)", (unsigned long long)step->detail);
    } else if (step->way == WAY_DEVICE && step->detail) {
        printf(" (%u:%u)", (unsigned)step->detail >> MINOR_BITS,
               (unsigned)step->detail % (1 << MINOR_BITS));
    }
}

void story_print(const struct story *story)
{
    if (!story->is_whole) {
        puts("  (earlier steps are forgotten)");
    }
    for (int i = story->length - 1; i >= 0; i--) {
        printf("  %u (%s) ", story->steps[i].pid, story->steps[i].command);
        print_deed(&story->steps[i]);
        putchar('\n');
    }
}

void story_print_json(const struct story *story)
{
    printf("\"steps\": [");
    for (int i = story->length - 1; i >= 0; i--) {
        const struct step *step = &story->steps[i];

        printf(
            "{\"pid\": %u, \"command\": \"%s\", \"way\": \"%s\", \"text\": \"",
            step->pid, step->command, ways[step->way].name);
        print_deed(step);
        printf("\"}%s", i ? ", " : "");
    }
    printf("], \"complete\": %s", story->is_whole ? "true" : "false");
}
