/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Checked disk load.  Each block's content follows from a version that the
 * agent keeps in RAM, so a disk that is ahead of RAM or behind it is noticed.
 * All I/O is O_DIRECT, with a flush now and then.
 */

#include "agent.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define STEPS_PER_FLUSH 16

typedef struct Load {
    int fd;
    size_t blocks;
    long pause_us;
    uint32_t *versions; /* 0 for a block that this load has not written */
    pthread_t thread;
    struct Load *next;
} Load;

static Load *loads;
static atomic_bool stopping;
static atomic_long steps, faults;

static void expected_content(Load *load, size_t block, void *page)
{
    fill_page(page, (uint64_t)load->versions[block] << 32 | block);
}

static void check_block(Load *load, size_t block)
{
    _Alignas(PAGE) char found[PAGE], expected[PAGE];

    if (!load->versions[block]) {
        return;
    }
    expected_content(load, block, expected);
    if (pread(load->fd, found, PAGE, block * PAGE) != PAGE ||
        memcmp(found, expected, PAGE) != 0) {
        fprintf(stderr, "disk-load: block %zu is not at version %u\n", block,
                load->versions[block]);
        faults++;
    }
}

static void write_block(Load *load, size_t block, bool flush)
{
    _Alignas(PAGE) char page[PAGE];

    load->versions[block]++;
    expected_content(load, block, page);
    if (pwrite(load->fd, page, PAGE, block * PAGE) != PAGE ||
        (flush && fdatasync(load->fd) < 0)) {
        complain(stderr, "disk-load");
        faults++;
    }
}

static void *run_load(void *opaque)
{
    Load *load = opaque;
    uint64_t state = load->fd;

    for (long step = 1; !stopping; step++) {
        size_t block = next_random(&state) % load->blocks;

        check_block(load, block);
        write_block(load, block, step % STEPS_PER_FLUSH == 0);
        steps++;
        if (load->pause_us) {
            usleep(load->pause_us);
        }
    }
    for (size_t block = 0; block < load->blocks; block++) {
        check_block(load, block);
    }
    return NULL;
}

/*
 * disk-load DEVICE BLOCKS [PAUSE_US]: starts to check and rewrite the first
 * BLOCKS blocks of 4 KiB, in a random order.
 */
static int disk_load_start(char **args, FILE *out)
{
    int fd = open(args[0], O_RDWR | O_DIRECT | O_CLOEXEC);
    Load *load;

    if (fd < 0) {
        return complain(out, args[0]);
    }
    load = malloc(sizeof(*load));
    *load = (Load){
        .fd = fd,
        .blocks = atol(args[1]),
        .pause_us = args[2] ? atol(args[2]) : 0,
        .versions = calloc(atol(args[1]), sizeof(*load->versions)),
        .next = loads,
    };
    loads = load;
    return pthread_create(&load->thread, NULL, run_load, load) != 0;
}
VERB("disk-load", 2, disk_load_start)

/* disk-load-status: prints the blocks written and the faults, of all loads. */
static int disk_load_status(char **args, FILE *out)
{
    (void)args;
    fprintf(out, "%ld %ld\n", (long)steps, (long)faults);
    return 0;
}
VERB("disk-load-status", 0, disk_load_status)

/* disk-load-stop: ends all loads, checks every block and prints the status. */
static int disk_load_stop(char **args, FILE *out)
{
    stopping = true;
    while (loads) {
        Load *load = loads;

        loads = load->next;
        pthread_join(load->thread, NULL);
        close(load->fd);
        free(load->versions);
        free(load);
    }
    disk_load_status(args, out);
    stopping = false;
    steps = faults = 0;
    return 0;
}
VERB("disk-load-stop", 0, disk_load_stop)
