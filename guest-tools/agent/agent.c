/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * specvm-agent: syncs the xsync mounts when output waits for them, and every
 * few seconds.  It has no state, so it may be killed and restarted at any time.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "specvm-mounts.h"

/* From start to start.  It leaves a second of the promised five for the sync.
 */
#define INTERVAL_MS 4000

static const char usage[] =
    "Usage: specvm-agent\n"
    "Syncs this guest's xsync mounts for the host. See specvm-agent(8).\n";

static int64_t now_ms(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000) + now.tv_nsec / 1000000;
}

static int become_agent(void)
{
    int device = open(SPECVM_DEVICE_PATH, O_RDWR | O_CLOEXEC);

    if (device < 0 && errno == ENOENT) {
        errx(EXIT_FAILURE, "there is no " SPECVM_DEVICE_PATH ". Give the VM "
                           "the specvm-pci device, and run 'modprobe specvm'");
    }
    if (device < 0 || ioctl(device, SPECVM_IOC_MOUNT_SERVE)) {
        if (errno == EBUSY) {
            errx(EXIT_FAILURE, "another agent is running");
        }
        err(EXIT_FAILURE, "cannot use " SPECVM_DEVICE_PATH ", which is root's");
    }
    return device;
}

static void sync_mounts(int device)
{
    static int last_error;
    int error = ioctl(device, SPECVM_IOC_MOUNT_SYNC) ? errno : 0;

    if (error && error != last_error) {
        warnx("output is held: %s",
              error == EIO ? "a mount has lost writes. See dmesg, and reboot"
                           : strerror(error));
    }
    last_error = error;
}

int main(int argc, char **argv)
{
    int device;

    if (argc > 1) {
        int asked = !strcmp(argv[1], "--help") || !strcmp(argv[1], "-h");

        fputs(usage, asked ? stdout : stderr);
        return asked ? EXIT_SUCCESS : 2;
    }
    device = become_agent();
    /* Output must not wait for these pages to come back from a disk. */
    if (mlockall(MCL_CURRENT | MCL_FUTURE | MCL_ONFAULT)) {
        warn("cannot lock memory");
    }

    for (;;) {
        int64_t due_ms = now_ms() + INTERVAL_MS;
        int64_t left_ms;

        sync_mounts(device);
        left_ms = due_ms - now_ms();
        if (left_ms > 0 && ioctl(device, SPECVM_IOC_MOUNT_WAIT, left_ms) &&
            errno != EINTR) {
            err(EXIT_FAILURE, "cannot wait for the device");
        }
    }
}
