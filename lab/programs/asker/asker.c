/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Asks in the ways that specvm-guest does not.  Prints a line for each call:
 * its answer, or the name of its errno.
 *
 *     asker threads RESOLVER COUNT    all at once, each its own number
 *     asker row RESOLVER COUNT        one after the other
 *     asker large RESOLVER COUNT      the same, padded to the largest size
 *     asker each RESOLVER QUESTION... for real answers, and prints nothing
 *     asker signals RESOLVER          under a signal every millisecond
 *     asker small RESOLVER            with room for four bytes
 *     asker malformed RESOLVER        past the library
 */
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/time.h>

#include "specvm-calls.h"
#include "specvm-driver.h"
#include "specvm.h"

static int vm;
static const char *resolver;
static bool is_padded;
static volatile sig_atomic_t signals;

static void *ask(void *number)
{
    struct specvm_answer answer;
    char text[32], buffer[64];
    static char padded[SPECVM_MAX_QUESTION];
    char *question = is_padded ? padded : text;
    int length = sprintf(question, "%ld", (long)number);

    if (specvm_ask(vm, resolver, question,
                   is_padded ? SPECVM_MAX_QUESTION : length, buffer,
                   sizeof(buffer), 0, &answer) < 0) {
        printf("%s %s\n", question, strerrorname_np(errno));
    } else {
        printf("%s %.*s\n", question, (int)answer.length, buffer);
    }
    fflush(stdout);
    return NULL;
}

static void ask_in_threads(long count)
{
    pthread_t threads[count];
    pthread_attr_t small;

    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 64 << 10);
    for (long i = 0; i < count; i++) {
        if (pthread_create(&threads[i], &small, ask, (void *)i)) {
            errx(1, "cannot start thread %ld", i);
        }
    }
    for (long i = 0; i < count; i++) {
        pthread_join(threads[i], NULL);
    }
}

static void ask_exactly(const char *question)
{
    struct specvm_answer answer;
    char buffer[4096];

    if (specvm_ask(vm, resolver, question, strlen(question), buffer,
                   sizeof(buffer), SPECVM_EXACT, &answer) < 0) {
        errx(1, "%s: %s", question, specvm_strerror(errno));
    }
}

static void count_signal(int number)
{
    (void)number;
    signals++;
}

static void ask_under_signals(void)
{
    sigaction(SIGALRM, &(struct sigaction){ .sa_handler = count_signal }, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){ { 0, 1000 }, { 0, 1000 } },
              NULL);
    ask(0);
    setitimer(ITIMER_REAL, &(struct itimerval){ 0 }, NULL);
    puts(signals ? "signalled" : "undisturbed");
}

static void ask_with_small_buffer(void)
{
    struct specvm_answer answer;
    char buffer[] = "untouched";
    int result = specvm_ask(vm, resolver, "0", 1, buffer, 4, 0, &answer);

    printf("%s %zu %s\n", result ? strerrorname_np(errno) : "fits",
           answer.length, buffer);
}

static void try_call(const char *name, struct specvm_call_args args)
{
    if (ioctl(vm, SPECVM_IOC_CALL, &args) < 0) {
        printf("%s %s\n", name, strerrorname_np(errno));
    } else {
        printf("%s %s\n", name,
               args.reply.outcome == SPECVM_ANSWERED    ? "answered"
               : args.reply.outcome == SPECVM_MALFORMED ? "malformed"
                                                        : "other");
    }
}

#define TRY(name, change)                    \
    do {                                     \
        struct specvm_call_args args = good; \
        change;                              \
        try_call(name, args);                \
    } while (0)

static void ask_malformed(void)
{
    char buffer[64];
    struct specvm_call_args good = {
        .request = { .operation = SPECVM_CALL_ASK,
                     .question_length = 1,
                     .capacity = sizeof(buffer) },
        .question = (uintptr_t)"0",
        .answer = (uintptr_t)buffer,
    };

    snprintf(good.request.resolver, SPECVM_RESOLVER_SIZE, "%s", resolver);
    TRY("operation", args.request.operation = 99);
    TRY("flags", args.request.flags = 0x80);
    TRY("no-name", args.request.resolver[0] = 0);
    TRY("odd-name", args.request.resolver[0] = '\n');
    TRY("long-name", memset(args.request.resolver, 'x', SPECVM_RESOLVER_SIZE));
    TRY("long-question", args.request.question_length = -1);
    TRY("long-answer", args.request.capacity = SPECVM_ANSWER_MAX + 1);
    TRY("no-question", args.question = 0);
    TRY("no-buffer", args.answer = 0);
    TRY("good", (void)0);
    printf("untrack %s\n",
           ioctl(vm, SPECVM_IOC_UNTRACK) ? strerrorname_np(errno) : "done");
}

int main(int argc, char **argv)
{
    long count = argc > 3 ? atol(argv[3]) : 1;

    vm = specvm_open();
    if (vm < 0 || argc < 3) {
        errx(2, "no device, or too few arguments");
    }
    resolver = argv[2];
    is_padded = !strcmp(argv[1], "large");
    if (!strcmp(argv[1], "threads")) {
        ask_in_threads(count);
    } else if (is_padded || !strcmp(argv[1], "row")) {
        for (long i = 0; i < count; i++) {
            ask((void *)i);
        }
    } else if (!strcmp(argv[1], "each")) {
        for (int i = 3; i < argc; i++) {
            ask_exactly(argv[i]);
        }
    } else if (!strcmp(argv[1], "signals")) {
        ask_under_signals();
    } else if (!strcmp(argv[1], "small")) {
        ask_with_small_buffer();
    } else {
        ask_malformed();
    }
    return 0;
}
