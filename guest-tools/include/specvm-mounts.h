/* SPDX-License-Identifier: GPL-2.0-or-later WITH Linux-syscall-note */
/*
 * xsync mounts: the device's registers for them, and the driver's ioctls.
 * docs/guest-tools.md has the protocol.
 */
#ifndef SPECVM_MOUNTS_H
#define SPECVM_MOUNTS_H

#include "specvm-driver.h"

/* Offsets from SPECVM_REG_MOUNTS */

/* R: closes the open generation and returns it.  Sync the mounts next. */
#define SPECVM_MOUNT_BEGIN	0x00
/* W: that generation, once the disks have completed the sync's flushes. */
#define SPECVM_MOUNT_SYNCED	0x08
/* W: the number of mounts.  0 also says that the last is synced. */
#define SPECVM_MOUNT_COUNT	0x10
/* W: SPECVM_MOUNT_AGENT_*, for the host's operator. */
#define SPECVM_MOUNT_AGENT	0x18
/* W: a new kernel runs.  Output that waits for the old one is dropped. */
#define SPECVM_MOUNT_FORGET	0x20

#define SPECVM_MOUNT_AGENT_ABSENT	0
#define SPECVM_MOUNT_AGENT_RUNNING	1
#define SPECVM_MOUNT_AGENT_FAILED	2	/* a mount has lost writes */

struct specvm_mount_status {
	__u32 agent;			/* SPECVM_MOUNT_AGENT_* */
	__u32 reserved;
	__u64 syncs;
	struct specvm_mount_list mounts;
};

#define SPECVM_IOC_MOUNT_STATUS	_IOR(SPECVM_IOC_MAGIC, 0x40, struct specvm_mount_status)

/*
 * Makes the file system of the descriptor that is the argument an xsync mount,
 * until its last unmount.  Needs CAP_SYS_ADMIN.  ESRCH: there is no agent.
 * ENOSPC: there are SPECVM_MAX_MOUNTS.  EMEDIUMTYPE: it is neither ext4 nor XFS.
 */
#define SPECVM_IOC_MOUNT_ADD	_IO(SPECVM_IOC_MAGIC, 0x41)

/*
 * Makes this open file the agent's, until it is closed.  Needs CAP_SYS_ADMIN.
 * EBUSY: there is an agent.  The ioctls that follow are for that file only.
 */
#define SPECVM_IOC_MOUNT_SERVE	_IO(SPECVM_IOC_MAGIC, 0x42)

/* Returns when output waits for a sync, or after the argument's milliseconds. */
#define SPECVM_IOC_MOUNT_WAIT	_IO(SPECVM_IOC_MAGIC, 0x43)

/*
 * Does what syncfs() does for every xsync mount, and tells the device.  EIO: a
 * mount has lost writes, and no sync will be reported again.
 */
#define SPECVM_IOC_MOUNT_SYNC	_IO(SPECVM_IOC_MAGIC, 0x44)

#endif
