/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Fills one of the tracker's tables.  Each use adds to the earlier ones.
 *
 *   crowd processes N  leaves N zombies
 *   crowd threads N    leaves N threads of one process
 *   crowd files N      leaves N files in /tmp that have been mapped
 *   crowd levels N     links address spaces into a chain of N levels
 */

#include <err.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define PAGE 4096
#define MAX_LEVELS 34

/*
 * Every tenth new address space has a higher domain_rank() than the last,
 * unless that wraps around.  It does so in at most two chains of three.
 */
#define RANK_STRIDE 10
#define CHAINS 3

static pid_t fork_or_exit(void)
{
    pid_t child = fork();

    if (child < 0) {
        err(1, "fork");
    }
    return child;
}

static void add_zombies(int count)
{
    for (int i = 0; i < count; i++) {
        if (fork_or_exit() == 0) {
            _exit(0);
        }
    }
}

static int sleep_on(void *unused)
{
    (void)unused;
    for (;;) {
        syscall(SYS_pause);
    }
    return 0;
}

/* Small stacks in one mapping, of which a process may have only so many. */
static void add_threads(int count)
{
    char *stacks = malloc((size_t)count * PAGE);

    for (int i = 1; i <= count; i++) {
        if (clone(sleep_on, stacks + (size_t)i * PAGE,
                  CLONE_VM | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD,
                  NULL) < 0) {
            err(1, "clone");
        }
    }
}

/* In a process that stays, and is stopped. */
static bool keep(void (*add)(int count), int count)
{
    pid_t keeper = fork_or_exit();
    int status;

    if (keeper == 0) {
        setsid(); /* or it would be hung up on when we exit */
        add(count);
        close_range(0, ~0u, 0);
        raise(SIGSTOP);
        _exit(0);
    }
    return waitpid(keeper, &status, WUNTRACED) > 0 && WIFSTOPPED(status);
}

static int new_file(int number)
{
    char path[64];
    int fd;

    snprintf(path, sizeof(path), "/tmp/crowd-%d-%d", getpid(), number);
    fd = open(path, O_CREAT | O_RDWR, 0600);
    if (fd < 0) {
        err(1, "%s", path);
    }
    return fd;
}

static void *map_shared(int fd)
{
    void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

    if (page == MAP_FAILED) {
        err(1, "mmap");
    }
    return page;
}

static void add_files(int count)
{
    for (int i = 0; i < count; i++) {
        int fd = new_file(i);

        munmap(map_shared(fd), PAGE);
        close(fd);
    }
}

/* Each member that maps the file has the lowest rank yet: it is the root. */
static void add_chain(int fd, int levels)
{
    pid_t members[MAX_LEVELS];

    for (int i = 0; i < levels; i++) {
        add_zombies(RANK_STRIDE - 1);
        members[i] = fork_or_exit();
        if (members[i] == 0) {
            raise(SIGSTOP);
            map_shared(fd);
            raise(SIGSTOP);
            _exit(0);
        }
        waitpid(members[i], NULL, WUNTRACED);
    }
    for (int i = levels - 1; i >= 0; i--) {
        kill(members[i], SIGCONT);
        waitpid(members[i], NULL, WUNTRACED);
    }
    for (int i = levels - 1; i >= 0; i--) {
        kill(members[i], SIGCONT);
        waitpid(members[i], NULL, 0);
    }
}

int main(int argc, char **argv)
{
    const char *table = argc == 3 ? argv[1] : "";
    int count = argc == 3 ? atoi(argv[2]) : 0;

    if (strcmp(table, "processes") == 0) {
        return !keep(add_zombies, count);
    } else if (strcmp(table, "threads") == 0) {
        return !keep(add_threads, count);
    } else if (strcmp(table, "files") == 0) {
        add_files(count);
    } else if (strcmp(table, "levels") == 0 && count <= MAX_LEVELS) {
        for (int i = 0; i < CHAINS; i++) {
            add_chain(new_file(i), count);
        }
    } else {
        errx(2, "usage: crowd processes|threads|files|levels COUNT");
    }
    return 0;
}
