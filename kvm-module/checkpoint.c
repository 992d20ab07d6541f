// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * Checkpoints, and the copies of pages that they need.
 *
 * Checkpoints have rising sequence numbers, and a copy has that of the
 * checkpoint which was the newest when it was made.  A page at a checkpoint is
 * its oldest copy that is not older than the checkpoint, or else the live page.
 */

#include <linux/highmem.h>
#include <linux/memcontrol.h>
#include <linux/moduleparam.h>
#include <linux/pagemap.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>
#include <linux/uaccess.h>

#include "region.h"

static unsigned long max_saved_mb;
module_param(max_saved_mb, ulong, 0644);
MODULE_PARM_DESC(max_saved_mb,
		 "Refuse checkpoints while all copies take this much (0: half of the host's RAM)");

static atomic_long_t all_copies;

struct cow_checkpoint {
	struct list_head link;
	u64 id;
	u64 sequence;
	/* Those from @sequence up to that of the next checkpoint. */
	struct list_head copies;
	unsigned long nr_copies;
};

struct cow_copy {
	struct list_head link;		/* in a checkpoint */
	struct hlist_node chain;	/* in the slot */
	u64 sequence;
	unsigned long index;
	struct page *page;		/* NULL for zeroes */
};

static struct cow_checkpoint *checkpoint_newest(struct cow_region *region)
{
	if (list_empty(&region->checkpoints))
		return NULL;
	return list_last_entry(&region->checkpoints, struct cow_checkpoint, link);
}

static struct cow_checkpoint *checkpoint_find(struct cow_region *region, u64 id)
{
	struct cow_checkpoint *checkpoint;

	list_for_each_entry(checkpoint, &region->checkpoints, link) {
		if (checkpoint->id == id)
			return checkpoint;
	}
	return NULL;
}

/* The copy at @node, if that was made since @checkpoint. */
static struct cow_copy *copy_since(struct hlist_node *node, struct cow_checkpoint *checkpoint)
{
	struct cow_copy *copy = hlist_entry_safe(node, struct cow_copy, chain);

	return copy && copy->sequence >= checkpoint->sequence ? copy : NULL;
}

static struct cow_copy *copy_new(struct cow_region *region, struct page *live, gfp_t gfp)
{
	struct mem_cgroup *former = set_active_memcg(region->memcg);
	struct cow_copy *copy = kzalloc(sizeof(*copy), gfp);

	set_active_memcg(former);
	if (!copy)
		return NULL;
	if (memchr_inv(page_address(live), 0, PAGE_SIZE)) {
		copy->page = cow_alloc_page(region, gfp);
		if (!copy->page) {
			kfree(copy);
			return NULL;
		}
		copy_highpage(copy->page, live);
	}
	atomic_long_inc(&all_copies);
	return copy;
}

static void copy_free(struct cow_checkpoint *checkpoint, struct cow_copy *copy)
{
	list_del(&copy->link);
	hlist_del(&copy->chain);
	checkpoint->nr_copies--;
	atomic_long_dec(&all_copies);
	if (copy->page)
		put_page(copy->page);
	kfree(copy);
}

int cow_save(struct cow_region *region, unsigned long index, gfp_t gfp)
{
	struct cow_checkpoint *newest = checkpoint_newest(region);
	struct cow_slot *slot = &region->slots[index];
	struct cow_copy *copy;

	if (!newest || copy_since(slot->copies.first, newest))
		return 0;
	copy = copy_new(region, slot->live, gfp);
	if (!copy)
		return -ENOMEM;
	copy->sequence = newest->sequence;
	copy->index = index;
	hlist_add_head(&copy->chain, &slot->copies);

	spin_lock(&region->copies_lock);
	list_add_tail(&copy->link, &newest->copies);
	newest->nr_copies++;
	spin_unlock(&region->copies_lock);
	return 0;
}

/* Frees @checkpoint, whose copies @heir takes over. */
static void checkpoint_free(struct cow_region *region, struct cow_checkpoint *checkpoint,
			    struct cow_checkpoint *heir)
{
	if (heir) {
		list_splice_tail(&checkpoint->copies, &heir->copies);
		heir->nr_copies += checkpoint->nr_copies;
	}
	list_del(&checkpoint->link);
	region->nr_checkpoints--;
	kfree(checkpoint);
}

static void checkpoint_release(struct cow_region *region, struct cow_checkpoint *checkpoint)
{
	struct cow_checkpoint *previous = NULL;
	struct cow_copy *copy, *next;

	if (!list_is_first(&checkpoint->link, &region->checkpoints))
		previous = list_prev_entry(checkpoint, link);

	list_for_each_entry_safe(copy, next, &checkpoint->copies, link) {
		if (!previous || copy_since(copy->chain.next, previous))
			copy_free(checkpoint, copy);
		cond_resched();
	}
	checkpoint_free(region, checkpoint, previous);
}

/*
 * A fault cannot be refused without ending the VM, so the limit is checked
 * only here.  One checkpoint adds a copy of its region at most.
 */
static bool copies_are_at_limit(void)
{
	unsigned long limit_mb = READ_ONCE(max_saved_mb);
	unsigned long copies = atomic_long_read(&all_copies);

	if (limit_mb)
		return copies >> (20 - PAGE_SHIFT) >= limit_mb;
	return copies >= totalram_pages() / 2;
}

