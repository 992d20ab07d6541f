/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * store PORT FILE: a service on IPv4 and IPv6, with a process for each
 * connection, so that the tracker can tell them apart.  It answers lines:
 *
 *   add      raises a counter of the connection, in memory
 *   put      raises the counter in FILE
 *   commit   the same, and flushes it
 *   leave    the same, and closes the connection in place of an answer
 *   get      reads the counter in FILE
 *   barrier  waits until the VM depends on nothing, and sends the result
 *   count N  sends the numbers below N
 *   flag N   shows N to the host, past the gate and the tracker
 *
 * and any other line with itself.
 */
#include <err.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/io.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "../../../guest-tools/include/specvm-driver.h"

#define FLAG_PORT 0x3ff /* the first UART's scratch register */

static long load(int file)
{
    long value = 0;

    if (pread(file, &value, sizeof(value), 0) < 0) {
        err(1, "read");
    }
    return value;
}

static long put(int file, bool flush)
{
    long value = load(file) + 1;

    if (pwrite(file, &value, sizeof(value), 0) < 0 ||
        (flush && fdatasync(file) < 0)) {
        err(1, "write");
    }
    return value;
}

static int barrier(void)
{
    int device = open(SPECVM_DEVICE_PATH, O_RDONLY);
    int result = ioctl(device, SPECVM_IOC_BARRIER);

    close(device);
    return result;
}

static void serve(int connection, int file)
{
    FILE *in = fdopen(connection, "r");
    long counter = 0, count;
    char line[256];

    while (fgets(line, sizeof(line), in)) {
        if (!strcmp(line, "add\n")) {
            dprintf(connection, "%ld\n", ++counter);
        } else if (!strcmp(line, "put\n") || !strcmp(line, "commit\n")) {
            dprintf(connection, "%ld\n", put(file, line[0] == 'c'));
        } else if (!strcmp(line, "leave\n")) {
            put(file, true);
            close(connection); /* lines that have been read are still served */
        } else if (!strcmp(line, "get\n")) {
            dprintf(connection, "%ld\n", load(file));
        } else if (!strcmp(line, "barrier\n")) {
            dprintf(connection, "%d\n", barrier());
        } else if (sscanf(line, "count %ld", &count) == 1) {
            for (long i = 0; i < count; i++) {
                dprintf(connection, "%ld\n", i);
            }
        } else if (sscanf(line, "flag %ld", &count) == 1) {
            outb(count, FLAG_PORT);
        } else {
            dprintf(connection, "%s", line);
        }
    }
}

int main(int argc, char **argv)
{
    struct sockaddr_in6 address = { .sin6_family = AF_INET6 };
    int listener = socket(AF_INET6, SOCK_STREAM, 0);
    int file, on = 1;

    if (argc != 3) {
        errx(2, "usage: store PORT FILE");
    }
    address.sin6_port = htons(atoi(argv[1]));
    file = open(argv[2], O_RDWR | O_CREAT, 0600);
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    if (file < 0 || bind(listener, (void *)&address, sizeof(address)) < 0 ||
        listen(listener, SOMAXCONN) < 0 || ioperm(FLAG_PORT, 1, 1) < 0 ||
        daemon(0, 0) < 0) {
        err(1, "cannot start");
    }
    signal(SIGCHLD, SIG_IGN);
    for (;;) {
        int connection = accept(listener, NULL, NULL);

        if (connection >= 0 && !fork()) {
            serve(connection, file);
            return 0;
        }
        close(connection);
    }
}
