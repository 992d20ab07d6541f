// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * Allocations fail, each time a little later.  Debian's kernels have no failure
 * injection, so the limit of an empty cgroup serves: the region is charged to
 * that, and this process is not.
 */

#include <fcntl.h>
#include <stdio.h>
#include <sys/uio.h>
#include <unistd.h>

#include "selftest.h"

#define PAGES 256

static int cgroup;
static struct region region;

static void cgroup_write(const char *name, const char *text)
{
	int fd = openat(cgroup, name, O_WRONLY);

	CHECK(fd >= 0 && write(fd, text, strlen(text)) > 0);
	close(fd);
}

static void leave_room(long pages)
{
	int fd = openat(cgroup, "memory.current", O_RDONLY);
	char text[32] = "";

	CHECK(fd >= 0 && read(fd, text, sizeof(text) - 1) > 0);
	close(fd);
	snprintf(text, sizeof(text), "%ld", atol(text) + pages * PAGE);
	cgroup_write("memory.max", text);
}

static void fill(uint8_t value)
{
	for (size_t i = 0; i < PAGES; i++)
		region.page[i][0] = value;
}

static void check_rollback_gives(uint8_t value)
{
	leave_room(0);
	CHECK(region_with_id(&region, SPECVM_COW_ROLLBACK, 1) >= 0);
	cgroup_write("memory.max", "max");
	for (size_t i = 0; i < PAGES; i++)
		CHECK(region.page[i][0] == value);
	CHECK(region_status(&region).saved == 0);
}

/* A fault in a system call gives EFAULT, where ours would be tried again. */
static bool writes_succeed(long room)
{
	int zeroes = open("/dev/zero", O_RDONLY);
	size_t written = 0;

	fill(1);
	CHECK(region_with_id(&region, SPECVM_COW_CHECKPOINT, 1) >= 0);
	leave_room(room);
	while (written < PAGES && read(zeroes, region.page[written], 1) == 1)
		written++;
	CHECK(written == PAGES || (errno == EFAULT && region.page[written][0] == 1));
	CHECK(region_status(&region).saved == written);
	check_rollback_gives(1);
	close(zeroes);
	return written == PAGES;
}

/* A pipe pins the pages, so that the second checkpoint must copy them all. */
static bool checkpoint_succeeds(long room)
{
	struct iovec all = { region.page, PAGES * PAGE };
	struct specvm_cow_status status;
	int ends[2];
	bool taken;

	fill(1);
	CHECK(region_with_id(&region, SPECVM_COW_CHECKPOINT, 1) >= 0);
	fill(2);
	CHECK(pipe(ends) == 0 && fcntl(ends[1], F_SETPIPE_SZ, all.iov_len) > 0);
	CHECK(vmsplice(ends[1], &all, 1, 0) == PAGES * PAGE);

	leave_room(room);
	taken = region_with_id(&region, SPECVM_COW_CHECKPOINT, 2) >= 0;
	CHECK(taken || errno == ENOMEM);
	status = region_status(&region);
	CHECK(status.checkpoints == 1u + taken && status.saved == status.checkpoints * PAGES);
	close(ends[0]);
	close(ends[1]);
	fill(3);
	check_rollback_gives(1);
	return taken;
}

static void sweep(bool (*succeeds)(long room))
{
	long room = 0;

	for (; !succeeds(room); room += 7)
		CHECK(room < 2 * PAGES);
	CHECK(room > PAGES / 4);
}

void test_shortage(char **arguments)
{
	cgroup = open(arguments[0], O_DIRECTORY);
	CHECK(cgroup >= 0);
	cgroup_write("cgroup.procs", "0");
	region = region_open(PAGES);
	cgroup_write("../cgroup.procs", "0");

	sweep(writes_succeed);
	sweep(checkpoint_succeeds);
	region_close(&region);
}
