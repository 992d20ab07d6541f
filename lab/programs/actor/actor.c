/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A process that makes the system calls that the host dictates, and no others
 * than its connection takes.  __init__.py is the host's end.
 *
 * A request is a line of steps with ';' between them.  The reply has a number
 * for each: its result, or minus its errno.  A step is one of these:
 *
 *   NUMBER ARG...    a system call
 *   i386 NUMBER ARG  a 32-bit one
 *   poke ADDR xHEX   stores bytes
 *   peek ADDR        loads 64 bits
 *   await ADDR       waits until those are not zero
 *   asleep PID       waits until that process is blocked
 *   fork FD          a child serves that connection; so for "thread"
 *   exec             starts this program anew, which then replies with 0
 *   flag N           shows N to the host, past the gate and the tracker
 *   look             reads that flag
 *   again            starts the line over, until the next request comes
 *
 * An argument is a number, $N for the result of step N, or xHEX for a pointer
 * to those bytes.  A line may start with "N!", to show N after the reply.
 */

#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/io.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_LINE 8192
#define MAX_STEPS 128
#define MAX_ARGS 6
#define SCRATCH ((void *)0x10000000)
#define SCRATCH_SIZE (1 << 20)
#define FLAG_PORT 0x3ff /* the first UART's scratch register */

struct request {
    int connection;
    bool again;
    int step_count;
    long results[MAX_STEPS];
    size_t bytes_used;
    char bytes[MAX_LINE] __attribute__((aligned(8)));
};

static const char *program;

static void *serve(void *connection);

static long parse_argument(struct request *request, const char *word,
                           size_t *size)
{
    char *start = request->bytes + request->bytes_used;

    if (word[0] == '$') {
        return request->results[atoi(word + 1) % MAX_STEPS];
    }
    if (word[0] != 'x') {
        return strtol(word, NULL, 0);
    }
    *size = strlen(word + 1) / 2;
    for (size_t i = 0; i < *size; i++) {
        sscanf(word + 1 + 2 * i, "%2hhx", start + i);
    }
    request->bytes_used += (*size + 7) & ~7ul;
    return (long)start;
}

static bool is_asleep(long pid)
{
    char path[64], text[256] = "";
    int fd;

    snprintf(path, sizeof(path), "/proc/%ld/stat", pid);
    fd = open(path, O_RDONLY);
    if (fd < 0 || read(fd, text, sizeof(text) - 1) < 0) {
        err(1, "%s", path);
    }
    close(fd);
    return strstr(text, ") S ");
}

static long fork_actor(struct request *request, long connection)
{
    pid_t child = fork();

    if (child == 0) {
        close(request->connection);
        serve((void *)connection);
        _exit(0);
    }
    close(connection);
    return child;
}

static long start_thread(long connection)
{
    pthread_t thread;

    errno = pthread_create(&thread, NULL, serve, (void *)connection);
    return errno ? -1 : pthread_detach(thread);
}

static long exec_actor(struct request *request)
{
    char connection[16];

    snprintf(connection, sizeof(connection), "%d", request->connection);
    return execl(program, program, "resume", connection, NULL);
}

static long run_step(struct request *request, char *step)
{
    const char *verb = strsep(&step, " ");
    long args[MAX_ARGS] = {};
    size_t size = 0;

    for (int i = 0; step && i < MAX_ARGS; i++) {
        args[i] = parse_argument(request, strsep(&step, " "), &size);
    }
    if (strcmp(verb, "i386") == 0) {
        __asm__ volatile("int $0x80" : "+a"(args[0]) : "b"(args[1]) : "memory");
        return (int)args[0];
    } else if (strcmp(verb, "poke") == 0) {
        memcpy((void *)args[0], (void *)args[1], size);
    } else if (strcmp(verb, "peek") == 0) {
        return *(volatile long *)args[0];
    } else if (strcmp(verb, "await") == 0) {
        while (!*(volatile long *)args[0]) {
            usleep(2000);
        }
        return *(volatile long *)args[0];
    } else if (strcmp(verb, "asleep") == 0) {
        while (!is_asleep(args[0])) {
            usleep(2000);
        }
    } else if (strcmp(verb, "fork") == 0) {
        return fork_actor(request, args[0]);
    } else if (strcmp(verb, "thread") == 0) {
        return start_thread(args[0]);
    } else if (strcmp(verb, "exec") == 0) {
        return exec_actor(request);
    } else if (strcmp(verb, "flag") == 0) {
        outb(args[0], FLAG_PORT);
    } else if (strcmp(verb, "look") == 0) {
        return inb(FLAG_PORT);
    } else if (strcmp(verb, "again") == 0) {
        struct pollfd next = { request->connection, POLLIN, 0 };

        request->again = poll(&next, 1, 0) == 0;
    } else if (*verb) {
        return syscall(atol(verb), args[0], args[1], args[2], args[3], args[4],
                       args[5]);
    }
    return 0;
}

