/* SPDX-License-Identifier: GPL-2.0-or-later WITH Linux-syscall-note */
/*
 * The interface of the specvm driver: /dev/specvm, and the BPF maps that it
 * shares with the tracker.
 */
#ifndef SPECVM_DRIVER_H
#define SPECVM_DRIVER_H

#include "specvm-abi.h"

#define SPECVM_DEVICE_PATH	"/dev/specvm"

#define SPECVM_MAX_MOUNTS	64
#define SPECVM_MAX_LINKS	256

/* The xsync mounts.  Entries do not move; 0 is a free one. */
struct specvm_mount_list {
	__u32 used;			/* the entries from here on are all free */
	__u32 reserved;
	__u32 devices[SPECVM_MAX_MOUNTS];	/* super_block.s_dev */
};

/*
 * The one value of the tracker's state map, a BPF_F_MMAPABLE array.  As the
 * only variable of a data section, programs read it without a helper call.
 */
struct specvm_tracker_state {
	struct specvm_page page;		/* the device writes it */
	struct specvm_mount_list mounts;	/* the driver writes it */

	/*
	 * Every packet from now on depends on at least this.  The tracker
	 * raises it when it is unsure, to SPECVM_MARK_ALL if for good.
	 */
	struct specvm_marks floor;
};

/*
 * The socket map is a BPF_MAP_TYPE_SK_STORAGE whose value begins with a struct
 * specvm_marks.  The tracker raises those before the socket listens, connects
 * or gets data, and never lowers them.  The driver reads them for each outgoing
 * TCP packet.  A socket without a value depends on all that the VM does.
 *
 * The driver keeps the maps and the links alive while it publishes hints, so
 * hints cannot outlast the hooks that make them true.
 */
struct specvm_tracker {
	__s32 state_map_fd;
	__s32 socket_map_fd;
	__u32 link_count;
	__u32 flags;			/* 0 */
	__u64 link_fds;			/* the address of an array of __s32 */
};

#define SPECVM_STATUS_TRACKING	0x1

struct specvm_status {
	__u32 abi_version;
	__u32 flags;			/* SPECVM_STATUS_* */
	__u64 features;			/* SPECVM_FEATURE_* */
	struct specvm_page page;

	/* Valid while tracking */
	struct specvm_marks floor;
	__u32 state_map_id;
	__u32 socket_map_id;
};

#define SPECVM_IOC_MAGIC	0xb9

#define SPECVM_IOC_STATUS	_IOR(SPECVM_IOC_MAGIC, 0x00, struct specvm_status)

/* Returns when all that the VM depends on now has committed. */
#define SPECVM_IOC_BARRIER	_IO(SPECVM_IOC_MAGIC, 0x01)

/*
 * Starts hints; the links must be attached already.  The state map is filled in
 * from here on, and the floor starts at the latest marks, which covers all that
 * the tracker has missed.  Needs CAP_SYS_ADMIN.  EBUSY: there is a tracker.
 */
#define SPECVM_IOC_TRACK	_IOW(SPECVM_IOC_MAGIC, 0x02, struct specvm_tracker)

/* Ends hints, then lets go of maps and links.  ENOENT: there is no tracker. */
#define SPECVM_IOC_UNTRACK	_IO(SPECVM_IOC_MAGIC, 0x03)

/*
 * Runs a tp_btf program, whose descriptor is the argument, at its tracepoint and
 * without preemption: sys_enter, sys_exit, sched_process_exit or
 * io_uring_submit_req.  It ends when this file is closed, unless that has started
 * a tracker meanwhile, which then has it.  Needs CAP_SYS_ADMIN.
 */
#define SPECVM_IOC_HOOK		_IO(SPECVM_IOC_MAGIC, 0x04)

/* The numbers of specvm-mounts.h */
#define SPECVM_IOC_MOUNTS_FIRST	0x40
#define SPECVM_IOC_MOUNTS_LAST	0x4f

/* specvm-calls.h has 0x50. */

#endif
