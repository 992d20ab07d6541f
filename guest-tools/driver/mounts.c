// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * xsync mounts.
 *
 * What is registered is a superblock, so that binding, moving or lazily
 * unmounting it changes nothing.  No reference is kept, which would make umount
 * fail: an fsnotify mark tells when the superblock shuts down.
 */
#define pr_fmt(fmt) KBUILD_MODNAME ": " fmt

#include <linux/blkdev.h>
#include <linux/delay.h>
#include <linux/file.h>
#include <linux/fsnotify_backend.h>
#include <linux/io.h>
#include <linux/magic.h>
#include <linux/module.h>
#include <linux/reboot.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/version.h>
#include <linux/wait_bit.h>
#include <linux/xattr.h>

#include "driver.h"
#include "mounts.h"
#include "specvm-mounts.h"

struct xsync_mount {
	struct fsnotify_mark mark;
	struct super_block *sb;
	errseq_t errors_since;
	unsigned int slot;
	bool had_error; /* set without a lock */
};

/* Protects all below but the last three.  Nests inside s_umount. */
static DEFINE_MUTEX(mounts_lock);
static struct xsync_mount *mounts[SPECVM_MAX_MOUNTS];
static void __iomem *registers;
static struct file *agent;
static bool failed; /* for good: held output tells of writes that are lost */
static u64 syncs;
static struct fsnotify_group *group;

static atomic_t live_marks;
static bool sync_wanted;
static DECLARE_WAIT_QUEUE_HEAD(agent_queue);

static u32 mounts_agent_state(void)
{
	if (failed)
		return SPECVM_MOUNT_AGENT_FAILED;
	return agent ? SPECVM_MOUNT_AGENT_RUNNING : SPECVM_MOUNT_AGENT_ABSENT;
}

static unsigned int mounts_list(struct specvm_mount_list *list)
{
	unsigned int slot, count = 0;

	memset(list, 0, sizeof(*list));
	for (slot = 0; slot < SPECVM_MAX_MOUNTS; slot++) {
		if (mounts[slot]) {
			list->devices[slot] = mounts[slot]->sb->s_dev;
			list->used = slot + 1;
			count++;
		}
	}
	return count;
}

static void mounts_announce(void)
{
	struct specvm_mount_list list;
	unsigned int count = mounts_list(&list);

	lockdep_assert_held(&mounts_lock);
	if (registers) {
		writeq(mounts_agent_state(), registers + SPECVM_MOUNT_AGENT);
		/* A count of 0 would release what a failure must keep held. */
		writeq(count ?: failed, registers + SPECVM_MOUNT_COUNT);
	}
	specvm_publish_mounts(&list);
}

/* ext4 that has given up may still answer a sync with success. */
static bool mount_is_dead(struct xsync_mount *mount)
{
	struct dentry *root = mount->sb->s_root;

	/* Nothing outside ext4 shows whether an error aborted its journal. */
	if (READ_ONCE(mount->had_error))
		return true;
	/* After a forced shutdown, ext4 and XFS fail even this. */
	return root && __vfs_getxattr(root, d_inode(root), "trusted.specvm",
				      NULL, 0) == -EIO;
}

/* Ends a sync, whose result so far is @error. */
static void mount_flush(struct xsync_mount *mount, int error)
{
	struct super_block *sb = mount->sb;

	/* XFS sends no flush if its log is clean, as after an overwrite. */
	if (!error && !bdev_read_only(sb->s_bdev))
		error = blkdev_issue_flush(sb->s_bdev);
	if (!error)
		error = errseq_check(&sb->s_wb_err, mount->errors_since);
	if (!error && mount_is_dead(mount))
		error = -EIO;
	if (error && !failed) {
		pr_crit("xsync mount %s has lost writes (error %d); output is held until the next boot\n",
			sb->s_id, error);
		failed = true;
		__module_get(THIS_MODULE);
		mounts_announce();
	}
}

/* May drop mounts_lock for a while. */
static void mounts_sync_slot(unsigned int slot)
{
	struct xsync_mount *mount;

	/* An unmount has s_umount, and needs mounts_lock to empty the slot. */
	while ((mount = mounts[slot]) &&
	       !down_read_trylock(&mount->sb->s_umount)) {
		mutex_unlock(&mounts_lock);
		fsleep(USEC_PER_MSEC);
		mutex_lock(&mounts_lock);
	}
	if (mount) {
		mount_flush(mount, sync_filesystem(mount->sb));
		up_read(&mount->sb->s_umount);
	}
}

