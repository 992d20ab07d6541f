// SPDX-License-Identifier: GPL-2.0-or-later
/* Driver for QEMU's specvm-pci: the device, its interrupt and its nodes. */
#include <linux/capability.h>
#include <linux/dma-mapping.h>
#include <linux/fs.h>
#include <linux/interrupt.h>
#include <linux/io.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/uaccess.h>
#include <linux/wait.h>

#include "calls.h"
#include "driver.h"
#include "mounts.h"

#define SPECVM_IRQS	(SPECVM_IRQ_COMMITTED | SPECVM_IRQ_RESUMED | \
			 SPECVM_IRQ_MOUNT_SYNC | SPECVM_IRQ_ANSWERED)

/* The mounts' own lock comes before it. */
DEFINE_MUTEX(specvm_lock);

/* NULL while unbound, which an open file can outlast. */
static struct specvm_device *specvm;

/* Counts what a barrier must look at: interrupts, resumes and removal. */
static atomic_t specvm_events;
static DECLARE_WAIT_QUEUE_HEAD(specvm_waiters);

static void specvm_wake_waiters(void)
{
	atomic_inc(&specvm_events);
	wake_up_interruptible_all(&specvm_waiters);
}

static irqreturn_t specvm_interrupt(int irq, void *data)
{
	struct specvm_device *dev = data;
	u64 causes = readq(dev->regs + SPECVM_REG_IRQ_STATUS);

	if (causes & (SPECVM_IRQ_COMMITTED | SPECVM_IRQ_RESUMED))
		specvm_wake_waiters();
	if (causes & SPECVM_IRQ_MOUNT_SYNC)
		specvm_mounts_interrupt();
	specvm_calls_interrupt(causes);
	return IRQ_RETVAL(causes);
}

void specvm_set_page(struct specvm_device *dev, const struct specvm_page *page,
		     dma_addr_t dma)
{
	lockdep_assert_held(&specvm_lock);
	dev->page = page ?: dev->own_page;
	dev->page_dma = page ? dma : dev->own_page_dma;
	writeq(dev->page_dma, dev->regs + SPECVM_REG_PAGE);
	readq(dev->regs + SPECVM_REG_PAGE);
}

static long specvm_get_status(struct specvm_status __user *to)
{
	struct specvm_status status = { .abi_version = SPECVM_ABI_VERSION };
	long ret = -ENODEV;

	mutex_lock(&specvm_lock);
	if (specvm) {
		status.features = specvm->features;
		specvm_marks_raise(&status.page.committed, &specvm->page->committed);
		specvm_marks_raise(&status.page.latest, &specvm->page->latest);
		status.page.incarnation = READ_ONCE(specvm->page->incarnation);
		status.page.hinted_sources = READ_ONCE(specvm->page->hinted_sources);
		specvm_tracker_status(&status);
		ret = 0;
	}
	mutex_unlock(&specvm_lock);

	if (!ret && copy_to_user(to, &status, sizeof(status)))
		ret = -EFAULT;
	return ret;
}

/* Returns -EAGAIN if @wanted has not committed; an interrupt then follows. */
static int specvm_ask_for_commit(struct specvm_marks *wanted, bool first)
{
	int source;

	if (!specvm)
		return -ENODEV;
	if (first)
		specvm_marks_raise(wanted, &specvm->page->latest);
	writeq(SPECVM_RING_COMMIT, specvm->regs + SPECVM_REG_DOORBELL);

	for (source = 0; source < SPECVM_SOURCES; source++) {
		/* The marks start anew after hibernation. */
		u64 latest = READ_ONCE(specvm->page->latest.of[source]);

		if (READ_ONCE(specvm->page->committed.of[source]) <
		    min(wanted->of[source], latest))
			return -EAGAIN;
	}
	return 0;
}

static long specvm_barrier(void)
{
	struct specvm_marks wanted = {};
	bool first = true;
	int seen, ret;

	for (;; first = false) {
		seen = atomic_read(&specvm_events);
		mutex_lock(&specvm_lock);
		ret = specvm_ask_for_commit(&wanted, first);
		mutex_unlock(&specvm_lock);
		if (ret != -EAGAIN)
			return ret;

		ret = wait_event_interruptible(specvm_waiters,
					       atomic_read(&specvm_events) != seen);
		if (ret)
			return ret;
	}
}

