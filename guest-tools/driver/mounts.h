/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Keeps the list of xsync mounts, and syncs them for the agent. */
#ifndef SPECVM_DRIVER_MOUNTS_H
#define SPECVM_DRIVER_MOUNTS_H

#include <linux/fs.h>

int specvm_mounts_init(void);
void specvm_mounts_exit(void);

/* Mounts outlast the device.  Output stays held while it is away. */
void specvm_mounts_attach(void __iomem *window);
void specvm_mounts_detach(void);

/* Any context. */
void specvm_mounts_interrupt(void);

long specvm_mounts_ioctl(struct file *file, unsigned int cmd,
			 unsigned long arg);
void specvm_mounts_release(struct file *file);

#endif
