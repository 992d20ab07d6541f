// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * The driver's hold on the BPF tracker.
 *
 * The two meet in maps and not in kfuncs, which need BTF that a distribution's
 * headers cannot give a module.  The shared page moves into the tracker's state
 * map, so its programs read marks with plain loads.
 */
#include <linux/bpf.h>
#include <linux/dma-mapping.h>
#include <linux/mm.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/uaccess.h>
#include <linux/version.h>
#include <linux/vmalloc.h>

#include "driver.h"

/* For bpf_map_get() and bpf_link_get_from_fd().  Linux 6.13 wants a string. */
#if LINUX_VERSION_MAJOR == 6 && LINUX_VERSION_PATCHLEVEL < 13
MODULE_IMPORT_NS(BPF_INTERNAL);
#else
MODULE_IMPORT_NS("BPF_INTERNAL");
#endif

struct specvm_tracking {
	struct bpf_map *state_map;
	struct bpf_map *socket_map;
	struct specvm_tracker_state *state;
	dma_addr_t page_dma;
	u32 link_count;
	struct bpf_link *links[];
};

/* Both under specvm_lock. */
static struct specvm_tracking *tracking;
static struct specvm_mount_list mounts;

static void specvm_copy_mounts(struct specvm_mount_list *to)
{
	int i;

	for (i = 0; i < SPECVM_MAX_MOUNTS; i++)
		WRITE_ONCE(to->devices[i], mounts.devices[i]);
	/* Pairs with the tracker's reading of @used before the entries. */
	smp_store_release(&to->used, mounts.used);
}

void specvm_publish_mounts(const struct specvm_mount_list *list)
{
	mutex_lock(&specvm_lock);
	mounts = *list;
	if (tracking)
		specvm_copy_mounts(&tracking->state->mounts);
	mutex_unlock(&specvm_lock);
}

static void specvm_tracking_free(struct specvm_tracking *t)
{
	specvm_hooks_remove(t);
	while (t->link_count)
		bpf_link_put(t->links[--t->link_count]);
	if (t->socket_map)
		bpf_map_put(t->socket_map);
	if (t->state_map)
		bpf_map_put(t->state_map);
	kfree(t);
}

static int specvm_get_map(struct bpf_map **to, int fd, enum bpf_map_type type,
			  size_t value_size)
{
	struct bpf_map *map = bpf_map_get(fd);

	if (IS_ERR(map))
		return PTR_ERR(map);
	*to = map;
	return map->map_type == type && map->value_size >= value_size ? 0 : -EINVAL;
}

static int specvm_get_maps(struct specvm_tracking *t, const struct specvm_tracker *args)
{
	u32 key = 0;
	int ret;

	ret = specvm_get_map(&t->socket_map, args->socket_map_fd,
			     BPF_MAP_TYPE_SK_STORAGE, sizeof(struct specvm_marks));
	if (ret)
		return ret;
	ret = specvm_get_map(&t->state_map, args->state_map_fd,
			     BPF_MAP_TYPE_ARRAY, sizeof(*t->state));
	if (ret)
		return ret;

	/* Only then is the value at the start of a page. */
	if (!(t->state_map->map_flags & BPF_F_MMAPABLE))
		return -EINVAL;
	t->state = t->state_map->ops->map_lookup_elem(t->state_map, &key);
	return 0;
}

static int specvm_get_links(struct specvm_tracking *t, const struct specvm_tracker *args)
{
	const s32 __user *fds = u64_to_user_ptr(args->link_fds);

	while (t->link_count < args->link_count) {
		struct bpf_link *link;
		s32 fd;

		if (get_user(fd, fds + t->link_count))
			return -EFAULT;
		link = bpf_link_get_from_fd(fd);
		if (IS_ERR(link))
			return PTR_ERR(link);
		t->links[t->link_count++] = link;

		/* A reference would not keep this kind attached. */
		if (link->ops->detach)
			return -EINVAL;
	}
	return 0;
}

static void specvm_unshare_page(struct specvm_device *dev, struct specvm_tracking *t)
{
	specvm_set_page(dev, NULL, 0);
	dma_unmap_page(&dev->pdev->dev, t->page_dma, sizeof(t->state->page),
		       DMA_BIDIRECTIONAL);
}

static int specvm_share_page(struct specvm_device *dev, struct specvm_tracking *t)
{
	struct device *device = &dev->pdev->dev;

	t->page_dma = dma_map_page(device, vmalloc_to_page(t->state), 0,
				   sizeof(t->state->page), DMA_BIDIRECTIONAL);
	if (dma_mapping_error(device, t->page_dma))
		return -ENOMEM;

	/* Behind a bounce buffer, the tracker would never see a mark rise. */
	if (dma_need_sync(device, t->page_dma)) {
		specvm_unshare_page(dev, t);
		return -EOPNOTSUPP;
	}
	specvm_set_page(dev, &t->state->page, t->page_dma);
	return 0;
}

/* The tracker's programs run already, and may raise it too. */
static void specvm_raise_floor(struct specvm_tracker_state *state)
{
	int source;

	for (source = 0; source < SPECVM_SOURCES; source++) {
		u64 latest = READ_ONCE(state->page.latest.of[source]);
		u64 floor = READ_ONCE(state->floor.of[source]);

		while (floor < latest)
			floor = cmpxchg64(&state->floor.of[source], floor, latest);
	}
}

static int specvm_tracking_start(struct specvm_device *dev, struct specvm_tracking *t,
				 const struct specvm_tracker *args)
{
	int ret;

	ret = specvm_get_maps(t, args) ?: specvm_get_links(t, args);
	if (ret)
		return ret;
	specvm_copy_mounts(&t->state->mounts);
	ret = specvm_share_page(dev, t);
	if (ret)
		return ret;
	specvm_raise_floor(t->state);
	ret = specvm_flows_start(dev, t->state, t->socket_map);
	if (ret)
		specvm_unshare_page(dev, t);
	return ret;
}

int specvm_track(struct specvm_device *dev, struct file *file,
		 const struct specvm_tracker *args)
{
	struct specvm_tracking *t;
	int ret;

	if (args->flags || !args->link_count || args->link_count > SPECVM_MAX_LINKS)
		return -EINVAL;
	if (!(dev->features & SPECVM_FEATURE_FLOWS))
		return -EOPNOTSUPP;
	if (tracking)
		return -EBUSY;

	t = kzalloc(struct_size(t, links, args->link_count), GFP_KERNEL);
	if (!t)
		return -ENOMEM;
	ret = specvm_tracking_start(dev, t, args);
	if (ret) {
		specvm_tracking_free(t);
		return ret;
	}
	specvm_hooks_move(file, t);
	tracking = t;
	return 0;
}

int specvm_untrack(struct specvm_device *dev)
{
	if (!tracking)
		return -ENOENT;
	specvm_flows_stop(dev);
	specvm_unshare_page(dev, tracking);
	specvm_tracking_free(tracking);
	tracking = NULL;
	return 0;
}

void specvm_tracker_status(struct specvm_status *status)
{
	if (!tracking)
		return;
	status->flags |= SPECVM_STATUS_TRACKING;
	specvm_marks_raise(&status->floor, &tracking->state->floor);
	status->state_map_id = tracking->state_map->id;
	status->socket_map_id = tracking->socket_map->id;
}
