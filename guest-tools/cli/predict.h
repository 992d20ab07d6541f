/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The verbs for predictions.  They return the exit status, or exit. */
#ifndef SPECVM_CLI_PREDICT_H
#define SPECVM_CLI_PREDICT_H

#include <stdbool.h>
#include <stdint.h>

/* The question "-" is standard input. */
int predict_ask(const char *resolver, const char *question, bool exact,
                bool verbose);
int predict_barrier(void);
int predict_list(bool json);
int predict_abort(uint64_t id);

#endif
