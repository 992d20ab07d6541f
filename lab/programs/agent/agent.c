/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The table of verbs, and what they share. */

#include "agent.h"

#include <arpa/inet.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static Verb *verbs;

void verb_register(Verb *verb)
{
    verb->next = verbs;
    verbs = verb;
}

int verb_run(char **words, FILE *out)
{
    int count = 0;

    while (words[count]) {
        count++;
    }
    for (Verb *verb = verbs; verb && count; verb = verb->next) {
        if (strcmp(verb->name, words[0]) != 0) {
            continue;
        }
        if (count - 1 < verb->min_args) {
            fprintf(out, "%s needs %d arguments\n", verb->name, verb->min_args);
            return 2;
        }
        return verb->func(words + 1, out);
    }
    fprintf(out, "unknown verb; there are:");
    for (Verb *verb = verbs; verb; verb = verb->next) {
        fprintf(out, " %s", verb->name);
    }
    fprintf(out, "\n");
    return 2;
}

int complain(FILE *out, const char *what)
{
    fprintf(out, "%s: %s\n", what, strerror(errno));
    return 1;
}

void spawn(void *(*func)(void *), void *opaque)
{
    pthread_t thread;

    errno = pthread_create(&thread, NULL, func, opaque);
    if (errno) {
        exit(complain(stderr, "pthread_create"));
    }
    pthread_detach(thread);
}

bool write_all(int fd, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t written = write(fd, (const char *)data + done, size - done);

        if (written < 0) {
            return false;
        }
        done += written;
    }
    return true;
}

int listen_on(const char *port)
{
    struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_port = htons(atoi(port)),
    };
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

    if (bind(fd, (void *)&address, sizeof(address)) < 0 ||
        listen(fd, SOMAXCONN) < 0) {
        return -1;
    }
    return fd;
}

double seconds(clockid_t clock)
{
    struct timespec now;

    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

uint64_t next_random(uint64_t *state)
{
    /* A linear congruential generator with Knuth's constants. */
    *state = *state * 6364136223846793005ULL + 1442695040888963407ULL;
    return *state ^ (*state >> 32);
}

void fill_page(void *page, uint64_t seed)
{
    uint64_t *words = page;

    for (size_t i = 0; i < PAGE / sizeof(*words); i++) {
        words[i] = next_random(&seed);
    }
}

/* Unlike SIG_IGN, a handler is not passed on to the programs that we run. */
static void survive_signal(int number)
{
    (void)number;
}

int main(int argc, char **argv)
{
    (void)argc;
    signal(SIGPIPE, survive_signal);
    return verb_run(argv + 1, stdout);
}
