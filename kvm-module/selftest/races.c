// SPDX-License-Identifier: GPL-2.0-or-later
/* Checkpoints while other threads write, fault and unmap: a view never changes. */

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "selftest.h"

#define PAGES	8
#define WRITERS	2

static struct region region;
static atomic_bool done;
static atomic_ulong passes;

static void *write_on(void *argument)
{
	size_t word = (uintptr_t)argument;

	for (unsigned long pass = 1; !done; pass++) {
		for (size_t i = 0; i < PAGES; i++)
			atomic_fetch_add((atomic_ulong *)region.page[i] + word, 1);
		if (pass % 64 == 0)
			CHECK(madvise(region.page[pass / 64 % PAGES], PAGE, MADV_DONTNEED) == 0);
		passes++;
	}
	return NULL;
}

/* Until some writer has made a whole pass that began after this call. */
static void await_writes(void)
{
	unsigned long enough = passes + WRITERS + 1;

	while (passes < enough)
		sched_yield();
}

static void check_stable_view(void)
{
	static uint8_t first[PAGES][PAGE], second[PAGES][PAGE];

	CHECK(region_with_id(&region, SPECVM_COW_CHECKPOINT, 1) >= 0);
	CHECK(region_read(&region, 1, 0, PAGES, first) >= 0);
	CHECK(region_with_range(&region, SPECVM_COW_PROTECT, pick(PAGES), 1) >= 0);
	await_writes();
	CHECK(region_read(&region, 1, 0, PAGES, second) == PAGES);
	CHECK(!memcmp(first, second, sizeof(first)));
	CHECK(region_with_id(&region, SPECVM_COW_RELEASE, 1) == 0);
}

void test_races(char **arguments)
{
	pthread_t writers[WRITERS];

	region = region_open(PAGES);
	for (uintptr_t i = 0; i < WRITERS; i++)
		CHECK(pthread_create(&writers[i], NULL, write_on, (void *)i) == 0);
	for (long rounds = atol(arguments[0]); rounds > 0; rounds--) {
		check_stable_view();
		if (!pick(4))
			CHECK(region_with_range(&region, SPECVM_COW_DISCARD, pick(PAGES), 1) == 0);
	}
	done = true;
	for (size_t i = 0; i < WRITERS; i++)
		CHECK(pthread_join(writers[i], NULL) == 0);
	region_close(&region);
}
