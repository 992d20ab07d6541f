// SPDX-License-Identifier: GPL-2.0-or-later
/* Drives /dev/specvm-cow.  Each command exits with 0 if the module has done right. */

#include <stdio.h>
#include <unistd.h>

#include "selftest.h"

/* Writes to every page under each of some checkpoints, says so, and stays. */
static void hold(char **arguments)
{
	struct region region = region_open(atol(arguments[0]));
	long checkpoints = atol(arguments[1]);

	for (long id = 0; id <= checkpoints; id++) {
		if (id && region_with_id(&region, SPECVM_COW_CHECKPOINT, id) < 0)
			err(1, "checkpoint %ld", id);
		for (size_t i = 0; i < region.pages; i++)
			region.page[i][0] = id + 1;
	}
	/* The mapping alone must keep region and module. */
	close(region.fd);
	puts("holding");
	fflush(stdout);
	pause();
}

static const struct {
	const char *name;
	const char *usage;
	int arguments;
	void (*run)(char **arguments);
} commands[] = {
	{ "model", "SEED STEPS", 2, test_model },
	{ "races", "ROUNDS", 1, test_races },
	{ "dma", "SLOW_DISK", 1, test_dma },
	{ "errors", "", 0, test_errors },
	{ "shortage", "CGROUP", 1, test_shortage },
	{ "hold", "PAGES CHECKPOINTS", 2, hold },
};

int main(int argc, char **argv)
{
	size_t count = sizeof(commands) / sizeof(commands[0]);

	for (size_t i = 0; i < count; i++) {
		if (argc == 2 + commands[i].arguments && !strcmp(argv[1], commands[i].name)) {
			commands[i].run(argv + 2);
			printf("%s: ok\n", argv[1]);
			return 0;
		}
	}
	for (size_t i = 0; i < count; i++)
		fprintf(stderr, "usage: %s %s %s\n", argv[0], commands[i].name, commands[i].usage);
	return 2;
}
