// SPDX-License-Identifier: GPL-2.0-or-later
/* The life of a region, and what it knows of its pages. */

#include <linux/memcontrol.h>
#include <linux/sched/mm.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/vmalloc.h>

#include "region.h"

#define CHUNK_WORDS 64

struct cow_region *cow_region_new(struct inode *inode)
{
	struct cow_region *region = kzalloc(sizeof(*region), COW_GFP_IOCTL);

	if (!region)
		return NULL;
	init_rwsem(&region->lock);
	spin_lock_init(&region->copies_lock);
	INIT_LIST_HEAD(&region->checkpoints);
	address_space_init_once(&region->mapping);
	region->mapping.host = inode;
	region->mapping.a_ops = &empty_aops;
	region->memcg = get_mem_cgroup_from_mm(current->mm);
	return region;
}

static void region_free_tables(struct cow_region *region)
{
	vfree(region->slots);
	kvfree(region->writable.bits);
	kvfree(region->changed.bits);
	region->slots = NULL;
	region->writable.bits = NULL;
	region->changed.bits = NULL;
}

int cow_region_set_size(struct cow_region *region, u64 pages)
{
	size_t words = BITS_TO_LONGS(pages);

	lockdep_assert_held_write(&region->lock);
	if (region->pages)
		return -EEXIST;
	if (!pages)
		return -EINVAL;
	/* These pages cannot be swapped out. */
	if (pages > totalram_pages())
		return -E2BIG;

	region->slots = __vmalloc(pages * sizeof(*region->slots), COW_GFP_IOCTL | __GFP_ZERO);
	region->writable.bits = kvcalloc(words, sizeof(long), COW_GFP_IOCTL);
	region->changed.bits = kvcalloc(words, sizeof(long), COW_GFP_IOCTL);
	if (!region->slots || !region->writable.bits || !region->changed.bits) {
		region_free_tables(region);
		return -ENOMEM;
	}
	/* Pairs with cow_size(), whose callers hold no lock. */
	smp_store_release(&region->pages, pages);
	return 0;
}

void cow_region_free(struct cow_region *region)
{
	down_write(&region->lock);
	cow_release_all(region);
	cow_discard(region, 0, region->pages);
	up_write(&region->lock);

	region_free_tables(region);
	mem_cgroup_put(region->memcg);
	kfree(region);
}

/* Whoever takes the fault, the cgroup that opened the region pays. */
struct page *cow_alloc_page(struct cow_region *region, gfp_t gfp)
{
	struct mem_cgroup *former = set_active_memcg(region->memcg);
	struct page *page = alloc_page(gfp | __GFP_HARDWALL);

	set_active_memcg(former);
	return page;
}

/* What is still writable can change again without a fault, so it stays. */
static void take_words(struct cow_region *region, unsigned long *to, size_t first, size_t count)
{
	unsigned long *changed = region->changed.bits + first;
	unsigned long *writable = region->writable.bits + first;
	long gone = 0;

	down_write(&region->lock);
	for (size_t i = 0; i < count; i++) {
		to[i] = changed[i];
		if (to[i]) {
			gone += hweight_long(to[i] & ~writable[i]);
			changed[i] &= writable[i];
		}
	}
	atomic_long_sub(gone, &region->changed.count);
	up_write(&region->lock);
}

long cow_take_changed(struct cow_region *region, unsigned long __user *to)
{
	size_t words = BITS_TO_LONGS(region->pages);

	for (size_t first = 0; first < words; first += CHUNK_WORDS) {
		size_t count = min_t(size_t, words - first, CHUNK_WORDS);
		unsigned long chunk[CHUNK_WORDS];

		take_words(region, chunk, first, count);
		if (copy_to_user(to + first, chunk, count * sizeof(long))) {
			/* Some were taken in vain, and too many is always right. */
			down_write(&region->lock);
			bitmap_set(region->changed.bits, 0, region->pages);
			atomic_long_set(&region->changed.count, region->pages);
			up_write(&region->lock);
			return -EFAULT;
		}
		cond_resched();
	}
	return 0;
}

/* The first page from @from on that is, or is not, resident; else the size. */
unsigned long cow_find(struct cow_region *region, unsigned long from, bool resident)
{
	while (from < region->pages && !!READ_ONCE(region->slots[from].live) != resident) {
		if (++from % SZ_64K == 0)
			cond_resched();
	}
	return from;
}
