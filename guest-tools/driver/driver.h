/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What the parts of the specvm driver share. */
#ifndef SPECVM_DRIVER_INTERNAL_H
#define SPECVM_DRIVER_INTERNAL_H

#include <linux/compiler.h>
#include <linux/minmax.h>
#include <linux/mutex.h>
#include <linux/pci.h>

#include "specvm-driver.h"

struct bpf_map;

/* A VM has one device at most. */
struct specvm_device {
	struct pci_dev *pdev;
	void __iomem *regs;
	u64 features;

	/* The shared page while there is no tracker. */
	struct specvm_page *own_page;
	dma_addr_t own_page_dma;

	/* The one that the device writes to. */
	const struct specvm_page *page;
	dma_addr_t page_dma;
};

/* Guards the device's presence, its registers' settings and the tracker. */
extern struct mutex specvm_lock;

/* Moves the shared page, which is up to date on return.  NULL: our own. */
void specvm_set_page(struct specvm_device *dev, const struct specvm_page *page,
		     dma_addr_t dma);

/* Programs that the driver runs, for an open file or the tracker.  Under specvm_lock. */
int specvm_hook_add(const void *owner, int program_fd);
void specvm_hooks_move(const void *from, const void *to);
void specvm_hooks_remove(const void *owner);

/* Takes over the hooks of @file. */
int specvm_track(struct specvm_device *dev, struct file *file,
		 const struct specvm_tracker *args);
int specvm_untrack(struct specvm_device *dev);
void specvm_tracker_status(struct specvm_status *status);

/* Shows the tracker which file systems are xsync mounts.  May sleep. */
void specvm_publish_mounts(const struct specvm_mount_list *list);

/* Publishes a hint for each outgoing TCP packet, until specvm_flows_stop(). */
int specvm_flows_start(struct specvm_device *dev,
		       const struct specvm_tracker_state *state,
		       const struct bpf_map *sockets);
void specvm_flows_stop(struct specvm_device *dev);

/* Tells the device where the table is, if there is one. */
void specvm_flows_announce(struct specvm_device *dev);

/* Others may raise @from meanwhile, and read @marks. */
static inline void specvm_marks_raise(struct specvm_marks *marks,
				      const struct specvm_marks *from)
{
	int source;

	for (source = 0; source < SPECVM_SOURCES; source++) {
		u64 mark = READ_ONCE(from->of[source]);

		if (mark > marks->of[source])
			WRITE_ONCE(marks->of[source], mark);
	}
}

#endif
