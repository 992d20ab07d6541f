/* SPDX-License-Identifier: GPL-2.0-or-later */

#include "device.h"

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>

int device_open(struct specvm_status *status)
{
    int device = open(SPECVM_DEVICE_PATH, O_RDWR | O_CLOEXEC);

    if (device < 0 && (errno == ENOENT || errno == ENODEV)) {
        errx(EXIT_FAILURE,
             "there is no %s. Give the VM '-device specvm-pci', and run "
             "'modprobe specvm'.",
             SPECVM_DEVICE_PATH);
    }
    if (device < 0 && (errno == EACCES || errno == EPERM)) {
        errx(EXIT_FAILURE, "%s: permission denied. Run this as root.",
             SPECVM_DEVICE_PATH);
    }
    if (device < 0 || ioctl(device, SPECVM_IOC_STATUS, status) < 0) {
        err(EXIT_FAILURE, "%s", SPECVM_DEVICE_PATH);
    }
    return device;
}
