// SPDX-License-Identifier: GPL-2.0-or-later
/* /dev/specvm-cow: checks what user space asks for, and passes it on. */

#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/sched/signal.h>
#include <linux/uaccess.h>

#include "region.h"

static_assert(BITS_PER_LONG == 64, "bitmaps are passed as they are, and all RAM is mapped");

static bool range_is_within(struct cow_region *region, const struct specvm_cow_range *range)
{
	return range->first <= region->pages && range->count <= region->pages - range->first;
}

static long ioctl_create(struct cow_region *region, void __user *argument)
{
	struct specvm_cow_create create;
	int ret;

	if (copy_from_user(&create, argument, sizeof(create)))
		return -EFAULT;
	if (create.version != SPECVM_COW_VERSION)
		return -EPROTO;
	if (create.flags)
		return -EINVAL;

	down_write(&region->lock);
	ret = cow_region_set_size(region, create.pages);
	up_write(&region->lock);
	return ret;
}

static long ioctl_with_id(struct cow_region *region, void __user *argument,
			  long (*operation)(struct cow_region *region, u64 id))
{
	long ret;
	u64 id;

	if (copy_from_user(&id, argument, sizeof(id)))
		return -EFAULT;

	down_write(&region->lock);
	ret = operation(region, id);
	up_write(&region->lock);
	return ret;
}

static long ioctl_with_range(struct cow_region *region, void __user *argument,
			     long (*operation)(struct cow_region *region, unsigned long first,
					       unsigned long end))
{
	struct specvm_cow_range range;
	long ret;

	if (copy_from_user(&range, argument, sizeof(range)))
		return -EFAULT;
	if (!range_is_within(region, &range))
		return -EINVAL;

	down_write(&region->lock);
	ret = operation(region, range.first, range.first + range.count);
	up_write(&region->lock);
	return ret;
}

static long ioctl_read(struct cow_region *region, void __user *argument)
{
	struct specvm_cow_read read;
	long changed = 0;

	if (copy_from_user(&read, argument, sizeof(read)))
		return -EFAULT;
	if (!range_is_within(region, &read.range))
		return -EINVAL;

	for (u64 i = 0; i < read.range.count; i++) {
		int ret = cow_read_page(region, read.checkpoint, read.range.first + i,
					u64_to_user_ptr(read.buffer + i * PAGE_SIZE));

		if (ret < 0)
			return ret;
		changed += ret;
		if (fatal_signal_pending(current))
			return -EINTR;
		cond_resched();
	}
	return changed;
}

static long ioctl_take_changed(struct cow_region *region, void __user *argument)
{
	struct specvm_cow_bitmap bitmap;

	if (copy_from_user(&bitmap, argument, sizeof(bitmap)))
		return -EFAULT;
	if (bitmap.words != BITS_TO_LONGS(region->pages))
		return -EINVAL;
	return cow_take_changed(region, u64_to_user_ptr(bitmap.address));
}

static long ioctl_status(struct cow_region *region, void __user *argument)
{
	struct specvm_cow_status status = {};

	down_write(&region->lock);
	status.resident = atomic_long_read(&region->resident);
	status.writable = atomic_long_read(&region->writable.count);
	status.changed = atomic_long_read(&region->changed.count);
	cow_count_copies(region, &status);
	up_write(&region->lock);

	return copy_to_user(argument, &status, sizeof(status)) ? -EFAULT : 0;
}

static long device_ioctl(struct file *file, unsigned int command, unsigned long value)
{
	struct cow_region *region = file->private_data;
	void __user *argument = (void __user *)value;

	if (_IOC_TYPE(command) != SPECVM_COW_IOCTL)
		return -ENOTTY;
	if (command == SPECVM_COW_CREATE)
		return ioctl_create(region, argument);
	if (!cow_size(region))
		return -ENXIO;

	switch (command) {
	case SPECVM_COW_CHECKPOINT:
		return ioctl_with_id(region, argument, cow_checkpoint);
	case SPECVM_COW_ROLLBACK:
		return ioctl_with_id(region, argument, cow_rollback);
	case SPECVM_COW_RELEASE:
		return ioctl_with_id(region, argument, cow_release);
	case SPECVM_COW_READ:
		return ioctl_read(region, argument);
	case SPECVM_COW_PROTECT:
		return ioctl_with_range(region, argument, cow_protect);
	case SPECVM_COW_TAKE_CHANGED:
		return ioctl_take_changed(region, argument);
	case SPECVM_COW_DISCARD:
		return ioctl_with_range(region, argument, cow_discard);
	case SPECVM_COW_STATUS:
		return ioctl_status(region, argument);
	default:
		return -ENOTTY;
	}
}

/* There is nothing to read or write, so the position is only ever an answer. */
static loff_t device_llseek(struct file *file, loff_t offset, int whence)
{
	struct cow_region *region = file->private_data;
	unsigned long pages = cow_size(region);
	unsigned long found;

	if (whence != SEEK_DATA && whence != SEEK_HOLE)
		return -EINVAL;
	if (offset < 0 || offset >> PAGE_SHIFT >= pages)
		return -ENXIO;

	found = cow_find(region, offset >> PAGE_SHIFT, whence == SEEK_DATA);
	if (whence == SEEK_DATA && found == pages)
		return -ENXIO;
	return max(offset, (loff_t)found << PAGE_SHIFT);
}

static int device_mmap(struct file *file, struct vm_area_struct *vma)
{
	return cow_mmap(file->private_data, vma);
}

static int device_open(struct inode *inode, struct file *file)
{
	struct cow_region *region;

	if (!(file->f_mode & FMODE_WRITE))
		return -EACCES;
	region = cow_region_new(inode);
	if (!region)
		return -ENOMEM;
	file->private_data = region;
	file->f_mapping = &region->mapping;
	return 0;
}

static int device_release(struct inode *inode, struct file *file)
{
	file->f_mapping = inode->i_mapping;
	cow_region_free(file->private_data);
	return 0;
}

/* A mapping holds the file, and the file holds the module. */
static const struct file_operations device_operations = {
	.owner = THIS_MODULE,
	.open = device_open,
	.release = device_release,
	.mmap = device_mmap,
	.llseek = device_llseek,
	.unlocked_ioctl = device_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "specvm-cow",
	.fops = &device_operations,
};
module_misc_device(device);

MODULE_DESCRIPTION("Guest RAM with copy-on-write checkpoints, for specvm");
MODULE_LICENSE("GPL");
