/* SPDX-License-Identifier: GPL-2.0-or-later */
/* specvm-guest: its table of verbs, and their options. */

#include <ctype.h>
#include <err.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "list.h"
#include "predict.h"
#include "tracker.h"

#define EXIT_USAGE 2
#define MAX_TASKS 4194304 /* as many as Linux has process ids */

enum {
    OPTION_JSON = 1 << 8,
    OPTION_VERBOSE = 1 << 9,
    OPTION_MAX_TASKS = 1 << 10,
    OPTION_EXACT = 1 << 11,
};

struct request {
    unsigned options;
    unsigned max_tasks;
    char **operands;
};

struct verb {
    const char *name;
    const char *synopsis;
    const char *summary;
    unsigned options;
    int operands;
    int (*run)(const struct request *request);
};

static long parse_count(const char *text, const char *what, long max)
{
    char *end;
    long number = strtol(text, &end, 10);

    while (isspace((unsigned char)*end)) {
        end++;
    }
    if (*end || number < 1 || number > max) {
        errx(EXIT_USAGE, "%s must be a number from 1 to %ld, not '%s'.", what,
             max, text);
    }
    return number;
}

static int run_start(const struct request *request)
{
    struct tracker_options options = {
        .max_tasks = request->max_tasks,
        .verbose = request->options & OPTION_VERBOSE,
    };

    return tracker_start(&options);
}

static int run_stop(const struct request *request)
{
    return tracker_stop();
}

static int run_status(const struct request *request)
{
    return tracker_status(request->options & OPTION_JSON);
}

static int run_why(const struct request *request)
{
    return tracker_why(parse_count(request->operands[0], "PID", MAX_TASKS),
                       request->options & OPTION_JSON);
}

static int run_mounts(const struct request *request)
{
    return list_mounts();
}

static int run_ask(const struct request *request)
{
    return predict_ask(request->operands[0], request->operands[1],
                       request->options & OPTION_EXACT,
                       request->options & OPTION_VERBOSE);
}

static int run_barrier(const struct request *request)
{
    return predict_barrier();
}

static int run_open(const struct request *request)
{
    return predict_list(request->options & OPTION_JSON);
}

static int run_abort(const struct request *request)
{
    const char *id = request->operands[0];

    return predict_abort(
        strcmp(id, "newest") ? parse_count(id, "ID", LONG_MAX - 1) : 0);
}

static const struct verb verbs[] = {
    { "why", "why PID [--json]", "tell what a process's output waits for",
      OPTION_JSON, 1, run_why },
    { "status", "status [--json]", "show the tracker's state and the marks",
      OPTION_JSON, 0, run_status },
    { "start", "start [--max-tasks N] [--verbose]", "start the tracker",
      OPTION_MAX_TASKS | OPTION_VERBOSE, 0, run_start },
    { "stop", "stop", "stop it; the VM then waits as one", 0, 0, run_stop },
    { "mounts", "mounts", "list the xsync mounts", 0, 0, run_mounts },
    { "ask", "ask [--exact] [--verbose] RESOLVER QUESTION",
      "print an answer, maybe a predicted one", OPTION_EXACT | OPTION_VERBOSE,
      2, run_ask },
    { "barrier", "barrier", "wait until all so far has committed", 0, 0,
      run_barrier },
    { "open", "open [--json]", "list the open speculations", OPTION_JSON, 0,
      run_open },
    { "abort", "abort ID|newest", "roll back to a prediction", 0, 1,
      run_abort },
    {},
};

static int print_help(void)
{
    puts("usage: specvm-guest VERB\n");
    for (const struct verb *verb = verbs; verb->name; verb++) {
        printf("  %s\n      %s\n", verb->synopsis, verb->summary);
    }
    return EXIT_SUCCESS;
}

static int dispatch(int argc, char **argv)
{
    static const struct option known[] = {
        { "exact", no_argument, NULL, OPTION_EXACT },
        { "help", no_argument, NULL, 'h' },
        { "json", no_argument, NULL, OPTION_JSON },
        { "max-tasks", required_argument, NULL, OPTION_MAX_TASKS },
        { "verbose", no_argument, NULL, OPTION_VERBOSE },
        {},
    };
    struct request request = {};
    const struct verb *verb;
    int option;

    while ((option = getopt_long(argc, argv, "h", known, NULL)) != -1) {
        if (option == 'h') {
            return print_help();
        }
        if (option == '?') {
            return EXIT_USAGE;
        }
        if (option == OPTION_MAX_TASKS) {
            request.max_tasks = parse_count(optarg, "--max-tasks", MAX_TASKS);
        }
        request.options |= option;
    }
    if (optind == argc) {
        errx(EXIT_USAGE, "a verb is missing. Try 'specvm-guest --help'.");
    }
    for (verb = verbs; verb->name && strcmp(verb->name, argv[optind]);) {
        verb++;
    }
    if (!verb->name) {
        errx(EXIT_USAGE, "unknown verb '%s'. Try 'specvm-guest --help'.",
             argv[optind]);
    }
    if (request.options & ~verb->options ||
        argc - optind - 1 != verb->operands) {
        errx(EXIT_USAGE, "usage: specvm-guest %s", verb->synopsis);
    }
    request.operands = argv + optind + 1;
    return verb->run(&request);
}

int main(int argc, char **argv)
{
    int status = dispatch(argc, argv);

    if (fflush(stdout) || ferror(stdout)) {
        err(EXIT_FAILURE, "cannot write");
    }
    return status;
}
