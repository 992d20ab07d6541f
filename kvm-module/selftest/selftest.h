/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What the parts of the selftest share.  A failed check ends the program. */
#ifndef SELFTEST_H
#define SELFTEST_H

#include <err.h>
#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include "specvm-cow.h"

#define PAGE 4096

#define CHECK(condition)									\
	do {											\
		if (!(condition))								\
			err(1, "%s:%d: %s is false; last error", __FILE__, __LINE__, #condition); \
	} while (0)

#define CHECK_ERROR(call, error) CHECK((call) == -1 && errno == (error))

struct region {
	int fd;
	size_t pages;
	uint8_t (*page)[PAGE];
};

struct region region_open(size_t pages);
void region_close(struct region *region);
void *region_map(const struct region *region);
struct specvm_cow_status region_status(const struct region *region);

/* Each returns what its ioctl does. */
int region_with_id(const struct region *region, unsigned long request, uint64_t id);
int region_with_range(const struct region *region, unsigned long request, uint64_t first,
		      uint64_t count);
int region_read(const struct region *region, uint64_t id, uint64_t first, uint64_t count,
		void *buffer);
int region_take_changed(const struct region *region, uint64_t *bits);

static inline size_t pick(size_t below)
{
	return (size_t)random() % below;
}

void test_model(char **arguments);
void test_races(char **arguments);
void test_dma(char **arguments);
void test_errors(char **arguments);
void test_shortage(char **arguments);

#endif
