/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The table of the guest's calls.  Call with the BQL.
 *
 * A prediction's checkpoint is taken while its call waits, and the prediction
 * is written afterwards.  So the VM goes back to a call that still waits, and
 * gets the real answer from this table, which no rollback touches.
 *
 * Each call notes the last speculation that had begun when the guest made it,
 * and when it ended.  A rollback to speculation N thus finds it
 *
 *     not made yet    N <= began_after                 it is undone
 *     waiting         began_after < N <= ended_after   it waits again
 *     over            ended_after < N
 *
 * and a call is kept for as long as an open speculation has it waiting. Nothing
 * here is saved: in another QEMU, the driver makes its waiting calls again.
 *
 * A pause drops the BQL, and the guest may then make and cancel calls.  Only
 * calls_sweep() frees any.
 */
#ifndef SPECULATION_FEATURES_PREDICT_CALLS_H
#define SPECULATION_FEATURES_PREDICT_CALLS_H

#include "qapi/qapi-types-speculation-predict.h"
#include "qemu/timer.h"
#include "speculation/features/predict/call-memory.h"
#include "speculation/features/predict/controller.h"

typedef enum CallState {
    CALL_WAITING,
    CALL_ENDED, /* answered or cancelled, as far as the guest knows */
    CALL_GONE,  /* and no rollback can bring it back */
} CallState;

typedef struct Call {
    uint64_t serial;
    CallMemory memory;
    CallState state;
    uint64_t began_after;
    uint64_t ended_after;

    GBytes *question;
    QuestionFlags flags;
    bool is_owed; /* the controller has yet to answer */
    QEMUTimer deadline;

    GBytes *prediction;
    uint64_t speculation; /* open under @prediction, or 0 */
    bool was_undone;
    bool was_wrong;
    bool is_withdrawn;

    enum specvm_outcome outcome; /* the real one */
    GBytes *answer;

    QTAILQ_ENTRY(Call) next;
} Call;

/* The oldest comes first. */
extern QTAILQ_HEAD(CallList, Call) calls;
extern SpeculationPredictionsInfo call_counts;

/* @work runs in the main loop itself, after any call has changed. */
void calls_init(void (*work)(void *opaque));
void calls_schedule_work(void);

bool calls_have_waiting(uint64_t address);

/* Whether the limits allow one more call, and more predictions. */
bool calls_admit(void);
bool calls_have_room_for_predictions(void);

/* Takes @memory.  The call waits. */
Call *call_add(CallMemory *memory, GBytes *question);

Call *call_find(uint64_t serial);

/* Sets a member of a call to a reference to @bytes, or to NULL. */
void calls_keep(GBytes **kept, GBytes *bytes);

/* Whether it is a question that still needs its real answer. */
bool call_is_unresolved(const Call *call);

/* The guest no longer waits for it. */
void call_end(Call *call);

/* Its prediction runs under speculation @id; with 0, no longer. */
void call_set_speculation(Call *call, uint64_t id);

/* The call with the oldest open prediction, or NULL. */
Call *calls_oldest_predicted(void);

/* Rolls the VM back to where it waits.  Main loop only. */
void call_fail_prediction(Call *call);

/* Frees the calls that nothing can bring back. */
void calls_sweep(void);

#endif
