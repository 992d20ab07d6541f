/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Finds the device, and sees to its driver and agent. */
#include "prepare.h"

#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "specvm-mounts.h"

#define POLL_MS 10
#define AGENT_PATIENCE_MS 30000

/* Quietly: the caller says what is wrong, in one line. */
static bool run(const char *const argv[])
{
    posix_spawn_file_actions_t actions;
    int status = -1;
    pid_t child;

    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null",
                                     O_WRONLY, 0);
    if (!posix_spawn(&child, argv[0], &actions, NULL, (char **)argv, environ)) {
        waitpid(child, &status, 0);
    }
    posix_spawn_file_actions_destroy(&actions);
    return !status;
}

static bool machine_has_device(void)
{
    bool found = false;
    glob_t aliases;

    if (glob("/sys/bus/pci/devices/*/modalias", 0, NULL, &aliases)) {
        return false;
    }
    for (size_t i = 0; i < aliases.gl_pathc && !found; i++) {
        FILE *file = fopen(aliases.gl_pathv[i], "re");
        unsigned vendor, device;

        if (file) {
            found = fscanf(file, "pci:v%8xd%8x", &vendor, &device) == 2 &&
                    vendor == SPECVM_PCI_VENDOR && device == SPECVM_PCI_DEVICE;
            fclose(file);
        }
    }
    globfree(&aliases);
    return found;
}

static int open_device(const char **reason)
{
    int device;

    if (access(SPECVM_DEVICE_PATH, F_OK)) {
        if (!machine_has_device()) {
            *reason = "this machine has no specvm-pci device. On the host, run "
                      "'specvm enable DOMAIN' or add '-device specvm-pci'";
            return -1;
        }
        run((const char *[]){ "/sbin/modprobe", "specvm", NULL });
    }
    device = open(SPECVM_DEVICE_PATH, O_RDWR | O_CLOEXEC);
    if (device < 0) {
        *reason = errno != ENOENT
                      ? strerror(errno)
                      : "the specvm driver does not load. Install this "
                        "kernel's headers, and check 'dkms status' and dmesg";
    }
    return device;
}

static unsigned agent_state(int device)
{
    struct specvm_mount_status status = {};

    ioctl(device, SPECVM_IOC_MOUNT_STATUS, &status);
    return status.agent;
}

static void start_agent(int device)
{
    if (access("/run/systemd/system", F_OK) ||
        !run((const char *[]){ "/bin/systemctl", "start", "--no-block",
                               "specvm-agent.service", NULL })) {
        return;
    }
    for (int waited_ms = 0; waited_ms < AGENT_PATIENCE_MS &&
                            agent_state(device) == SPECVM_MOUNT_AGENT_ABSENT;
         waited_ms += POLL_MS) {
        usleep(POLL_MS * 1000);
    }
}

int prepare_device(const char **reason)
{
    int device = open_device(reason);

    if (device < 0) {
        return -1;
    }
    if (agent_state(device) == SPECVM_MOUNT_AGENT_ABSENT) {
        start_agent(device);
    }
    switch (agent_state(device)) {
    case SPECVM_MOUNT_AGENT_RUNNING:
        return device;
    case SPECVM_MOUNT_AGENT_ABSENT:
        *reason = "specvm-agent is not running, so all output would be held. "
                  "Start it first";
        break;
    default:
        *reason = "an xsync mount has lost writes. See dmesg, and reboot";
    }
    close(device);
    return -1;
}
