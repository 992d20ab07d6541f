/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The options of speculation-verify: their limits and defaults. */
#ifndef SPECULATION_FEATURES_VERIFY_OPTIONS_H
#define SPECULATION_FEATURES_VERIFY_OPTIONS_H

#include "qapi/qapi-types-speculation.h"

#define VERIFY_MAX_AHEAD 64

typedef struct VerifyOptions {
    strList *verifiers;
    strList *exempt;
    int64_t interval_ns;
    uint64_t epoch_size;
    unsigned ahead;
    unsigned workers;
} VerifyOptions;

bool verify_options_check(const SpeculationVerifyOptions *given, Error **errp);

/* Replaces @options with @given, which has been checked. */
void verify_options_set(VerifyOptions *options,
                        const SpeculationVerifyOptions *given);

void verify_options_clear(VerifyOptions *options);

#endif
