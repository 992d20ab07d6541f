/* SPDX-License-Identifier: GPL-2.0-or-later WITH Linux-syscall-note */
/*
 * /dev/specvm-cow: memory with checkpoints, kept by copy-on-write.
 *
 * Each open file is one region.  Give it a size, and map it shared.  The first
 * write to a page after a checkpoint saves the old contents, whether it comes
 * from a thread, a vCPU or DMA.  SEEK_HOLE and SEEK_DATA find untouched pages.
 *
 * Sizes and positions are in pages.  A call that fails changes nothing that a
 * view or the mapping shows.  Besides the errors named below, each can give
 * EFAULT, ENOMEM, EINVAL for a bad argument and ENXIO before there is a size.
 */
#ifndef _UAPI_SPECVM_COW_H
#define _UAPI_SPECVM_COW_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define SPECVM_COW_DEVICE		"/dev/specvm-cow"
#define SPECVM_COW_VERSION		1
#define SPECVM_COW_MAX_CHECKPOINTS	1024

struct specvm_cow_create {
	__u32 version;		/* SPECVM_COW_VERSION */
	__u32 flags;		/* 0 */
	__u64 pages;
};

struct specvm_cow_range {
	__u64 first;
	__u64 count;
};

struct specvm_cow_read {
	__u64 checkpoint;
	struct specvm_cow_range range;
	__u64 buffer;		/* address of range.count pages */
};

struct specvm_cow_bitmap {
	__u64 address;		/* one bit a page, in 64-bit words */
	__u64 words;		/* just enough for the region */
};

struct specvm_cow_status {
	__u64 resident;		/* have been touched, and not discarded */
	__u64 writable;		/* the next checkpoint must protect */
	__u64 changed;		/* SPECVM_COW_TAKE_CHANGED would give */
	__u64 saved;		/* copies, for all checkpoints */
	__u64 saved_newest;	/* of those, made for the newest checkpoint */
	__u64 checkpoints;
};

#define SPECVM_COW_IOCTL 0xBC

/*
 * Gives the region its size, once.  EEXIST: it has one.  E2BIG: the host has
 * less memory.  EPROTO: the module does not speak this version.
 */
#define SPECVM_COW_CREATE	_IOW(SPECVM_COW_IOCTL, 0, struct specvm_cow_create)

/*
 * Takes a checkpoint under an id of the caller's choice, and returns how many
 * pages it had to protect.  A page that is pinned, as for DMA, is copied now.
 * EEXIST: the id is in use.  EMLINK: too many checkpoints.  ENOSPC: the copies
 * of all regions have reached the module's max_saved_mb.  A region that has
 * just one checkpoint may always take a second.
 */
#define SPECVM_COW_CHECKPOINT	_IOW(SPECVM_COW_IOCTL, 1, __u64)

/*
 * Puts back the pages of a checkpoint, releases it and all later ones, and
 * returns how many pages that was.  Nothing may write meanwhile.  Needs no
 * memory.  ENOENT, here and below: there is no such checkpoint.
 */
#define SPECVM_COW_ROLLBACK	_IOW(SPECVM_COW_IOCTL, 2, __u64)

/* Gives up one checkpoint, which may be any.  Needs no memory. */
#define SPECVM_COW_RELEASE	_IOW(SPECVM_COW_IOCTL, 3, __u64)

/*
 * Reads pages as they were at a checkpoint, while others write to the region.
 * Returns how many of them may have changed since.
 */
#define SPECVM_COW_READ		_IOW(SPECVM_COW_IOCTL, 4, struct specvm_cow_read)

/*
 * Write-protects a range, which the next checkpoint then need not, and returns
 * how many of its pages were writable.  Others may write meanwhile.
 */
#define SPECVM_COW_PROTECT	_IOW(SPECVM_COW_IOCTL, 5, struct specvm_cow_range)

/*
 * Gives the pages that may have changed since the last call.  A page is given
 * again and again until it has been write-protected.
 */
#define SPECVM_COW_TAKE_CHANGED	_IOW(SPECVM_COW_IOCTL, 6, struct specvm_cow_bitmap)

/* Frees a range, which then reads as zeroes.  EBUSY: there is a checkpoint. */
#define SPECVM_COW_DISCARD	_IOW(SPECVM_COW_IOCTL, 7, struct specvm_cow_range)

#define SPECVM_COW_STATUS	_IOR(SPECVM_COW_IOCTL, 8, struct specvm_cow_status)

#endif
