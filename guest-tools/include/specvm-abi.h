/* SPDX-License-Identifier: GPL-2.0-or-later WITH Linux-syscall-note */
/*
 * The interface between a guest and QEMU's specvm-pci device.
 * docs/guest-abi.md is its manual.  Integers are little-endian unless their
 * type says otherwise.
 */
#ifndef SPECVM_ABI_H
#define SPECVM_ABI_H

#ifndef __VMLINUX_H__
#include <linux/types.h>
#endif

#define SPECVM_PCI_VENDOR	0x1af4
#define SPECVM_PCI_DEVICE	0x10f5

/* Changes only if old drivers would break.  Additions get a feature bit. */
#define SPECVM_ABI_VERSION	1

#define SPECVM_FEATURE_FLOWS	0x1
#define SPECVM_FEATURE_MOUNTS	0x2
#define SPECVM_FEATURE_CALLS	0x4

/* The registers in BAR 0.  Each access is 64 bits wide. */
#define SPECVM_REG_VERSION	0x00	/* R */
#define SPECVM_REG_FEATURES	0x08	/* R */
#define SPECVM_REG_PAGE		0x10	/* RW: the shared page's address, or 0 */
#define SPECVM_REG_BUCKETS	0x18	/* RW: the size of the next flow table */
#define SPECVM_REG_TABLE	0x20	/* RW: the flow table's address, or 0 */
#define SPECVM_REG_DOORBELL	0x28	/* W: SPECVM_RING_* */
#define SPECVM_REG_IRQ_ENABLE	0x30	/* RW: SPECVM_IRQ_* */
#define SPECVM_REG_IRQ_STATUS	0x38	/* R: SPECVM_IRQ_*; reading clears it */
#define SPECVM_REG_MOUNTS	0x40	/* the window of specvm-mounts.h */
#define SPECVM_REG_MOUNTS_SIZE	0x40
#define SPECVM_REG_CALL		0x80	/* W: the address of a struct specvm_call */
#define SPECVM_REG_CANCEL	0x88	/* W: the same, or 0 for all calls */
#define SPECVM_BAR_SIZE		0x1000

/* Commit the latest marks now, and raise SPECVM_IRQ_COMMITTED on the way. */
#define SPECVM_RING_COMMIT	0x1

#define SPECVM_IRQ_COMMITTED	0x1
#define SPECVM_IRQ_RESUMED	0x2	/* the incarnation has changed */
#define SPECVM_IRQ_MOUNT_SYNC	0x4
#define SPECVM_IRQ_ANSWERED	0x8	/* a call that had to wait */

enum specvm_source {
	SPECVM_SOURCE_EXPLICIT,
	SPECVM_SOURCE_DISK,
	SPECVM_SOURCE_REPLICA,
	SPECVM_SOURCE_MOUNT,
	SPECVM_SOURCES,
};

/* Whatever the VM depends on at the moment that the output leaves it. */
#define SPECVM_MARK_ALL		(~0ULL)

/*
 * A dependency.  Zero depends on nothing, and two combine by taking the higher
 * mark of each source.  A mark keeps its meaning until the machine resets:
 * through rollbacks, takeovers, migrations and snapshots.
 */
struct specvm_marks {
	__u64 of[SPECVM_SOURCES];
};

/*
 * The shared page, which only the device writes, one whole member at a time.
 * A mark is in @latest before the guest can see anything that depends on it.
 */
struct specvm_page {
	struct specvm_marks latest;
	struct specvm_marks committed;	/* may lag */
	__u64 incarnation;		/* changes when the VM has gone back or moved */
	__u64 hinted_sources;		/* bits of the sources whose hints count */
	__u64 reserved[6];
};

#define SPECVM_PAGE_ALIGN	128

/* A TCP connection, as its packets are on the wire. */
struct specvm_flow {
	__be32 local[4];		/* IPv4 fills the first word; the rest is 0 */
	__be32 remote[4];
	__be16 local_port;
	__be16 remote_port;
	__u32 ip_version;		/* 4 or 6; 0 in a free entry */
};

/*
 * No packet of @flow that the guest has handed to a NIC depends on more than
 * @marks.  @sequence is odd while @flow is being replaced, and has changed
 * afterwards.  Marks may rise without that.
 */
struct specvm_hint {
	__u64 sequence;
	struct specvm_flow flow;
	struct specvm_marks marks;
};

#define SPECVM_BUCKET_HINTS	4
#define SPECVM_MAX_BUCKETS	65536

/* The flow table is an array of these, a power of two long. */
struct specvm_bucket {
	struct specvm_hint hints[SPECVM_BUCKET_HINTS];
};

#define SPECVM_TABLE_ALIGN	64

/* The low bits name the only bucket in which the device looks for @flow. */
static inline __u32 specvm_flow_hash(const struct specvm_flow *flow)
{
	__u64 words[sizeof(*flow) / sizeof(__u64)];
	__u64 hash = 0;
	unsigned int i;

	__builtin_memcpy(words, flow, sizeof(words));
	for (i = 0; i * sizeof(__u64) < sizeof(words); i++)
		hash = (hash ^ (hash >> 32) ^ words[i]) * 0x9e3779b97f4a7c15ULL;
	return hash >> 32;
}

#endif
