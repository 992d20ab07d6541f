/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The saved state of NVMe controllers, which QEMU lacks. */
#ifndef SPECULATION_STATE_DEVICES_NVME_H
#define SPECULATION_STATE_DEVICES_NVME_H

/*
 * Why that state would not cover @dev, which need not be realized.  NULL if it
 * would, or if @dev is no controller, namespace or subsystem.
 */
const char *spec_nvme_objection(DeviceState *dev);

#endif
