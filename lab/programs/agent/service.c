/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A service that outsiders talk to, a line at a time.  It answers "add" by
 * raising its counter, "get" with the counter, "clock" with the time in
 * nanoseconds, and any other line with itself.
 *
 * Its address is a TCP port ("7000"), a character device ("/dev/ttyS1") or a
 * NIC ("eth0").  On a NIC a line is one Ethernet frame of an experimental type,
 * which nothing sends again: what the gate loses or repeats stays visible.
 */

#include "agent.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <fcntl.h>
#include <net/ethernet.h>
#include <net/if.h>
#include <netinet/tcp.h>
#include <netpacket/packet.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <time.h>
#include <unistd.h>

#define FRAME_TYPE 0x88b5
#define MAX_LINE 1400
#define MAX_SERVICES 32

typedef struct Service {
    char *address;
    int fd;
    struct sockaddr_ll nic; /* where frames go; all zero unless on a NIC */
    atomic_long counter;
    atomic_long lines;
} Service;

typedef struct Stream {
    Service *service;
    int fd;
} Stream;

static Service services[MAX_SERVICES];
static atomic_int service_count;

static bool send_line(Service *service, int fd, const char *line)
{
    if (service->nic.sll_ifindex) {
        return sendto(fd, line, strlen(line), 0, (void *)&service->nic,
                      sizeof(service->nic)) >= 0;
    }
    return write_all(fd, line, strlen(line));
}

static void answer(Service *service, int fd, char *line)
{
    if (strcmp(line, "add\n") == 0) {
        sprintf(line, "%ld\n", ++service->counter);
    } else if (strcmp(line, "get\n") == 0) {
        sprintf(line, "%ld\n", (long)service->counter);
    } else if (strcmp(line, "clock\n") == 0) {
        struct timespec now;

        clock_gettime(CLOCK_MONOTONIC, &now);
        sprintf(line, "%ld%09ld\n", now.tv_sec, now.tv_nsec);
    }
    send_line(service, fd, line);
    service->lines++;
}

static void *serve_stream(void *opaque)
{
    Stream *stream = opaque;
    bool is_device = stream->fd == stream->service->fd;
    FILE *in = fdopen(stream->fd, "r");
    char line[MAX_LINE];

    for (;;) {
        if (fgets(line, sizeof(line), in)) {
            answer(stream->service, stream->fd, line);
        } else if (is_device) {
            /* A virtio-serial port reads as empty while it has no peer. */
            clearerr(in);
            usleep(50000);
        } else {
            break;
        }
    }
    fclose(in);
    free(stream);
    return NULL;
}

static void start_stream(Service *service, int fd)
{
    Stream *stream = malloc(sizeof(*stream));

    *stream = (Stream){ service, fd };
    spawn(serve_stream, stream);
}

static void *serve_tcp(void *opaque)
{
    Service *service = opaque;
    int fd;

    while ((fd = accept4(service->fd, NULL, NULL, SOCK_CLOEXEC)) >= 0) {
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
        start_stream(service, fd);
    }
    return NULL;
}

static void *serve_frames(void *opaque)
{
    Service *service = opaque;
    char line[MAX_LINE + 1];

    for (;;) {
        ssize_t size = recv(service->fd, line, MAX_LINE, 0);

        if (size > 0) {
            line[size] = '\0';
            answer(service, service->fd, line);
        }
    }
    return NULL;
}

static bool start_tcp(Service *service)
{
    service->fd = listen_on(service->address);
    if (service->fd < 0) {
        return false;
    }
    spawn(serve_tcp, service);
    return true;
}

static bool start_device(Service *service)
{
    struct termios mode;

    service->fd = open(service->address, O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (service->fd < 0) {
        return false;
    }
    if (tcgetattr(service->fd, &mode) == 0) {
        cfmakeraw(&mode);
        cfsetspeed(&mode, B115200);
        tcsetattr(service->fd, TCSANOW, &mode);
    }
    start_stream(service, service->fd);
    return true;
}

static bool start_nic(Service *service)
{
    service->nic = (struct sockaddr_ll){
        .sll_family = AF_PACKET,
        .sll_protocol = htons(FRAME_TYPE),
        .sll_ifindex = if_nametoindex(service->address),
        .sll_halen = ETH_ALEN,
        .sll_addr = { 0xff, 0xff, 0xff, 0xff, 0xff, 0xff },
    };
    service->fd = socket(AF_PACKET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (!service->nic.sll_ifindex ||
        bind(service->fd, (void *)&service->nic, sizeof(service->nic)) < 0) {
        return false;
    }
    /* Replayed input comes all at once. */
    setsockopt(service->fd, SOL_SOCKET, SO_RCVBUFFORCE, &(int){ 8 << 20 },
               sizeof(int));
    spawn(serve_frames, service);
    return true;
}

/* serve ADDRESS: starts a service.  It lasts as long as the agent. */
static int service_serve(char **args, FILE *out)
{
    Service *service = &services[service_count];
    bool started;

    if (service_count == MAX_SERVICES) {
        fprintf(out, "there are %d services already\n", MAX_SERVICES);
        return 1;
    }
    *service = (Service){ .address = strdup(args[0]) };
    if (isdigit(args[0][0])) {
        started = start_tcp(service);
    } else {
        started =
            args[0][0] == '/' ? start_device(service) : start_nic(service);
    }
    if (!started) {
        return complain(out, args[0]);
    }
    service_count++;
    return 0;
}
VERB("serve", 1, service_serve)

static Service *find_service(const char *address, FILE *out)
{
    for (int i = 0; i < service_count; i++) {
        if (strcmp(services[i].address, address) == 0) {
            return &services[i];
        }
    }
    fprintf(out, "nothing is served at %s\n", address);
    return NULL;
}

/* served ADDRESS: prints the service's counter, and the lines it answered. */
static int service_served(char **args, FILE *out)
{
    Service *service = find_service(args[0], out);

    if (!service) {
        return 1;
    }
    fprintf(out, "%ld %ld\n", (long)service->counter, (long)service->lines);
    return 0;
}
VERB("served", 1, service_served)

/*
 * say ADDRESS TEXT [COUNT]: sends a line on a served device or NIC, unasked;
 * or COUNT lines, "0 TEXT", "1 TEXT" and so on.
 */
static int service_say(char **args, FILE *out)
{
    Service *service = find_service(args[0], out);
    long count = args[2] ? atol(args[2]) : 1;
    char line[MAX_LINE];

    for (long i = 0; service && i < count; i++) {
        int prefix = args[2] ? sprintf(line, "%ld ", i) : 0;

        snprintf(line + prefix, sizeof(line) - prefix, "%s\n", args[1]);
        if (!send_line(service, service->fd, line)) {
            return complain(out, args[0]);
        }
    }
    return !service;
}
VERB("say", 2, service_say)
