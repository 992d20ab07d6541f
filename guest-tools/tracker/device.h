/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The driver, as the verbs of specvm-guest reach it. */
#ifndef SPECVM_TRACKER_DEVICE_H
#define SPECVM_TRACKER_DEVICE_H

#include <sys/ioctl.h>

#include "specvm-driver.h"

/* Returns a descriptor and fills in @status, or exits with the reason. */
int device_open(struct specvm_status *status);

#endif
