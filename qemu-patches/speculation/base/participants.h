/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Those who take part in a pause, a checkpoint or a rollback.  They register
 * here, so the code that runs these knows none of them.  Main loop only.
 */
#ifndef SPECULATION_BASE_PARTICIPANTS_H
#define SPECULATION_BASE_PARTICIPANTS_H

#include "qapi/qapi-types-run-state.h"
#include "qapi/qapi-types-speculation.h"
#include "qemu/queue.h"

/* Each step calls them in this order, and equal ones as they have come. */
typedef enum SpecOrder {
    SPEC_ORDER_STATE,
    SPEC_ORDER_BEFORE_GATE, /* what the gate relies on when it takes the step */
    SPEC_ORDER_GATE,
    SPEC_ORDER_CHANNEL,
    SPEC_ORDER_FEATURE,
} SpecOrder;

/* What a checkpoint has besides RAM, devices and disks. */
typedef struct SpecRunState {
    ShutdownCause guest_end; /* why the guest has ended, if it has */
} SpecRunState;

typedef struct SpecRollback {
    uint64_t id; /* this speculation has failed, and later ones are undone */
    SpeculationInput input;
    SpeculationFailReason reason;
} SpecRollback;

/* Any step may be NULL.  None may begin, commit or fail a speculation. */
typedef struct SpecParticipant {
    SpecOrder order;

    /* Every pause */

    /* The vCPUs have stopped.  Leave no request of a device half done. */
    void (*paused)(void);
    /* The devices have no requests left.  Not every pause goes this far. */
    void (*drained)(void);
    /* The pause is over, and the vCPUs are about to run. */
    void (*resuming)(void);

    /* Every checkpoint */

    void (*save)(SpecRunState *state);
    /* The devices run again after a rollback or a takeover. */
    void (*loaded)(const SpecRunState *state);

    /* Speculations */

    /*
     * In a drained pause, before one opens: do all that can fail.  That may be
     * within a rollback, as speculation_is_restoring() tells.
     */
    bool (*prepare)(Error **errp);
    /* In the same pause.  Output depends on @id from now on. */
    void (*opened)(uint64_t id);
    /* It has just left the list of open ones: it has committed, or is undone.
     */
    void (*closed)(uint64_t id);
    /* No speculation up to @id is open any more. */
    void (*committed)(uint64_t id);
    /* Held output waits for @id. */
    void (*awaited)(uint64_t id);

    /* A rollback.  The undone speculations are closed between these two. */

    /* RAM, devices and disks are back.  Drop what has happened since. */
    void (*roll_back)(const SpecRollback *rollback);
    /* The devices run again.  What has committed is released next. */
    void (*rolled_back)(const SpecRollback *rollback);

    QTAILQ_ENTRY(SpecParticipant) next;
} SpecParticipant;

/* For good.  Does nothing if @participant has been added before. */
void spec_participant_add(SpecParticipant *participant);

/* For those who run the steps. */

extern QTAILQ_HEAD(SpecParticipantList, SpecParticipant) spec_participants;

#define SPEC_RUN_STEP(step, ...)                          \
    do {                                                  \
        SpecParticipant *each_;                           \
        QTAILQ_FOREACH(each_, &spec_participants, next) { \
            if (each_->step) {                            \
                each_->step(__VA_ARGS__);                 \
            }                                             \
        }                                                 \
    } while (0)

/* Stops at the first that fails. */
bool spec_participants_prepare(Error **errp);

/* Set what speculation_is_paused() and speculation_is_restoring() return. */
void spec_set_paused(bool paused);
void spec_set_restoring(bool restoring);

/* Whether that rollback loads a state which is not from this QEMU's timeline.
 */
void spec_set_loading_other(bool loading);
bool spec_is_loading_other(void);

#endif
