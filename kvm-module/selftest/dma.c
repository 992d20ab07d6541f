// SPDX-License-Identifier: GPL-2.0-or-later
/*
 * A disk writes to the region, also to a page that it pinned before the
 * checkpoint.  The disk must be slow, and its first block not all 'x'.
 */

#include <fcntl.h>
#include <linux/aio_abi.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "selftest.h"

#define TRIES 20

static struct region region;
static uint8_t before[PAGE];

static bool view_is_as_before(void)
{
	uint8_t view[PAGE];

	CHECK(region_read(&region, 1, 0, 1, view) >= 0);
	return !memcmp(view, before, PAGE);
}

static void check_captured(void)
{
	CHECK(memcmp(region.page[0], before, PAGE));
	CHECK(view_is_as_before());
	CHECK(region_with_id(&region, SPECVM_COW_ROLLBACK, 1) == 1);
	CHECK(!memcmp(region.page[0], before, PAGE));
}

/* Returns false if the disk was too quick. */
static bool checkpoint_during_read(int disk, aio_context_t context)
{
	struct iocb request = {
		.aio_lio_opcode = IOCB_CMD_PREAD,
		.aio_fildes = disk,
		.aio_buf = (uintptr_t)region.page[0],
		.aio_nbytes = PAGE,
	};
	struct iocb *requests[] = { &request };
	struct io_event event;
	bool in_flight;

	memcpy(region.page[0], before, PAGE);
	CHECK(syscall(SYS_io_submit, context, 1, requests) == 1);
	CHECK(region_with_id(&region, SPECVM_COW_CHECKPOINT, 1) == 1);
	in_flight = !memcmp(region.page[0], before, PAGE);
	CHECK(syscall(SYS_io_getevents, context, 1, 1, &event, NULL) == 1 && event.res == PAGE);

	if (in_flight)
		check_captured();
	else
		CHECK(region_with_id(&region, SPECVM_COW_RELEASE, 1) == 0);
	return in_flight;
}

void test_dma(char **arguments)
{
	int disk = open(arguments[0], O_RDONLY | O_DIRECT);
	aio_context_t context = 0;

	CHECK(disk >= 0);
	CHECK(syscall(SYS_io_setup, 1, &context) == 0);
	memset(before, 'x', PAGE);
	region = region_open(1);

	memcpy(region.page[0], before, PAGE);
	CHECK(region_with_id(&region, SPECVM_COW_CHECKPOINT, 1) == 1);
	CHECK(pread(disk, region.page[0], PAGE, 0) == PAGE);
	check_captured();

	for (int tries = 1; !checkpoint_during_read(disk, context); tries++)
		CHECK(tries < TRIES);

	/* With the pin gone, the page is like any other. */
	CHECK(region_with_id(&region, SPECVM_COW_CHECKPOINT, 1) == 1);
	CHECK(region_status(&region).saved == 0);
	region_close(&region);
}
