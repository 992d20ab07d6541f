/* SPDX-License-Identifier: GPL-2.0-or-later */

#include "predict.h"

#include <err.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "specvm.h"

static int check(int result)
{
    if (result < 0) {
        errx(EXIT_FAILURE, "%s.", specvm_strerror(errno));
    }
    return result;
}

static int open_vm(void)
{
    return check(specvm_open());
}

int predict_ask(const char *resolver, const char *question, bool exact,
                bool verbose)
{
    static char input[SPECVM_MAX_QUESTION + 1], buffer[SPECVM_MAX_ANSWER];
    size_t length = strlen(question);
    struct specvm_answer answer;

    if (!strcmp(question, "-")) {
        question = input;
        length = fread(input, 1, sizeof(input), stdin);
        if (ferror(stdin)) {
            err(EXIT_FAILURE, "cannot read the question");
        }
    }
    if (specvm_ask(open_vm(), resolver, question, length, buffer,
                   sizeof(buffer), exact ? SPECVM_EXACT : 0, &answer) < 0) {
        errx(EXIT_FAILURE, "%s: %s%s%.*s.", resolver, specvm_strerror(errno),
             answer.length ? ": " : "", (int)answer.length, buffer);
    }
    if (verbose && answer.prediction) {
        warnx("prediction %" PRIu64, answer.prediction);
    } else if (verbose) {
        warnx("real answer%s", answer.corrected ? ", after a rollback" : "");
    }
    fwrite(buffer, 1, answer.length, stdout);
    return EXIT_SUCCESS;
}

int predict_barrier(void)
{
    return check(specvm_barrier(open_vm()));
}

int predict_list(bool json)
{
    static struct specvm_speculation list[SPECVM_MAX_OPEN];
    int count = check(specvm_list(open_vm(), list, SPECVM_MAX_OPEN));

    fputs(json ? "[" : "", stdout);
    for (int i = 0; i < count; i++) {
        const char *owner = list[i].is_prediction ? "prediction" : "host";

        if (json) {
            printf("%s{\"id\": %" PRIu64 ", \"owner\": \"%s\", "
                   "\"age-ms\": %" PRIu32 "}",
                   i ? ", " : "", list[i].id, owner, list[i].age_ms);
        } else {
            printf("%" PRIu64 " %s %" PRIu32 " ms\n", list[i].id, owner,
                   list[i].age_ms);
        }
    }
    fputs(json ? "]\n" : "", stdout);
    return EXIT_SUCCESS;
}

int predict_abort(uint64_t id)
{
    return check(specvm_abort(open_vm(), id));
}
