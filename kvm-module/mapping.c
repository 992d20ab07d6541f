// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * The mappings of a region: faults, write protection and discarding.
 *
 * KVM follows these page tables through its MMU notifier, and DMA pins pages
 * through them, so every first write comes by cow_page_mkwrite().
 */

#include <linux/pagemap.h>

#include "region.h"

#ifndef CONFIG_MAPPING_DIRTY_HELPERS
#error "specvm-cow needs a kernel with CONFIG_MAPPING_DIRTY_HELPERS, which DRM_VMWGFX selects"
#endif

/*
 * Each range costs a TLB flush and a call of the MMU notifiers, but KVM drops
 * its own mappings of all of a range.  So only short gaps are bridged.
 */
#define BRIDGED_GAP_PAGES	64
#define LONGEST_RANGE_PAGES	SZ_32K

/* A hole gets its page from the first of the threads that fault on it. */
static struct page *live_page(struct cow_region *region, unsigned long index)
{
	struct cow_slot *slot = &region->slots[index];
	struct page *page = READ_ONCE(slot->live);
	struct page *rival;

	if (page)
		return page;
	page = cow_alloc_page(region, GFP_KERNEL_ACCOUNT | __GFP_ZERO);
	if (!page)
		return NULL;
	rival = cmpxchg(&slot->live, NULL, page);
	if (rival) {
		put_page(page);
		return rival;
	}
	atomic_long_inc(&region->resident);
	return page;
}

/* Both handlers return the page locked, and it stays so until it is mapped. */
static vm_fault_t cow_fault(struct vm_fault *vmf)
{
	struct cow_region *region = vmf->vma->vm_private_data;
	struct page *page;

	if (vmf->pgoff >= region->pages)
		return VM_FAULT_SIGBUS;

	down_read(&region->lock);
	page = live_page(region, vmf->pgoff);
	if (page) {
		get_page(page);
		lock_page(page);
		vmf->page = page;
	}
	up_read(&region->lock);
	return page ? VM_FAULT_LOCKED : VM_FAULT_OOM;
}

static vm_fault_t cow_page_mkwrite(struct vm_fault *vmf)
{
	struct cow_region *region = vmf->vma->vm_private_data;
	vm_fault_t ret = VM_FAULT_LOCKED;

	down_read(&region->lock);
	lock_page(vmf->page);
	if (vmf->page != READ_ONCE(region->slots[vmf->pgoff].live)) {
		ret = VM_FAULT_NOPAGE;	/* discarded meanwhile */
	} else if (cow_save(region, vmf->pgoff, GFP_KERNEL_ACCOUNT)) {
		ret = VM_FAULT_OOM;
	} else {
		cow_set_add(&region->writable, vmf->pgoff);
		cow_set_add(&region->changed, vmf->pgoff);
	}
	if (ret != VM_FAULT_LOCKED)
		unlock_page(vmf->page);
	up_read(&region->lock);
	return ret;
}

/* mprotect() makes a dirty entry writable again without a fault. */
static int cow_mprotect(struct vm_area_struct *vma, unsigned long start, unsigned long end,
			unsigned long flags)
{
	return -EINVAL;
}

static const struct vm_operations_struct cow_vm_ops = {
	.fault = cow_fault,
	.page_mkwrite = cow_page_mkwrite,
	.mprotect = cow_mprotect,
};

int cow_mmap(struct cow_region *region, struct vm_area_struct *vma)
{
	/* VM_MIXEDMAP keeps away NUMA balancing, which does as mprotect() does. */
	vm_flags_t flags = VM_MIXEDMAP | VM_DONTEXPAND | VM_DONTCOPY;
	unsigned long pages = cow_size(region);

	if (!pages)
		return -ENXIO;
	if (!(vma->vm_flags & VM_SHARED) || vma->vm_pgoff >= pages ||
	    vma_pages(vma) > pages - vma->vm_pgoff)
		return -EINVAL;

#ifdef HAVE_VM_FLAGS_SET
	vm_flags_set(vma, flags);
#else
	vma->vm_flags |= flags;
#endif
	vma->vm_ops = &cow_vm_ops;
	vma->vm_private_data = region;
	return 0;
}

/*
 * Any reference besides ours and those of page tables.  Before Linux 6.5,
 * O_DIRECT takes plain references, so folio_maybe_dma_pinned() is not enough.
 */
static bool page_is_pinned(struct page *page)
{
	/* No accessor of the map count is in every kernel, and ours are small pages. */
	int mapped = atomic_read(&page->_mapcount) + 1;

	return page_ref_count(page) > 1 + mapped;
}

/* Protects the writable pages from @first, which is one, and says where it stopped. */
static unsigned long protect_range(struct cow_region *region, unsigned long first,
				   unsigned long limit, long *count)
{
	unsigned long *writable = region->writable.bits;
	unsigned long end = first;
	unsigned long index = first;
	long protected = 0;

	limit = min(limit, first + LONGEST_RANGE_PAGES);
	for_each_set_bit_from(index, writable, limit) {
		if (index - end > BRIDGED_GAP_PAGES)
			break;
		/* A fault that has left our handler may not have set its entry yet. */
		folio_wait_locked(page_folio(region->slots[index].live));
		end = index + 1;
		++*count;
	}

	wp_shared_mapping_range(&region->mapping, first, end - first);

	/* A pin from now on needs a fault.  Earlier ones show in the counts. */
	smp_mb();
	index = first;
	for_each_set_bit_from(index, writable, end) {
		if (!page_is_pinned(region->slots[index].live)) {
			__clear_bit(index, writable);
			protected++;
		}
	}
	atomic_long_sub(protected, &region->writable.count);
	return end;
}

long cow_protect(struct cow_region *region, unsigned long first, unsigned long end)
{
	long count = 0;

	lockdep_assert_held_write(&region->lock);
	while ((first = find_next_bit(region->writable.bits, end, first)) < end) {
		first = protect_range(region, first, end, &count);
		cond_resched();
	}
	return count;
}

static void discard_range(struct cow_region *region, unsigned long first, unsigned long end)
{
	for (unsigned long index = first; index < end; index++) {
		if (region->slots[index].live)
			folio_wait_locked(page_folio(region->slots[index].live));
	}

	unmap_mapping_range(&region->mapping, (loff_t)first << PAGE_SHIFT,
			    (loff_t)(end - first) << PAGE_SHIFT, 1);

	for (unsigned long index = first; index < end; index++) {
		struct page *page = region->slots[index].live;

		if (page) {
			WRITE_ONCE(region->slots[index].live, NULL);
			put_page(page);
			atomic_long_dec(&region->resident);
			cow_set_remove(&region->writable, index);
			cow_set_add(&region->changed, index);
		}
	}
}

long cow_discard(struct cow_region *region, unsigned long first, unsigned long end)
{
	lockdep_assert_held_write(&region->lock);
	if (region->nr_checkpoints)
		return -EBUSY;

	for (; first < end; first += LONGEST_RANGE_PAGES) {
		discard_range(region, first, min(end, first + LONGEST_RANGE_PAGES));
		cond_resched();
	}
	return 0;
}
