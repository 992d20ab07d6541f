/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The agent of the lab's guests: a set of verbs.
 *
 * "agent VERB ARG..." runs one from a shell.  "agent listen" runs those that
 * the host sends, each on a thread of its own; what a verb leaves in memory is
 * then there for the next.  To add a workload, add a file with a VERB in it.
 */
#ifndef LAB_AGENT_H
#define LAB_AGENT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <time.h>

#define PAGE 4096

/* @args ends with NULL.  Prints its result to @out; returns an exit status. */
typedef int VerbFunc(char **args, FILE *out);

typedef struct Verb {
    const char *name;
    int min_args;
    VerbFunc *func;
    struct Verb *next;
} Verb;

void verb_register(Verb *verb);

/* Runs the verb @words[0] with the remaining words. */
int verb_run(char **words, FILE *out);

/* Makes @func the verb @name, which needs at least @min_args arguments. */
#define VERB(name, min_args, func)                                 \
    static void __attribute__((constructor)) register_##func(void) \
    {                                                              \
        static Verb verb = { name, min_args, func, NULL };         \
        verb_register(&verb);                                      \
    }

/* Prints @what and errno to @out.  Returns the exit status of a failure. */
int complain(FILE *out, const char *what);

/* Runs @func on a thread that nobody joins. */
void spawn(void *(*func)(void *), void *opaque);

bool write_all(int fd, const void *data, size_t size);

/* A socket that listens on the TCP port @port, or -1 with errno. */
int listen_on(const char *port);

double seconds(clockid_t clock);

/* The next number of the repeatable sequence that @state stands in. */
uint64_t next_random(uint64_t *state);

/* Fills a page with bytes that depend on @seed alone and do not compress. */
void fill_page(void *page, uint64_t seed);

#endif
