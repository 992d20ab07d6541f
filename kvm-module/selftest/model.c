// SPDX-License-Identifier: GPL-2.0-or-later
/* Seeded random operations, against a model that copies everything. */

#include <sys/mman.h>
#include <unistd.h>

#include "selftest.h"

/* Not a whole number of bitmap words, and wide enough for several ranges. */
#define PAGES		333
#define MAX_DEPTH	12

/* A page holds its stamp in its first and last word.  Stamp 0 is all zeroes. */
struct state {
	uint64_t id;
	uint64_t stamp[PAGES];
};

static struct region region;
static uint8_t (*alias)[PAGE];	/* a second mapping */
static int channel[2];
static struct state live, last_taken, stack[MAX_DEPTH];
static size_t depth;
static uint64_t last_stamp, last_id;
static bool written_since_taken[PAGES];

static void stamp_page(uint8_t *page, uint64_t stamp)
{
	memcpy(page, &stamp, sizeof(stamp));
	memcpy(page + PAGE - sizeof(stamp), &stamp, sizeof(stamp));
}

static bool page_has(const uint8_t *page, uint64_t stamp)
{
	static uint8_t expected[PAGE];

	stamp_page(expected, stamp);
	return !memcmp(page, expected, PAGE);
}

static void write_pages(void)
{
	for (size_t count = 1 + pick(8); count; count--) {
		static uint8_t buffer[PAGE];
		size_t index = pick(2) ? pick(PAGES) : pick(16);
		uint64_t stamp = pick(8) ? ++last_stamp : 0;

		if (pick(4)) {
			stamp_page(pick(2) ? region.page[index] : alias[index], stamp);
		} else {
			/* The kernel writes this one. */
			stamp_page(buffer, stamp);
			CHECK(write(channel[1], buffer, PAGE) == PAGE);
			CHECK(read(channel[0], region.page[index], PAGE) == PAGE);
		}
		live.stamp[index] = stamp;
		written_since_taken[index] = true;
	}
}

static void check_live(void)
{
	for (size_t count = 8; count; count--) {
		size_t index = pick(PAGES);

		CHECK(page_has(pick(2) ? region.page[index] : alias[index], live.stamp[index]));
	}
}

static void checkpoint(void)
{
	if (depth == MAX_DEPTH)
		return;
	live.id = ++last_id;
	CHECK(region_with_id(&region, SPECVM_COW_CHECKPOINT, live.id) >= 0);
	CHECK(region_status(&region).saved_newest == 0);
	stack[depth++] = live;
}

static void rollback(void)
{
	size_t differing = 0;

	if (!depth)
		return;
	depth = pick(depth);
	for (size_t i = 0; i < PAGES; i++)
		differing += live.stamp[i] != stack[depth].stamp[i];
	live = stack[depth];
	CHECK(region_with_id(&region, SPECVM_COW_ROLLBACK, live.id) >= (int)differing);

	/* Not through the mapping, which would fill every hole. */
	for (size_t i = 0; i < PAGES; i++) {
		if (lseek(region.fd, i * PAGE, SEEK_HOLE) == (off_t)(i * PAGE))
			CHECK(live.stamp[i] == 0);
		else
			CHECK(page_has(region.page[i], live.stamp[i]));
	}
}

static void release(void)
{
	size_t which;

	if (!depth)
		return;
	which = pick(depth--);
	CHECK(region_with_id(&region, SPECVM_COW_RELEASE, stack[which].id) == 0);
	memmove(stack + which, stack + which + 1, (depth - which) * sizeof(*stack));
}

static void check_view(void)
{
	static uint8_t view[16][PAGE];
	size_t first = pick(2) ? pick(PAGES - 15) : 0;
	struct state *then = &stack[depth ? pick(depth) : 0];
	int changed, differing = 0;

	if (!depth)
		return;
	changed = region_read(&region, then->id, first, 16, view);
	for (size_t i = 0; i < 16; i++) {
		CHECK(page_has(view[i], then->stamp[first + i]));
		differing += then->stamp[first + i] != live.stamp[first + i];
	}
	CHECK(changed >= differing);
}

static void protect(void)
{
	size_t first = pick(PAGES);

	CHECK(region_with_range(&region, SPECVM_COW_PROTECT, first, pick(PAGES - first + 1)) >= 0);
}

static void take_changed(void)
{
	uint64_t bits[(PAGES + 63) / 64];
	uint64_t announced = region_status(&region).changed;
	bool protect_first = pick(2);

	if (protect_first)
		CHECK(region_with_range(&region, SPECVM_COW_PROTECT, 0, PAGES) >= 0);
	CHECK(region_take_changed(&region, bits) == 0);
	for (size_t i = 0; i < PAGES; i++) {
		bool given = bits[i / 64] >> i % 64 & 1;

		CHECK(given || (!written_since_taken[i] && live.stamp[i] == last_taken.stamp[i]));
		announced -= given;
		written_since_taken[i] = false;
	}
	CHECK(announced == 0);
	CHECK(!protect_first || region_status(&region).changed == 0);
	last_taken = live;
}

static void discard(void)
{
	size_t first = pick(PAGES);
	size_t count = 1 + pick(PAGES - first);
	int ret = region_with_range(&region, SPECVM_COW_DISCARD, first, count);

	if (depth) {
		CHECK_ERROR(ret, EBUSY);
		return;
	}
	CHECK(ret == 0);
	CHECK(lseek(region.fd, first * PAGE, SEEK_HOLE) == (off_t)(first * PAGE));
	memset(live.stamp + first, 0, count * sizeof(*live.stamp));
}

/* None of this may change what is captured. */
static void disturb_mapping(void)
{
	if (pick(2)) {
		CHECK(madvise(region.page[pick(PAGES - 32)], 32 * PAGE, MADV_DONTNEED) == 0);
	} else {
		CHECK(munmap(alias, PAGES * PAGE) == 0);
		alias = region_map(&region);
	}
}

static void check_status(void)
{
	struct specvm_cow_status status = region_status(&region);

	CHECK(status.checkpoints == depth);
	CHECK(status.saved <= depth * status.resident && status.resident <= PAGES);
	CHECK(status.writable <= status.changed);
	CHECK(!depth || status.writable <= status.saved_newest);
}

void test_model(char **arguments)
{
	static void (*const operations[])(void) = {
		write_pages, write_pages, write_pages, write_pages, write_pages,
		checkpoint, checkpoint, checkpoint, checkpoint, rollback, release, release,
		check_live, check_view, check_view, protect, take_changed, discard,
		disturb_mapping,
	};

	srandom(atol(arguments[0]));
	CHECK(pipe(channel) == 0);
	region = region_open(PAGES);
	alias = region_map(&region);
	for (long steps = atol(arguments[1]); steps > 0; steps--) {
		operations[pick(sizeof(operations) / sizeof(*operations))]();
		check_status();
	}
	/* With checkpoints left, which closing must free. */
	CHECK(munmap(alias, PAGES * PAGE) == 0);
	region_close(&region);
}
