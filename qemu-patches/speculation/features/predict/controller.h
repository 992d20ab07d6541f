/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The controller that runs the resolvers: its QMP command, and the messages on
 * its link.  A question's serial number is never used again, not even after a
 * rollback.  Call with the BQL.
 */
#ifndef SPECULATION_FEATURES_PREDICT_CONTROLLER_H
#define SPECULATION_FEATURES_PREDICT_CONTROLLER_H

#include "qapi/qapi-builtin-types.h"
#include "speculation/specvm-calls.h"

typedef enum QuestionFlags {
    /* It depends on a speculation.  controller_release() will follow. */
    QUESTION_HELD = 1 << 0,
    /* One is a verifier's, so it must not be asked ahead. */
    QUESTION_UNVERIFIED = 1 << 1,
    /* It waits for a sync in the guest, which would wait for a prediction. */
    QUESTION_UNSYNCED = 1 << 2,
    /* No prediction would be used. */
    QUESTION_EXACT = 1 << 3,
} QuestionFlags;

/* Called from the main loop itself.  The callee takes no reference. */
typedef struct ControllerOps {
    void (*arrived)(void);
    void (*predicted)(uint64_t serial, GBytes *prediction);
    /* @is_equivalent: to what it has predicted, if anything. */
    void (*answered)(uint64_t serial, enum specvm_outcome outcome,
                     GBytes *answer, bool is_equivalent);
    void (*left)(void);
} ControllerOps;

/* Lets a controller come. */
void controller_init(const ControllerOps *ops);

bool controller_is_present(void);

/* The settings of the present controller, or else of the last. */
int64_t controller_deadline_ms(void);
int64_t controller_max_rate(void);
const strList *controller_exempt(void);

/* These need a controller.  It owes one answer to each question. */
void controller_ask(uint64_t serial, QuestionFlags flags,
                    const char resolver[SPECVM_RESOLVER_SIZE],
                    GBytes *question);
void controller_release(uint64_t serial);

/* Nobody waits for the answer any more, so any will do. */
void controller_forget(uint64_t serial, bool is_late);

#endif
