/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Verbs that run programs, and that ask the kernel simple things. */

#include "agent.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/cdrom.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* echo WORD...: prints each word on a line. */
static int system_echo(char **args, FILE *out)
{
    for (; *args; args++) {
        fprintf(out, "%s\n", *args);
    }
    return 0;
}
VERB("echo", 0, system_echo)

/* sh SCRIPT: runs it, and prints its output and errors until both close. */
static int system_sh(char **args, FILE *out)
{
    char *script, buffer[PAGE];
    FILE *child;
    size_t size;
    int status;

    if (asprintf(&script, "exec 2>&1 </dev/null\n%s", args[0]) < 0) {
        return complain(out, "asprintf");
    }
    child = popen(script, "re");
    free(script);
    if (!child) {
        return complain(out, "popen");
    }
    while ((size = fread(buffer, 1, sizeof(buffer), child))) {
        fwrite(buffer, 1, size, out);
    }
    status = pclose(child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
VERB("sh", 1, system_sh)

/* insmod FILE...: loads modules, without a process for each. */
static int system_insmod(char **args, FILE *out)
{
    int status = 0;

    for (; *args; args++) {
        int fd = open(*args, O_RDONLY | O_CLOEXEC);

        if (fd >= 0 && syscall(SYS_finit_module, fd, "", 0) < 0) {
            status = complain(out, *args);
        }
        close(fd);
    }
    return status;
}
VERB("insmod", 0, system_insmod)

/* on-cpu NUMBER VERB ARG...: runs another verb on that CPU. */
static int system_on_cpu(char **args, FILE *out)
{
    cpu_set_t cpus;

    CPU_ZERO(&cpus);
    CPU_SET(atoi(args[0]), &cpus);
    if (sched_setaffinity(0, sizeof(cpus), &cpus) < 0) {
        return complain(out, "sched_setaffinity");
    }
    return verb_run(args + 1, out);
}
VERB("on-cpu", 2, system_on_cpu)

/* eject DEVICE: opens the tray of a CD drive. */
static int system_eject(char **args, FILE *out)
{
    int fd = open(args[0], O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    int status = ioctl(fd, CDROMEJECT) < 0 ? complain(out, args[0]) : 0;

    close(fd);
    return status;
}
VERB("eject", 1, system_eject)

/* random: prints 64 bits from the kernel's generator. */
static int system_random(char **args, FILE *out)
{
    uint64_t number;

    (void)args;
    if (getrandom(&number, sizeof(number), 0) < 0) {
        return complain(out, "getrandom");
    }
    fprintf(out, "%016" PRIx64 "\n", number);
    return 0;
}
VERB("random", 0, system_random)

/* clocks: prints the monotonic and the real-time clock, in seconds. */
static int system_clocks(char **args, FILE *out)
{
    (void)args;
    fprintf(out, "%f %f\n", seconds(CLOCK_MONOTONIC), seconds(CLOCK_REALTIME));
    return 0;
}
VERB("clocks", 0, system_clocks)

/* sleep MILLISECONDS */
static int system_sleep(char **args, FILE *out)
{
    return usleep(atol(args[0]) * 1000) < 0 ? complain(out, "usleep") : 0;
}
VERB("sleep", 1, system_sleep)