static int mounts_sync(void)
{
	unsigned int slot;
	u64 generation;

	lockdep_assert_held(&mounts_lock);
	WRITE_ONCE(sync_wanted, false);
	if (!registers)
		return -ENODEV;
	/* The device interrupts again for whatever this does not cover. */
	generation = readq(registers + SPECVM_MOUNT_BEGIN);
	for (slot = 0; slot < SPECVM_MAX_MOUNTS && !failed; slot++)
		mounts_sync_slot(slot);
	if (failed)
		return -EIO;
	if (!registers)
		return -ENODEV;
	writeq(generation, registers + SPECVM_MOUNT_SYNCED);
	syncs++;
	return 0;
}

/* generic_shutdown_super() has synced the file system, and holds s_umount. */
static void mount_shuts_down(struct fsnotify_mark *mark,
			     struct fsnotify_group *unused)
{
	struct xsync_mount *mount = container_of(mark, typeof(*mount), mark);

	mutex_lock(&mounts_lock);
	mount_flush(mount, 0);
	mounts[mount->slot] = NULL;
	mounts_announce();
	mutex_unlock(&mounts_lock);
	module_put(THIS_MODULE);
}

static void mount_free(struct fsnotify_mark *mark)
{
	kfree(container_of(mark, struct xsync_mount, mark));
	if (atomic_dec_and_test(&live_marks))
		wake_up_var(&live_marks);
}

static int mount_note_error(struct fsnotify_group *unused, u32 mask,
			    const void *data, int data_type, struct inode *dir,
			    const struct qstr *name, u32 cookie,
			    struct fsnotify_iter_info *marks)
{
	struct fsnotify_mark *mark = fsnotify_iter_sb_mark(marks);
	struct xsync_mount *mount = container_of(mark, typeof(*mount), mark);

	WRITE_ONCE(mount->had_error, true);
	return 0;
}

static const struct fsnotify_ops mount_mark_ops = {
	.handle_event = mount_note_error,
	.freeing_mark = mount_shuts_down,
	.free_mark = mount_free,
};

static int mount_watch(struct fsnotify_mark *mark, struct super_block *sb)
{
#if LINUX_VERSION_MAJOR == 6 && LINUX_VERSION_PATCHLEVEL < 8
	return fsnotify_add_mark(mark, &sb->s_fsnotify_marks,
				 FSNOTIFY_OBJ_TYPE_SB, 0, NULL);
#elif LINUX_VERSION_MAJOR == 6 && LINUX_VERSION_PATCHLEVEL < 10
	return fsnotify_add_mark(mark, &sb->s_fsnotify_marks,
				 FSNOTIFY_OBJ_TYPE_SB, 0);
#else
	return fsnotify_add_mark(mark, sb, FSNOTIFY_OBJ_TYPE_SB, 0);
#endif
}

static int mounts_add(struct super_block *sb)
{
	unsigned int slot, free = SPECVM_MAX_MOUNTS;
	struct xsync_mount *mount;
	int error;

	if (!sb->s_bdev ||
	    (sb->s_magic != EXT4_SUPER_MAGIC && sb->s_magic != XFS_SUPER_MAGIC))
		return -EMEDIUMTYPE;
	for (slot = 0; slot < SPECVM_MAX_MOUNTS; slot++) {
		if (!mounts[slot])
			free = min(free, slot);
		else if (mounts[slot]->sb == sb)
			return 0;
	}
	if (!registers)
		return -ENODEV;
	if (failed)
		return -EIO;
	if (!agent)
		return -ESRCH;
	if (free == SPECVM_MAX_MOUNTS)
		return -ENOSPC;

	mount = kzalloc(sizeof(*mount), GFP_NOFS);
	if (!mount)
		return -ENOMEM;
	mount->sb = sb;
	mount->slot = free;
	mount->errors_since = errseq_sample(&sb->s_wb_err);
	atomic_inc(&live_marks);
	fsnotify_init_mark(&mount->mark, group);
	mount->mark.mask = FS_ERROR;
	error = mount_watch(&mount->mark, sb);
	if (!error) {
		__module_get(THIS_MODULE);
		mounts[free] = mount;
		mounts_announce();
	}
	fsnotify_put_mark(&mount->mark);
	return error;
}

