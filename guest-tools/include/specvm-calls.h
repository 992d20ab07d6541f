/* SPDX-License-Identifier: GPL-2.0-or-later WITH Linux-syscall-note */
/*
 * Calls: a guest's questions to the host's resolvers, as the device takes them
 * and as the Linux driver does.  docs/guest-abi.md is their manual.
 */
#ifndef SPECVM_CALLS_H
#define SPECVM_CALLS_H

#include "specvm-abi.h"

#define SPECVM_RESOLVER_SIZE	32	/* with the NUL */
#define SPECVM_QUESTION_MAX	65536
#define SPECVM_ANSWER_MAX	1048576

enum specvm_operation {
	SPECVM_CALL_ASK = 1,
	SPECVM_CALL_ABORT,
	SPECVM_CALL_LIST,		/* answers with struct specvm_listed[] */
};

#define SPECVM_CALL_EXACT	0x1	/* wait for the real answer */

/* What the caller wants. */
struct specvm_request {
	__u32 operation;
	__u32 flags;			/* SPECVM_CALL_EXACT */
	__u32 question_length;
	__u32 capacity;			/* for the answer */
	__u64 prediction;		/* to abort; 0: the newest */
	char resolver[SPECVM_RESOLVER_SIZE];
};

enum specvm_outcome {
	SPECVM_PENDING,
	SPECVM_ANSWERED,

	/* From the resolver.  The answer is its explanation, cut to fit. */
	SPECVM_NO_RESOLVER,
	SPECVM_REFUSED,
	SPECVM_FAILED,

	SPECVM_DISABLED,		/* the host has not opted in */
	SPECVM_MALFORMED,
	SPECVM_BUSY,			/* too many calls, bytes or calls a second */
	SPECVM_NO_CONTROLLER,
	SPECVM_TIMED_OUT,
	SPECVM_TOO_LARGE,		/* @length is the capacity that it needs */
	SPECVM_NOT_OPEN,		/* no such prediction is */
	SPECVM_ENCLOSES_OTHERS,		/* an abort would undo the host's own */
};

/* The VM has come back to this call, after a prediction for it has failed. */
#define SPECVM_REPLY_CORRECTED	0x1

/* What the device writes, @outcome last. */
struct specvm_reply {
	__u64 prediction;		/* its explicit mark; 0: the answer is real */
	__u32 length;
	__u32 flags;			/* SPECVM_REPLY_* */
	__u32 reserved;
	__u32 outcome;
};

#define SPECVM_CALL_PAGE_SIZE	4096
#define SPECVM_CALL_PAGES	(SPECVM_ANSWER_MAX / SPECVM_CALL_PAGE_SIZE)
#define SPECVM_CALL_ALIGN	8

/* The pages hold the question, and then the answer.  Unused ones are ignored. */
struct specvm_call {
	struct specvm_request request;
	struct specvm_reply reply;	/* all zero at first */
	__u64 pages[SPECVM_CALL_PAGES];
};

#define SPECVM_LISTED_PREDICTION	0x1

/* An open explicit speculation.  The oldest comes first. */
struct specvm_listed {
	__u64 mark;
	__u32 age_ms;
	__u32 flags;			/* SPECVM_LISTED_* */
};

#define SPECVM_LISTED_MAX	1024

/* The driver's node for a group.  It also takes SPECVM_IOC_BARRIER. */
#define SPECVM_PREDICT_PATH	"/dev/specvm-predict"

struct specvm_call_args {
	struct specvm_request request;
	__u64 question;			/* addresses in the caller */
	__u64 answer;
	struct specvm_reply reply;
};

/*
 * Returns 0 with any outcome but SPECVM_PENDING.  Only a fatal signal ends the
 * wait.  EMSGSIZE: a size is past its limit.
 */
#define SPECVM_IOC_CALL		_IOWR(SPECVM_IOC_MAGIC, 0x50, struct specvm_call_args)

#endif