/* @from is NULL to stop. */
static long specvm_change_tracker(struct file *file, const struct specvm_tracker *from)
{
	long ret = -ENODEV;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	mutex_lock(&specvm_lock);
	if (specvm)
		ret = from ? specvm_track(specvm, file, from) : specvm_untrack(specvm);
	mutex_unlock(&specvm_lock);
	return ret;
}

static long specvm_hook(struct file *file, int program_fd)
{
	long ret;

	if (!capable(CAP_SYS_ADMIN))
		return -EPERM;
	mutex_lock(&specvm_lock);
	ret = specvm_hook_add(file, program_fd);
	mutex_unlock(&specvm_lock);
	return ret;
}

static long specvm_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	void __user *argp = (void __user *)arg;
	struct specvm_tracker tracker;

	switch (cmd) {
	case SPECVM_IOC_STATUS:
		return specvm_get_status(argp);
	case SPECVM_IOC_BARRIER:
		return specvm_barrier();
	case SPECVM_IOC_TRACK:
		if (copy_from_user(&tracker, argp, sizeof(tracker)))
			return -EFAULT;
		return specvm_change_tracker(file, &tracker);
	case SPECVM_IOC_UNTRACK:
		return specvm_change_tracker(file, NULL);
	case SPECVM_IOC_HOOK:
		return specvm_hook(file, arg);
	default:
		return specvm_mounts_ioctl(file, cmd, arg);
	}
}

static int specvm_release(struct inode *inode, struct file *file)
{
	specvm_mounts_release(file);
	mutex_lock(&specvm_lock);
	specvm_hooks_remove(file);
	mutex_unlock(&specvm_lock);
	return 0;
}

static const struct file_operations specvm_fops = {
	.owner = THIS_MODULE,
	.release = specvm_release,
	.unlocked_ioctl = specvm_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

static struct miscdevice specvm_misc = {
	.name = "specvm",
	.fops = &specvm_fops,
};

static long specvm_predict_ioctl(struct file *file, unsigned int cmd, unsigned long arg)
{
	switch (cmd) {
	case SPECVM_IOC_CALL:
		return specvm_call((void __user *)arg);
	case SPECVM_IOC_BARRIER:
		return specvm_barrier();
	default:
		return -ENOTTY;
	}
}

static const struct file_operations specvm_predict_fops = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = specvm_predict_ioctl,
	.compat_ioctl = compat_ptr_ioctl,
};

/* Whoever may open it can roll the VM back.  udev gives it to a group. */
static struct miscdevice specvm_predict_misc = {
	.name = "specvm-predict",
	.fops = &specvm_predict_fops,
};

static int specvm_register(struct miscdevice *misc, struct pci_dev *pdev)
{
	misc->minor = MISC_DYNAMIC_MINOR;
	misc->parent = &pdev->dev;
	return misc_register(misc);
}

static void specvm_enable(struct specvm_device *dev)
{
	specvm_set_page(dev, dev->page, dev->page_dma);
	specvm_flows_announce(dev);
	writeq(SPECVM_IRQS, dev->regs + SPECVM_REG_IRQ_ENABLE);
	specvm_calls_resume(dev);
}

/* The device touches no memory afterwards. */
static void specvm_disable(struct specvm_device *dev)
{
	specvm_calls_suspend(dev);
	writeq(0, dev->regs + SPECVM_REG_IRQ_ENABLE);
	writeq(0, dev->regs + SPECVM_REG_TABLE);
	writeq(0, dev->regs + SPECVM_REG_PAGE);
	readq(dev->regs + SPECVM_REG_PAGE);
}

static int specvm_set_up(struct specvm_device *dev)
{
	struct pci_dev *pdev = dev->pdev;
	u64 version;
	int ret;

	ret = pcim_enable_device(pdev);
	if (ret)
		return ret;
	ret = pcim_iomap_regions(pdev, BIT(0), KBUILD_MODNAME);
	if (ret)
		return ret;
	dev->regs = pcim_iomap_table(pdev)[0];

	version = readq(dev->regs + SPECVM_REG_VERSION);
	if (version != SPECVM_ABI_VERSION)
		return dev_err_probe(&pdev->dev, -EPROTO,
				     "the host has ABI %llu and this driver %d; install the guest tools of the host's release\n",
				     version, SPECVM_ABI_VERSION);
	dev->features = readq(dev->regs + SPECVM_REG_FEATURES);

	/* A kernel that crashed has left its own addresses there. */
	specvm_disable(dev);

	ret = dma_set_mask_and_coherent(&pdev->dev, DMA_BIT_MASK(64));
	if (ret)
		return ret;
	dev->own_page = dmam_alloc_coherent(&pdev->dev, sizeof(*dev->own_page),
					    &dev->own_page_dma, GFP_KERNEL);
	if (!dev->own_page)
		return -ENOMEM;
	pci_set_master(pdev);

	ret = pci_alloc_irq_vectors(pdev, 1, 1, PCI_IRQ_ALL_TYPES);
	if (ret < 0)
		return ret;
	return devm_request_irq(&pdev->dev, pci_irq_vector(pdev, 0), specvm_interrupt,
				IRQF_SHARED, KBUILD_MODNAME, dev);
}

