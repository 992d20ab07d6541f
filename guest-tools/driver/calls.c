// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * Calls to the host's resolvers.
 *
 * The host takes its checkpoint while a caller sleeps here, so a rollback needs
 * nothing of us.  A VM that has moved finds a device that knows of no call, and
 * each caller then makes its own again; the device ignores one that it has.
 */
#include <linux/dma-mapping.h>
#include <linux/gfp.h>
#include <linux/io.h>
#include <linux/slab.h>
#include <linux/spinlock.h>
#include <linux/uaccess.h>
#include <linux/wait.h>

#include "calls.h"

static_assert(PAGE_SIZE == SPECVM_CALL_PAGE_SIZE);

struct specvm_caller {
	struct device *device;
	struct specvm_call *call;
	dma_addr_t call_dma;
	unsigned int page_count;
	void *pages[];
};

/* Guards the next three.  No register is touched without it. */
static DEFINE_SPINLOCK(specvm_calls_lock);
static struct specvm_device *specvm_calls_dev;	/* NULL while unbound */
static bool specvm_calls_suspended;
static unsigned int specvm_callers;

static atomic_t specvm_resumes;
static DECLARE_WAIT_QUEUE_HEAD(specvm_answers);
static DECLARE_WAIT_QUEUE_HEAD(specvm_no_callers);

void specvm_calls_interrupt(u64 causes)
{
	if (causes & SPECVM_IRQ_RESUMED)
		atomic_inc(&specvm_resumes);
	if (causes & (SPECVM_IRQ_RESUMED | SPECVM_IRQ_ANSWERED))
		wake_up_all(&specvm_answers);
}

void specvm_calls_resume(struct specvm_device *dev)
{
	spin_lock(&specvm_calls_lock);
	specvm_calls_dev = dev;
	specvm_calls_suspended = false;
	spin_unlock(&specvm_calls_lock);
	specvm_calls_interrupt(SPECVM_IRQ_RESUMED);
}

void specvm_calls_suspend(struct specvm_device *dev)
{
	spin_lock(&specvm_calls_lock);
	specvm_calls_suspended = true;
	writeq(0, dev->regs + SPECVM_REG_CANCEL);
	spin_unlock(&specvm_calls_lock);
}

void specvm_calls_detach(void)
{
	spin_lock(&specvm_calls_lock);
	specvm_calls_dev = NULL;
	spin_unlock(&specvm_calls_lock);
	specvm_calls_interrupt(SPECVM_IRQ_RESUMED);
	wait_event(specvm_no_callers, !READ_ONCE(specvm_callers));
}

/* The device stays bound until specvm_calls_leave(). */
static struct device *specvm_calls_enter(void)
{
	struct device *device = NULL;

	spin_lock(&specvm_calls_lock);
	if (specvm_calls_dev) {
		device = &specvm_calls_dev->pdev->dev;
		WRITE_ONCE(specvm_callers, specvm_callers + 1);
	}
	spin_unlock(&specvm_calls_lock);
	return device;
}

static void specvm_calls_leave(void)
{
	spin_lock(&specvm_calls_lock);
	WRITE_ONCE(specvm_callers, specvm_callers - 1);
	spin_unlock(&specvm_calls_lock);
	wake_up(&specvm_no_callers);
}

/* Takes the question, and as many more pages as the answer may need. */
static int specvm_caller_fill(struct specvm_caller *caller, unsigned int count,
			      const struct specvm_call_args *args)
{
	const char __user *question = u64_to_user_ptr(args->question);
	size_t left = args->request.question_length;

	while (caller->page_count < count) {
		void *page = (void *)__get_free_page(GFP_KERNEL_ACCOUNT);
		size_t size = min_t(size_t, left, PAGE_SIZE);
		dma_addr_t dma;

		if (!page)
			return -ENOMEM;
		if (copy_from_user(page, question, size)) {
			free_page((unsigned long)page);
			return -EFAULT;
		}
		dma = dma_map_single(caller->device, page, PAGE_SIZE, DMA_BIDIRECTIONAL);
		if (dma_mapping_error(caller->device, dma)) {
			free_page((unsigned long)page);
			return -ENOMEM;
		}
		caller->call->pages[caller->page_count] = dma;
		caller->pages[caller->page_count++] = page;
		question += size;
		left -= size;
	}
	return 0;
}