long cow_checkpoint(struct cow_region *region, u64 id)
{
	struct cow_checkpoint *checkpoint;
	unsigned long index;
	long protected;

	if (checkpoint_find(region, id))
		return -EEXIST;
	if (region->nr_checkpoints >= SPECVM_COW_MAX_CHECKPOINTS)
		return -EMLINK;
	/* Epochs can release a checkpoint, and its copies, only after taking the next. */
	if (region->nr_checkpoints != 1 && copies_are_at_limit())
		return -ENOSPC;
	checkpoint = kzalloc(sizeof(*checkpoint), COW_GFP_IOCTL);
	if (!checkpoint)
		return -ENOMEM;

	checkpoint->id = id;
	checkpoint->sequence = ++region->last_sequence;
	INIT_LIST_HEAD(&checkpoint->copies);
	list_add_tail(&checkpoint->link, &region->checkpoints);
	region->nr_checkpoints++;

	protected = cow_protect(region, 0, region->pages);
	if (!atomic_long_read(&region->writable.count))
		return protected;

	/* What is left is pinned, and can change without a fault. */
	for_each_set_bit(index, region->writable.bits, region->pages) {
		if (cow_save(region, index, COW_GFP_IOCTL)) {
			checkpoint_release(region, checkpoint);
			return -ENOMEM;
		}
		cond_resched();
	}
	return protected;
}

/* Copying into the live page leaves every mapping of it, KVM's too, as it is. */
static void copy_put_back(struct cow_region *region, struct cow_copy *copy)
{
	struct page *live = region->slots[copy->index].live;

	if (copy->page)
		copy_highpage(live, copy->page);
	else
		clear_highpage(live);
	cow_set_add(&region->changed, copy->index);
}

long cow_rollback(struct cow_region *region, u64 id)
{
	struct cow_checkpoint *checkpoint = checkpoint_find(region, id);
	struct cow_copy *copy, *next;
	long restored = 0;

	if (!checkpoint)
		return -ENOENT;
	while (!list_is_last(&checkpoint->link, &region->checkpoints))
		checkpoint_free(region, list_next_entry(checkpoint, link), checkpoint);

	list_for_each_entry_safe(copy, next, &checkpoint->copies, link) {
		if (copy_since(copy->chain.next, checkpoint)) {
			copy_free(checkpoint, copy);
		} else {
			copy_put_back(region, copy);
			restored++;
		}
		cond_resched();
	}

	/* Only a page that is still writable needs its copy, for the checkpoint before. */
	list_for_each_entry_safe(copy, next, &checkpoint->copies, link) {
		if (!test_bit(copy->index, region->writable.bits))
			copy_free(checkpoint, copy);
		cond_resched();
	}
	checkpoint_release(region, checkpoint);
	return restored;
}

long cow_release(struct cow_region *region, u64 id)
{
	struct cow_checkpoint *checkpoint = checkpoint_find(region, id);

	if (!checkpoint)
		return -ENOENT;
	checkpoint_release(region, checkpoint);
	return 0;
}

void cow_release_all(struct cow_region *region)
{
	while (region->nr_checkpoints)
		checkpoint_release(region, list_first_entry(&region->checkpoints,
							    struct cow_checkpoint, link));
}

void cow_count_copies(struct cow_region *region, struct specvm_cow_status *status)
{
	struct cow_checkpoint *checkpoint;

	list_for_each_entry(checkpoint, &region->checkpoints, link) {
		status->saved += checkpoint->nr_copies;
		status->saved_newest = checkpoint->nr_copies;
	}
	status->checkpoints = region->nr_checkpoints;
}

static bool copy_out_nofault(void __user *to, struct page *page)
{
	unsigned long left;

	pagefault_disable();
	left = page ? copy_to_user(to, page_address(page), PAGE_SIZE) : clear_user(to, PAGE_SIZE);
	pagefault_enable();
	return !left;
}

static int read_nofault(struct cow_slot *slot, struct cow_checkpoint *checkpoint, void __user *to)
{
	struct page *live = READ_ONCE(slot->live);
	struct cow_copy *oldest = NULL;
	struct cow_copy *copy;
	bool done;

	if (!live)
		return copy_out_nofault(to, NULL) ? 0 : -EAGAIN;

	/* A page without a copy is not writable, and cannot become so while locked. */
	lock_page(live);
	for (copy = copy_since(slot->copies.first, checkpoint); copy;
	     copy = copy_since(copy->chain.next, checkpoint))
		oldest = copy;
	done = copy_out_nofault(to, oldest ? oldest->page : live);
	unlock_page(live);
	return done ? !!oldest : -EAGAIN;
}

int cow_read_page(struct cow_region *region, u64 id, unsigned long index, void __user *to)
{
	for (;;) {
		struct cow_checkpoint *checkpoint;
		int ret = -ENOENT;

		down_read(&region->lock);
		checkpoint = checkpoint_find(region, id);
		if (checkpoint)
			ret = read_nofault(&region->slots[index], checkpoint, to);
		up_read(&region->lock);

		if (ret != -EAGAIN)
			return ret;
		if (fault_in_writeable(to, PAGE_SIZE))
			return -EFAULT;
		if (fatal_signal_pending(current))
			return -EINTR;
	}
}
