/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Lists the xsync mounts. */
#include "list.h"

#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "specvm-mounts.h"

/* The kernel's own dev_t, which is not the C library's. */
#define KERNEL_MINOR_BITS 20

static void print_device(unsigned number)
{
    unsigned major = number >> KERNEL_MINOR_BITS;
    unsigned minor = number & ((1u << KERNEL_MINOR_BITS) - 1);
    char link[64], path[PATH_MAX];

    snprintf(link, sizeof(link), "/sys/dev/block/%u:%u", major, minor);
    if (realpath(link, path)) {
        printf("/dev%s\n", strrchr(path, '/'));
    } else {
        printf("%u:%u\n", major, minor);
    }
}

int list_mounts(void)
{
    int device = open(SPECVM_DEVICE_PATH, O_RDONLY | O_CLOEXEC);
    struct specvm_mount_status status;

    if (device < 0 || ioctl(device, SPECVM_IOC_MOUNT_STATUS, &status)) {
        warn("cannot ask " SPECVM_DEVICE_PATH);
        return EXIT_FAILURE;
    }
    close(device);
    for (unsigned i = 0; i < status.mounts.used; i++) {
        if (status.mounts.devices[i]) {
            print_device(status.mounts.devices[i]);
        }
    }
    if (status.mounts.used && status.agent == SPECVM_MOUNT_AGENT_ABSENT) {
        warnx("output is held until specvm-agent runs");
    } else if (status.agent == SPECVM_MOUNT_AGENT_FAILED) {
        warnx("output is held: a mount has lost writes. See dmesg, and reboot");
    } else {
        return EXIT_SUCCESS;
    }
    return EXIT_FAILURE;
}
