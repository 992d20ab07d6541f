// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * Runs those programs of the tracker whose tracepoints are in a task's context.
 *
 * The kernel skips a tracepoint's program that is running on this CPU already,
 * and Linux 7 lets other tasks preempt it.  So its own links would miss system
 * calls.  Here a program runs without preemption, and is never skipped.
 */
#include <linux/bpf.h>
#include <linux/filter.h>
#include <linux/list.h>
#include <linux/slab.h>
#include <linux/tracepoint.h>
#include <linux/version.h>

#include "driver.h"

struct io_kiocb;

struct specvm_hook {
	struct list_head node;
	const void *owner;
	struct bpf_prog *program;
	struct tracepoint *tracepoint;
	void *probe;
};

/* Under specvm_lock. */
static LIST_HEAD(hooks);

static void specvm_run(struct bpf_prog *program, void *first, u64 second)
{
	u64 arguments[] = { (uintptr_t)first, second };

	preempt_disable();
	rcu_read_lock();
	bpf_prog_run(program, arguments);
	rcu_read_unlock();
	preempt_enable();
}

static void specvm_probe_call(void *program, struct pt_regs *regs, long number)
{
	specvm_run(program, regs, number);
}

static void specvm_probe_request(void *program, struct io_kiocb *request)
{
	specvm_run(program, request, 0);
}

#if LINUX_VERSION_MAJOR == 6 && LINUX_VERSION_PATCHLEVEL < 16
static void specvm_probe_exit(void *program, struct task_struct *task)
{
	specvm_run(program, task, 0);
}
#else
static void specvm_probe_exit(void *program, struct task_struct *task, bool group_dead)
{
	specvm_run(program, task, group_dead);
}
#endif

static const struct {
	const char *name;
	void *probe;
} probes[] = {
	{ "sys_enter", specvm_probe_call },
	{ "sys_exit", specvm_probe_call },
	{ "sched_process_exit", specvm_probe_exit },
	{ "io_uring_submit_req", specvm_probe_request },
};

static void specvm_match_tracepoint(struct tracepoint *tracepoint, void *data)
{
	struct specvm_hook *hook = data;
	int i;

	if (strcmp(tracepoint->name, hook->program->aux->attach_func_name))
		return;
	for (i = 0; i < ARRAY_SIZE(probes); i++) {
		if (!strcmp(tracepoint->name, probes[i].name)) {
			hook->tracepoint = tracepoint;
			hook->probe = probes[i].probe;
		}
	}
}

static bool specvm_may_sleep(const struct bpf_prog *program)
{
#if LINUX_VERSION_MAJOR == 6
	return false;	/* no tracepoint's program does */
#else
	return program->sleepable;
#endif
}

/* The verifier has checked the program against the tracepoint that it names. */
static int specvm_hook_register(struct specvm_hook *hook)
{
	if (hook->program->expected_attach_type != BPF_TRACE_RAW_TP ||
	    specvm_may_sleep(hook->program))
		return -EINVAL;
	for_each_kernel_tracepoint(specvm_match_tracepoint, hook);
	if (!hook->tracepoint)
		return -EINVAL;
	return tracepoint_probe_register(hook->tracepoint, hook->probe, hook->program);
}

static void specvm_hook_free(struct specvm_hook *hook)
{
	bpf_prog_put(hook->program);
	kfree(hook);
}

int specvm_hook_add(const void *owner, int program_fd)
{
	struct bpf_prog *program = bpf_prog_get_type(program_fd, BPF_PROG_TYPE_TRACING);
	struct specvm_hook *hook;
	int ret;

	if (IS_ERR(program))
		return PTR_ERR(program);
	hook = kzalloc(sizeof(*hook), GFP_KERNEL);
	if (!hook) {
		bpf_prog_put(program);
		return -ENOMEM;
	}
	hook->owner = owner;
	hook->program = program;
	ret = specvm_hook_register(hook);
	if (ret)
		specvm_hook_free(hook);
	else
		list_add(&hook->node, &hooks);
	return ret;
}

void specvm_hooks_move(const void *from, const void *to)
{
	struct specvm_hook *hook;

	list_for_each_entry(hook, &hooks, node) {
		if (hook->owner == from)
			hook->owner = to;
	}
}

void specvm_hooks_remove(const void *owner)
{
	struct specvm_hook *hook, *next;
	LIST_HEAD(removed);

	list_for_each_entry_safe(hook, next, &hooks, node) {
		if (hook->owner == owner) {
			tracepoint_probe_unregister(hook->tracepoint, hook->probe, hook->program);
			list_move(&hook->node, &removed);
		}
	}
	if (!list_empty(&removed))
		tracepoint_synchronize_unregister();
	list_for_each_entry_safe(hook, next, &removed, node)
		specvm_hook_free(hook);
}
