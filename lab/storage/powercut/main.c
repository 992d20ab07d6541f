/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * powercut MOUNTPOINT: a file system in memory that forgets what was not
 * synced.  __init__.py drives it, with one command a line on standard input,
 * and gets one line back for each.  At the end of its input it unmounts, so it
 * cannot outlive its parent.
 */
#include "device.h"
#include "operations.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Each sync that is slow or stalled takes one. */
#define MAX_THREADS 128

/* Every command has this form; what it does not need is ignored. */
typedef struct Command {
    const char *verb;
    uint64_t first;
    uint64_t second;
    const char *pattern;
} Command;

static void set_pattern(char **place, const Command *command)
{
    g_free(*place);
    *place = g_strdup(command->pattern);
}

static void set_fault(Fault *fault, const Command *command)
{
    set_pattern(&fault->pattern, command);
    fault->error = command->first;
    fault->remaining = command->second;
}

static void obey(const Command *command)
{
    DEVICE_LOCK_GUARD();
    const char *verb = command->verb;

    if (g_str_equal(verb, "sync-ns")) {
        device.sync_ns = command->first;
    } else if (g_str_equal(verb, "write-rate")) {
        device.write_rate = command->first;
    } else if (g_str_equal(verb, "free-space")) {
        device.taken =
            CONTENTS_MAX_SIZE - MIN(command->first, CONTENTS_MAX_SIZE);
    } else if (g_str_equal(verb, "stall")) {
        set_pattern(&device.stall_pattern, command);
        g_cond_broadcast(&device.changed);
    } else if (g_str_equal(verb, "fail-writes")) {
        set_fault(&device.write_fault, command);
    } else if (g_str_equal(verb, "fail-syncs")) {
        set_fault(&device.sync_fault, command);
    } else if (g_str_equal(verb, "evict")) {
        node_evict(device.root);
    } else if (g_str_equal(verb, "off")) {
        device_power_off();
    } else if (g_str_equal(verb, "off-at")) {
        device.off_at = command->first;
    } else if (g_str_equal(verb, "on")) {
        device_power_on(&(Fate){ command->first, command->second / 1e6 });
    } else if (g_str_equal(verb, "settle")) {
        node_cut(device.root, &(Fate){ .keep = 1 });
    } else if (g_str_equal(verb, "powered")) {
        printf(" %d", !device.off);
    } else if (g_str_equal(verb, "count")) {
        Counters sum = device_count(command->pattern);

        printf(" %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64 " %" PRIu64,
               sum.writes, sum.written_bytes, sum.syncs, sum.errors,
               sum.stalled);
    } else {
        g_error("unknown command '%s'", verb);
    }
}

static void *serve(void *session)
{
    struct fuse_loop_config *config = fuse_loop_cfg_create();

    fuse_loop_cfg_set_max_threads(config, MAX_THREADS);
    fuse_session_loop_mt(session, config);
    fuse_loop_cfg_destroy(config);
    return NULL;
}

int main(int argc, char **argv)
{
    /* libvirt runs QEMU as another user, and only root may let that one in. */
    char *options[] = { argv[0], "-osubtype=powercut", "-oallow_other" };
    struct fuse_args arguments = FUSE_ARGS_INIT(geteuid() ? 2 : 3, options);
    struct fuse_session *session;
    char line[1024];

    if (argc != 2) {
        fprintf(stderr, "usage: powercut MOUNTPOINT\n");
        return 2;
    }
    signal(SIGPIPE, SIG_IGN);
    setlinebuf(stdout);
    device_init();
    session =
        fuse_session_new(&arguments, &operations, sizeof(operations), NULL);
    if (!session || fuse_session_mount(session, argv[1])) {
        return 1;
    }
    g_thread_unref(g_thread_new("fuse", serve, session));
    puts("ok");

    while (fgets(line, sizeof(line), stdin)) {
        g_auto(GStrv) words = g_strsplit(g_strchomp(line), "\t", 4);
        Command command = { 0 };

        if (g_strv_length(words) < 3) {
            break;
        }
        command.verb = words[0];
        command.first = g_ascii_strtoull(words[1], NULL, 10);
        command.second = g_ascii_strtoull(words[2], NULL, 10);
        command.pattern = words[3];
        printf("ok");
        obey(&command);
        puts("");
    }
    /* The other threads would complain of losing their device. */
    fclose(stderr);
    fuse_session_unmount(session);
    _exit(0);
}
