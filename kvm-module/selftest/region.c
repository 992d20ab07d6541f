// SPDX-License-Identifier: GPL-2.0-or-later
/* The module's calls, as functions. */

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "selftest.h"

void *region_map(const struct region *region)
{
	void *start = mmap(NULL, region->pages * PAGE, PROT_READ | PROT_WRITE, MAP_SHARED,
			   region->fd, 0);

	CHECK(start != MAP_FAILED);
	return start;
}

struct region region_open(size_t pages)
{
	struct specvm_cow_create create = { .version = SPECVM_COW_VERSION, .pages = pages };
	struct region region = { .fd = open(SPECVM_COW_DEVICE, O_RDWR), .pages = pages };

	CHECK(region.fd >= 0);
	CHECK(ioctl(region.fd, SPECVM_COW_CREATE, &create) == 0);
	region.page = region_map(&region);
	return region;
}

void region_close(struct region *region)
{
	CHECK(munmap(region->page, region->pages * PAGE) == 0);
	CHECK(close(region->fd) == 0);
}

struct specvm_cow_status region_status(const struct region *region)
{
	struct specvm_cow_status status;

	CHECK(ioctl(region->fd, SPECVM_COW_STATUS, &status) == 0);
	return status;
}

int region_with_id(const struct region *region, unsigned long request, uint64_t id)
{
	return ioctl(region->fd, request, &id);
}

int region_with_range(const struct region *region, unsigned long request, uint64_t first,
		      uint64_t count)
{
	struct specvm_cow_range range = { first, count };

	return ioctl(region->fd, request, &range);
}

int region_read(const struct region *region, uint64_t id, uint64_t first, uint64_t count,
		void *buffer)
{
	struct specvm_cow_read read = { id, { first, count }, (uintptr_t)buffer };

	return ioctl(region->fd, SPECVM_COW_READ, &read);
}

int region_take_changed(const struct region *region, uint64_t *bits)
{
	struct specvm_cow_bitmap bitmap = { (uintptr_t)bits, (region->pages + 63) / 64 };

	return ioctl(region->fd, SPECVM_COW_TAKE_CHANGED, &bitmap);
}