/* Gives the caller the first @left bytes, and frees all pages. */
static int specvm_caller_empty(struct specvm_caller *caller, char __user *answer,
			       size_t left)
{
	unsigned int i;
	int ret = 0;

	for (i = 0; i < caller->page_count; i++) {
		size_t size = min_t(size_t, left, PAGE_SIZE);

		dma_unmap_single(caller->device, caller->call->pages[i], PAGE_SIZE,
				 DMA_BIDIRECTIONAL);
		if (size && copy_to_user(answer, caller->pages[i], size))
			ret = -EFAULT;
		free_page((unsigned long)caller->pages[i]);
		answer += size;
		left -= size;
	}
	return ret;
}

static bool specvm_caller_has_reply(const struct specvm_caller *caller)
{
	return READ_ONCE(caller->call->reply.outcome) != SPECVM_PENDING;
}

static int specvm_caller_submit(struct specvm_caller *caller)
{
	struct specvm_device *dev;
	int ret = 0;

	spin_lock(&specvm_calls_lock);
	dev = specvm_calls_dev;
	if (!dev)
		ret = -ENODEV;
	else if (!specvm_calls_suspended)
		writeq(caller->call_dma, dev->regs + SPECVM_REG_CALL);
	spin_unlock(&specvm_calls_lock);
	return ret;
}

static void specvm_caller_cancel(struct specvm_caller *caller)
{
	spin_lock(&specvm_calls_lock);
	if (!specvm_calls_suspended) {
		writeq(caller->call_dma, specvm_calls_dev->regs + SPECVM_REG_CANCEL);
		readq(specvm_calls_dev->regs + SPECVM_REG_FEATURES);
	}
	spin_unlock(&specvm_calls_lock);
}

/*
 * A handled signal does not end the wait: a restart would ask again, and under
 * a quick timer for ever.  The device is done with the call on return.
 */
static int specvm_caller_wait(struct specvm_caller *caller)
{
	const unsigned int state = TASK_KILLABLE | TASK_FREEZABLE;
	int resumes, ret;

	do {
		resumes = atomic_read(&specvm_resumes);
		ret = specvm_caller_submit(caller);
		if (!ret)
			ret = wait_event_state(specvm_answers,
					       specvm_caller_has_reply(caller) ||
					       atomic_read(&specvm_resumes) != resumes,
					       state);
		if (ret) {
			specvm_caller_cancel(caller);
			return ret;
		}
	} while (!specvm_caller_has_reply(caller));

	/* The device has written the outcome last. */
	dma_rmb();
	return 0;
}

static int specvm_call_device(struct device *device, struct specvm_call_args *args)
{
	size_t size = max(args->request.question_length, args->request.capacity);
	unsigned int count = DIV_ROUND_UP(size, PAGE_SIZE);
	struct specvm_caller *caller;
	size_t length = 0;
	int ret, copied;

	caller = kzalloc(struct_size(caller, pages, count), GFP_KERNEL_ACCOUNT);
	if (!caller)
		return -ENOMEM;
	caller->device = device;
	caller->call = dma_alloc_coherent(device, sizeof(*caller->call), &caller->call_dma,
					  GFP_KERNEL);
	if (!caller->call) {
		kfree(caller);
		return -ENOMEM;
	}
	caller->call->request = args->request;

	ret = specvm_caller_fill(caller, count, args) ?: specvm_caller_wait(caller);
	if (!ret) {
		args->reply = caller->call->reply;
		if (args->reply.outcome != SPECVM_TOO_LARGE)
			length = min(args->reply.length, args->request.capacity);
	}
	copied = specvm_caller_empty(caller, u64_to_user_ptr(args->answer), length);
	dma_free_coherent(device, sizeof(*caller->call), caller->call, caller->call_dma);
	kfree(caller);
	return ret ?: copied;
}

long specvm_call(struct specvm_call_args __user *argp)
{
	struct specvm_call_args args;
	struct device *device;
	int ret;

	if (copy_from_user(&args, argp, sizeof(args)))
		return -EFAULT;
	if (args.request.question_length > SPECVM_QUESTION_MAX ||
	    args.request.capacity > SPECVM_ANSWER_MAX)
		return -EMSGSIZE;

	device = specvm_calls_enter();
	if (!device)
		return -ENODEV;
	ret = specvm_call_device(device, &args);
	specvm_calls_leave();

	if (!ret && copy_to_user(&argp->reply, &args.reply, sizeof(args.reply)))
		ret = -EFAULT;
	return ret;
}