static int mounts_ioctl_add(unsigned int fd)
{
	struct file *file = fget(fd);
	int error;

	if (!file)
		return -EBADF;
	mutex_lock(&mounts_lock);
	error = mounts_add(file_inode(file)->i_sb);
	mutex_unlock(&mounts_lock);
	fput(file);
	return error;
}

static int mounts_ioctl_status(void __user *to)
{
	struct specvm_mount_status status = {};

	if (mutex_lock_killable(&mounts_lock))
		return -EINTR;
	status.agent = mounts_agent_state();
	status.syncs = syncs;
	mounts_list(&status.mounts);
	mutex_unlock(&mounts_lock);
	return copy_to_user(to, &status, sizeof(status)) ? -EFAULT : 0;
}

/* Replaces the agent's file @old with @new. */
static int mounts_change_agent(struct file *old, struct file *new)
{
	int error = -EBUSY;

	mutex_lock(&mounts_lock);
	if (agent == old) {
		WRITE_ONCE(agent, new);
		mounts_announce();
		error = 0;
	}
	mutex_unlock(&mounts_lock);
	return error;
}

static int mounts_ioctl_wait(unsigned int milliseconds)
{
	long left = msecs_to_jiffies(milliseconds);

	left = wait_event_interruptible_timeout(agent_queue,
						READ_ONCE(sync_wanted), left);
	return left < 0 ? -EINTR : 0;
}

static int mounts_ioctl_sync(void)
{
	int error;

	mutex_lock(&mounts_lock);
	error = mounts_sync();
	mutex_unlock(&mounts_lock);
	return error;
}

long specvm_mounts_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	bool is_agent = READ_ONCE(agent) == file;

	switch (cmd) {
	case SPECVM_IOC_MOUNT_STATUS:
		return mounts_ioctl_status((void __user *)arg);
	case SPECVM_IOC_MOUNT_ADD:
		return capable(CAP_SYS_ADMIN) ? mounts_ioctl_add(arg) : -EPERM;
	case SPECVM_IOC_MOUNT_SERVE:
		return capable(CAP_SYS_ADMIN) ? mounts_change_agent(NULL, file) :
						-EPERM;
	case SPECVM_IOC_MOUNT_WAIT:
		return is_agent ? mounts_ioctl_wait(arg) : -EPERM;
	case SPECVM_IOC_MOUNT_SYNC:
		return is_agent ? mounts_ioctl_sync() : -EPERM;
	default:
		return -ENOTTY;
	}
}

void specvm_mounts_release(struct file *file)
{
	if (READ_ONCE(agent) == file)
		mounts_change_agent(file, NULL);
}

void specvm_mounts_interrupt(void)
{
	WRITE_ONCE(sync_wanted, true);
	wake_up_interruptible(&agent_queue);
}

void specvm_mounts_attach(void __iomem *window)
{
	static bool was_attached;

	mutex_lock(&mounts_lock);
	registers = window;
	/* After kexec, the device may still wait for the last kernel. */
	if (!was_attached)
		writeq(0, registers + SPECVM_MOUNT_FORGET);
	was_attached = true;
	mounts_announce();
	mutex_unlock(&mounts_lock);
	specvm_mounts_interrupt();
}

void specvm_mounts_detach(void)
{
	mutex_lock(&mounts_lock);
	if (registers)
		writeq(SPECVM_MOUNT_AGENT_ABSENT,
		       registers + SPECVM_MOUNT_AGENT);
	registers = NULL;
	mutex_unlock(&mounts_lock);
}

/* The agent has been killed by now, and the root file system is still there. */
static int mounts_reboot(struct notifier_block *block, unsigned long action,
			 void *command)
{
	mounts_ioctl_sync();
	return NOTIFY_DONE;
}

static struct notifier_block mounts_reboot_notifier = {
	.notifier_call = mounts_reboot,
};

int specvm_mounts_init(void)
{
	int error;

	group = fsnotify_alloc_group(&mount_mark_ops, 0);
	if (IS_ERR(group))
		return PTR_ERR(group);
	error = register_reboot_notifier(&mounts_reboot_notifier);
	if (error)
		fsnotify_put_group(group);
	return error;
}

void specvm_mounts_exit(void)
{
	unregister_reboot_notifier(&mounts_reboot_notifier);
	/* A worker frees the marks, and must have left mount_free() too. */
	wait_var_event(&live_marks, !atomic_read(&live_marks));
	fsnotify_wait_marks_destroyed();
	fsnotify_put_group(group);
}
