/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Checked reads of a medium whose every 64-bit word holds its own offset. */

#include "agent.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <unistd.h>

/* More than a drive hands over in one piece without DMA. */
#define READ_BYTES (4 * PAGE)

static atomic_long reads, faults;

static void *read_on(void *opaque)
{
    int fd = (intptr_t)opaque;
    uint64_t state = fd, places = lseek(fd, 0, SEEK_END) / READ_BYTES;
    _Alignas(PAGE) uint64_t words[READ_BYTES / sizeof(uint64_t)];

    for (;; reads++) {
        uint64_t offset = next_random(&state) % places * READ_BYTES;
        bool right = pread(fd, words, READ_BYTES, offset) == READ_BYTES;

        for (size_t i = 0; right && i < READ_BYTES / sizeof(*words); i++) {
            right = words[i] == offset + i * sizeof(*words);
        }
        faults += !right;
    }
    return NULL;
}

/* read-load DEVICE: reads it at random, for as long as the agent lasts. */
static int read_load_start(char **args, FILE *out)
{
    intptr_t fd = open(args[0], O_RDONLY | O_DIRECT | O_CLOEXEC);

    if (fd < 0) {
        return complain(out, args[0]);
    }
    spawn(read_on, (void *)fd);
    return 0;
}
VERB("read-load", 1, read_load_start)

/* read-load-status: prints the reads and the wrong ones, of all loads. */
static int read_load_status(char **args, FILE *out)
{
    (void)args;
    fprintf(out, "%ld %ld\n", (long)reads, (long)faults);
    return 0;
}
VERB("read-load-status", 0, read_load_status)