static void run_line(struct request *request, const char *line)
{
    char copy[MAX_LINE], *rest;

    do {
        rest = strcpy(copy, line);
        request->again = false;
        request->step_count = 0;
        request->bytes_used = 0;
        while (rest && request->step_count < MAX_STEPS) {
            long result = run_step(request, strsep(&rest, ";"));

            request->results[request->step_count++] =
                result == -1 ? -errno : result;
        }
    } while (request->again);
}

/* Takes one line and no more: the next may be for the program after an exec. */
static bool read_line(int connection, char *line)
{
    for (size_t length = 0; length < MAX_LINE - 1;) {
        ssize_t got =
            recv(connection, line + length, MAX_LINE - 1 - length, MSG_PEEK);
        char *end = got > 0 ? memchr(line + length, '\n', got) : NULL;

        if (got < 0 && errno == EINTR) {
            continue;
        }
        if (got <= 0) {
            return false;
        }
        length += read(connection, line + length,
                       end ? end + 1 - (line + length) : got);
        if (end) {
            *end = '\0';
            return true;
        }
    }
    return false;
}

static void *serve(void *connection)
{
    struct request request = { .connection = (intptr_t)connection };
    char line[MAX_LINE], reply[MAX_STEPS * 24];

    while (read_line(request.connection, line)) {
        char *steps = strchr(line, '!');
        int length = 0;

        run_line(&request, steps ? steps + 1 : line);
        for (int i = 0; i < request.step_count; i++) {
            length += sprintf(reply + length, "%ld ", request.results[i]);
        }
        reply[length - 1] = '\n';
        send(request.connection, reply, length, MSG_NOSIGNAL);
        if (steps) {
            outb(atoi(line), FLAG_PORT);
        }
    }
    close(request.connection);
    return NULL;
}

static void interrupt(int number)
{
    (void)number;
}

/* "actor listen PORT" serves the first connection; the listener is fd 3. */
int main(int argc, char **argv)
{
    struct sigaction handler = { .sa_handler = interrupt };
    struct sockaddr_in address = { .sin_family = AF_INET };
    int on = 1, listener;
    intptr_t connection;

    if (argc != 3) {
        errx(2, "usage: actor listen PORT");
    }
    program = argv[0];
    sigaction(SIGUSR2, &handler, NULL);
    signal(SIGPIPE, SIG_IGN);
    if (mmap(SCRATCH, SCRATCH_SIZE, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != SCRATCH) {
        err(1, "mmap");
    }
    if (strcmp(argv[1], "resume") == 0) {
        connection = atoi(argv[2]);
        send(connection, "0\n", 2, MSG_NOSIGNAL);
    } else {
        closefrom(3);
        address.sin_port = htons(atoi(argv[2]));
        listener = socket(AF_INET, SOCK_STREAM, 0);
        setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
        if (ioperm(FLAG_PORT, 1, 1) ||
            bind(listener, (struct sockaddr *)&address, sizeof(address)) ||
            listen(listener, 16)) {
            err(1, "cannot listen");
        }
        connection = accept(listener, NULL, NULL);
    }
    serve((void *)connection);
    return 0;
}
