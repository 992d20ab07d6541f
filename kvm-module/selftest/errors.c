// SPDX-License-Identifier: GPL-2.0-or-later
/* Bad calls get the error that the header names, and change nothing. */

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "selftest.h"

#define PAGES 70

static int create(int fd, uint32_t version, uint32_t flags, uint64_t pages)
{
	struct specvm_cow_create create = { version, flags, pages };

	return ioctl(fd, SPECVM_COW_CREATE, &create);
}

static long try_map(int fd, int flags, size_t first, size_t count)
{
	return (long)mmap(NULL, count * PAGE, PROT_READ | PROT_WRITE, flags, fd, first * PAGE);
}

static void check_creation(void)
{
	struct region bare = { .fd = open(SPECVM_COW_DEVICE, O_RDWR) };

	CHECK_ERROR(open(SPECVM_COW_DEVICE, O_RDONLY), EACCES);
	CHECK_ERROR(region_with_id(&bare, SPECVM_COW_CHECKPOINT, 1), ENXIO);
	CHECK_ERROR(try_map(bare.fd, MAP_SHARED, 0, 1), ENXIO);
	CHECK_ERROR(lseek(bare.fd, 0, SEEK_DATA), ENXIO);
	CHECK_ERROR(create(bare.fd, SPECVM_COW_VERSION + 1, 0, 1), EPROTO);
	CHECK_ERROR(create(bare.fd, SPECVM_COW_VERSION, 1, 1), EINVAL);
	CHECK_ERROR(create(bare.fd, SPECVM_COW_VERSION, 0, 0), EINVAL);
	CHECK_ERROR(create(bare.fd, SPECVM_COW_VERSION, 0, UINT64_MAX), E2BIG);
	CHECK(create(bare.fd, SPECVM_COW_VERSION, 0, 1) == 0);
	CHECK_ERROR(create(bare.fd, SPECVM_COW_VERSION, 0, 2), EEXIST);
	CHECK(close(bare.fd) == 0);
}

static void check_mappings(const struct region *region)
{
	CHECK_ERROR(try_map(region->fd, MAP_PRIVATE, 0, 1), EINVAL);
	CHECK_ERROR(try_map(region->fd, MAP_SHARED, 1, PAGES), EINVAL);
	CHECK_ERROR(try_map(region->fd, MAP_SHARED, PAGES, 1), EINVAL);
	CHECK_ERROR(mprotect(region->page, PAGE, PROT_READ), EINVAL);
}

static void check_arguments(const struct region *region)
{
	static const unsigned long requests[] = {
		SPECVM_COW_CREATE, SPECVM_COW_CHECKPOINT, SPECVM_COW_ROLLBACK,
		SPECVM_COW_RELEASE, SPECVM_COW_READ, SPECVM_COW_PROTECT,
		SPECVM_COW_TAKE_CHANGED, SPECVM_COW_DISCARD, SPECVM_COW_STATUS,
	};
	uint8_t buffer[PAGE];
	struct specvm_cow_bitmap short_bitmap = { (uintptr_t)buffer, 1 };

	for (size_t i = 0; i < sizeof(requests) / sizeof(*requests); i++)
		CHECK_ERROR(ioctl(region->fd, requests[i], NULL), EFAULT);
	CHECK_ERROR(ioctl(region->fd, _IO(SPECVM_COW_IOCTL, 99), NULL), ENOTTY);
	CHECK_ERROR(region_with_id(region, SPECVM_COW_CHECKPOINT, 1), EEXIST);
	CHECK_ERROR(region_with_id(region, SPECVM_COW_ROLLBACK, 2), ENOENT);
	CHECK_ERROR(region_with_id(region, SPECVM_COW_RELEASE, 2), ENOENT);
	CHECK_ERROR(region_with_range(region, SPECVM_COW_PROTECT, 1, PAGES), EINVAL);
	CHECK_ERROR(region_with_range(region, SPECVM_COW_PROTECT, 2, UINT64_MAX), EINVAL);
	CHECK_ERROR(region_with_range(region, SPECVM_COW_DISCARD, UINT64_MAX, 2), EINVAL);
	CHECK_ERROR(region_read(region, 2, 0, 1, buffer), ENOENT);
	CHECK_ERROR(region_read(region, 1, PAGES, 1, buffer), EINVAL);
	CHECK_ERROR(region_read(region, 1, 0, 1, NULL), EFAULT);
	CHECK_ERROR(region_read(region, 1, 0, 1, (void *)-PAGE), EFAULT);
	CHECK_ERROR(ioctl(region->fd, SPECVM_COW_TAKE_CHANGED, &short_bitmap), EINVAL);
	CHECK_ERROR(region_take_changed(region, NULL), EFAULT);
}

static void check_nesting_limit(const struct region *region)
{
	for (uint64_t id = 2; id <= SPECVM_COW_MAX_CHECKPOINTS; id++)
		CHECK(region_with_id(region, SPECVM_COW_CHECKPOINT, id) >= 0);
	CHECK_ERROR(region_with_id(region, SPECVM_COW_CHECKPOINT, 0), EMLINK);
}

void test_errors(char **arguments)
{
	struct region region = region_open(PAGES);

	(void)arguments;
	check_creation();
	region.page[0][0] = 1;
	CHECK(region_with_id(&region, SPECVM_COW_CHECKPOINT, 1) == 1);
	region.page[0][0] = 2;

	check_mappings(&region);
	check_arguments(&region);
	check_nesting_limit(&region);

	/* A buffer in the region itself faults in the middle of the call. */
	CHECK(region_read(&region, 1, 0, 1, region.page[1]) == 1 && region.page[1][0] == 1);
	CHECK(region_with_id(&region, SPECVM_COW_ROLLBACK, 1) == 2);
	CHECK(region.page[0][0] == 1 && region.page[1][0] == 0);
	region_close(&region);
}
