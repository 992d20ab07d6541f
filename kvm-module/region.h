/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A region: its live pages, and the copies that its checkpoints need.
 *
 * Two invariants carry everything:
 *  - A page that can be written, through a page table or a pin, is in @writable.
 *  - If there is a checkpoint, each page in @writable has a copy for the newest.
 *
 * Lock order: mmap_lock, region->lock, a live page's lock, region->copies_lock.
 * Faults take region->lock, so no user page may be faulted in under it.
 */
#ifndef _SPECVM_COW_REGION_H
#define _SPECVM_COW_REGION_H

#include <linux/bitmap.h>
#include <linux/fs.h>
#include <linux/mm.h>

#include "specvm-cow.h"

/* An ioctl should fail rather than call the OOM killer. */
#define COW_GFP_IOCTL (GFP_KERNEL_ACCOUNT | __GFP_RETRY_MAYFAIL | __GFP_NOWARN)

/* Changed with region->lock held for writing, or for reading plus a page lock. */
struct cow_slot {
	struct page *live;		/* NULL in a hole */
	struct hlist_head copies;	/* newest first */
};

struct cow_page_set {
	unsigned long *bits;
	atomic_long_t count;
};

struct cow_region {
	/* Held for reading by faults and views, else for writing. */
	struct rw_semaphore lock;
	/* Only lists the VMAs: the pages are in no page cache and on no LRU. */
	struct address_space mapping;
	struct mem_cgroup *memcg;

	unsigned long pages;		/* set once, after the three below */
	struct cow_slot *slots;
	struct cow_page_set writable;
	struct cow_page_set changed;
	atomic_long_t resident;

	struct list_head checkpoints;	/* oldest first */
	unsigned int nr_checkpoints;
	u64 last_sequence;
	/* Orders the faults that add to the newest checkpoint's copies. */
	spinlock_t copies_lock;
};

/* 0 until the region has its size. */
static inline unsigned long cow_size(struct cow_region *region)
{
	/* Pairs with cow_region_set_size(). */
	return smp_load_acquire(&region->pages);
}

static inline void cow_set_add(struct cow_page_set *set, unsigned long index)
{
	if (!test_and_set_bit(index, set->bits))
		atomic_long_inc(&set->count);
}

static inline void cow_set_remove(struct cow_page_set *set, unsigned long index)
{
	if (test_and_clear_bit(index, set->bits))
		atomic_long_dec(&set->count);
}

/* region.c */
struct cow_region *cow_region_new(struct inode *inode);
int cow_region_set_size(struct cow_region *region, u64 pages);
void cow_region_free(struct cow_region *region);
struct page *cow_alloc_page(struct cow_region *region, gfp_t gfp);
long cow_take_changed(struct cow_region *region, unsigned long __user *to);
unsigned long cow_find(struct cow_region *region, unsigned long from, bool resident);

/* mapping.c; the last two need region->lock for writing. */
int cow_mmap(struct cow_region *region, struct vm_area_struct *vma);
long cow_protect(struct cow_region *region, unsigned long first, unsigned long end);
long cow_discard(struct cow_region *region, unsigned long first, unsigned long end);

/* checkpoint.c; these need region->lock for writing. */
long cow_checkpoint(struct cow_region *region, u64 id);
long cow_rollback(struct cow_region *region, u64 id);
long cow_release(struct cow_region *region, u64 id);
void cow_release_all(struct cow_region *region);
void cow_count_copies(struct cow_region *region, struct specvm_cow_status *status);

/* Gives a page its copy for the newest checkpoint, if any.  Locks: see cow_slot. */
int cow_save(struct cow_region *region, unsigned long index, gfp_t gfp);

/* Takes region->lock itself.  Returns 1 if the page may have changed since. */
int cow_read_page(struct cow_region *region, u64 id, unsigned long index, void __user *to);

#endif
