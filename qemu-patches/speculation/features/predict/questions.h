/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A question's way through the gate to the controller, and that of its
 * prediction and its real answer back.  Call with the BQL.
 */
#ifndef SPECULATION_FEATURES_PREDICT_QUESTIONS_H
#define SPECULATION_FEATURES_PREDICT_QUESTIONS_H

#include "speculation/features/predict/calls.h"

void questions_init(void);

/* For a new call. */
void question_ask(Call *call);

/* Sets the real answer, and decides an open prediction.  Main loop only. */
void question_resolve(Call *call, enum specvm_outcome outcome, GBytes *answer,
                      bool is_equivalent);

/* Lets questions wait for a controller, for the length of a deadline. */
void questions_await_controller(void);

/* Whether there is no controller, and none is awaited. */
bool questions_are_deserted(void);

#endif