static void specvm_unbind(struct specvm_device *dev)
{
	specvm_mounts_detach();
	mutex_lock(&specvm_lock);
	specvm_untrack(dev);
	specvm_disable(dev);
	specvm = NULL;
	mutex_unlock(&specvm_lock);
	specvm_wake_waiters();
	specvm_calls_detach();
}

static int specvm_probe(struct pci_dev *pdev, const struct pci_device_id *id)
{
	struct specvm_device *dev;
	int ret;

	dev = devm_kzalloc(&pdev->dev, sizeof(*dev), GFP_KERNEL);
	if (!dev)
		return -ENOMEM;
	dev->pdev = pdev;
	pci_set_drvdata(pdev, dev);

	mutex_lock(&specvm_lock);
	ret = specvm ? -EBUSY : specvm_set_up(dev);
	if (!ret) {
		specvm_enable(dev);
		specvm = dev;
	}
	mutex_unlock(&specvm_lock);
	if (ret)
		return ret;

	specvm_mounts_attach(dev->regs + SPECVM_REG_MOUNTS);
	ret = specvm_register(&specvm_misc, pdev);
	if (ret)
		goto unbind;
	ret = specvm_register(&specvm_predict_misc, pdev);
	if (ret)
		goto deregister;
	return 0;

deregister:
	misc_deregister(&specvm_misc);
unbind:
	specvm_unbind(dev);
	return ret;
}

static void specvm_remove(struct pci_dev *pdev)
{
	misc_deregister(&specvm_predict_misc);
	misc_deregister(&specvm_misc);
	specvm_unbind(pci_get_drvdata(pdev));
}

static int specvm_suspend(struct device *device)
{
	specvm_mounts_detach();
	mutex_lock(&specvm_lock);
	specvm_disable(dev_get_drvdata(device));
	mutex_unlock(&specvm_lock);
	return 0;
}

static int specvm_resume(struct device *device)
{
	struct specvm_device *dev = dev_get_drvdata(device);

	mutex_lock(&specvm_lock);
	specvm_enable(dev);
	mutex_unlock(&specvm_lock);
	specvm_mounts_attach(dev->regs + SPECVM_REG_MOUNTS);
	specvm_wake_waiters();
	return 0;
}

/* After a kexec, the memory is somebody else's. */
static void specvm_shutdown(struct pci_dev *pdev)
{
	specvm_suspend(&pdev->dev);
}

static DEFINE_SIMPLE_DEV_PM_OPS(specvm_pm_ops, specvm_suspend, specvm_resume);

static const struct pci_device_id specvm_ids[] = {
	{ PCI_DEVICE(SPECVM_PCI_VENDOR, SPECVM_PCI_DEVICE) },
	{ }
};
MODULE_DEVICE_TABLE(pci, specvm_ids);

static struct pci_driver specvm_driver = {
	.name = KBUILD_MODNAME,
	.id_table = specvm_ids,
	.probe = specvm_probe,
	.remove = specvm_remove,
	.shutdown = specvm_shutdown,
	.driver.pm = pm_sleep_ptr(&specvm_pm_ops),
};

static int __init specvm_init(void)
{
	int ret = specvm_mounts_init();

	if (ret)
		return ret;
	ret = pci_register_driver(&specvm_driver);
	if (ret)
		specvm_mounts_exit();
	return ret;
}
module_init(specvm_init);

static void __exit specvm_exit(void)
{
	pci_unregister_driver(&specvm_driver);
	specvm_mounts_exit();
}
module_exit(specvm_exit);

MODULE_DESCRIPTION("Dependency hints and predictions for guests of specvm");
MODULE_LICENSE("GPL");
