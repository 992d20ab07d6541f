/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A question's way to the controller, and its answer's way back. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/base/clock.h"
#include "speculation/features/predict/questions.h"
#include "speculation/features/verify/verify.h"
#include "speculation/gate/output.h"
#include "speculation/timeline/explicit.h"

static SpecChannel questions;
static QEMUTimer successor_timer; /* pending while a controller is awaited */

void question_resolve(Call *call, enum specvm_outcome outcome, GBytes *answer,
                      bool is_equivalent)
{
    if (call->is_owed) {
        controller_forget(call->serial, true);
    }
    timer_del(&call->deadline);
    call->outcome = outcome;
    calls_keep(&call->answer, answer);
    calls_keep(&call->prediction, NULL);
    calls_schedule_work();

    if (call->speculation && is_equivalent) {
        spec_explicit_commit(call->speculation, &error_abort);
        call_set_speculation(call, 0);
        call_counts.right++;
    } else if (call->speculation) {
        call_fail_prediction(call);
    }
}

static void question_time_out(void *opaque)
{
    question_resolve(opaque, SPECVM_TIMED_OUT, NULL, false);
}

static void question_send(Call *call)
{
    call->is_owed = true;
    controller_ask(call->serial, call->flags, call->memory.request.resolver,
                   call->question);
    if (!(call->flags & QUESTION_HELD)) {
        timer_mod(&call->deadline, spec_now_ms() + controller_deadline_ms());
    }
}

static bool question_pass(SpecChannel *channel, SpecItem *item)
{
    Call *call = call_find(item->private);

    if (call && call_is_unresolved(call)) {
        call->flags &= QUESTION_EXACT;
        if (call->is_owed) {
            controller_release(call->serial);
            timer_mod(&call->deadline,
                      spec_now_ms() + controller_deadline_ms());
        }
    }
    return true;
}

/* The gate drops output that has depended on writes which a mount has lost. */
static void question_clear(SpecItem *item)
{
    Call *call = call_find(item->private);

    if (call && call_is_unresolved(call) && call->flags & QUESTION_HELD) {
        timer_mod(&call->deadline, spec_now_ms());
    }
}

static void questions_resume(SpecChannel *channel)
{
    if (!QTAILQ_EMPTY(&calls)) {
        calls_schedule_work();
    }
}

static void question_hold(Call *call)
{
    size_t size;
    const void *bytes = g_bytes_get_data(call->question, &size);
    SpecItem *item = spec_item_new(size);

    call->flags = QUESTION_HELD;
    if (call->memory.request.flags & SPECVM_CALL_EXACT) {
        call->flags |= QUESTION_EXACT;
    }
    if (spec_verify_is_on()) {
        call->flags |= QUESTION_UNVERIFIED;
    }
    if (spec_output_marks().of[MARK_MOUNT] >
        spec_output_committed().of[MARK_MOUNT]) {
        call->flags |= QUESTION_UNSYNCED;
    }
    if (size) {
        memcpy(item->data, bytes, size);
    }
    item->private = call->serial;
    spec_output_hold(&questions, item);
}

void question_ask(Call *call)
{
    call_counts.questions++;
    spec_timer_init(&call->deadline, SCALE_MS, question_time_out, call);
    question_hold(call);
    if (controller_is_present()) {
        question_send(call);
    }
}

static void questions_controller_arrived(void)
{
    Call *call;

    timer_del(&successor_timer);
    QTAILQ_FOREACH(call, &calls, next) {
        if (call_is_unresolved(call)) {
            question_send(call);
        }
    }
}

static void questions_controller_predicted(uint64_t serial, GBytes *prediction)
{
    Call *call = call_find(serial);

    if (call && call_is_unresolved(call) && !call->prediction &&
        !(call->flags & QUESTION_EXACT) && calls_have_room_for_predictions() &&
        g_bytes_get_size(prediction) <= call->memory.request.capacity) {
        calls_keep(&call->prediction, prediction);
        calls_schedule_work();
    }
}

static void questions_controller_answered(uint64_t serial,
                                          enum specvm_outcome outcome,
                                          GBytes *answer, bool is_equivalent)
{
    Call *call = call_find(serial);

    if (call && call->is_owed) {
        call->is_owed = false;
        calls_schedule_work();
        if (call_is_unresolved(call)) {
            question_resolve(call, outcome, answer, is_equivalent);
        }
    }
}

void questions_await_controller(void)
{
    timer_mod(&successor_timer, spec_now_ms() + controller_deadline_ms());
}

bool questions_are_deserted(void)
{
    return !controller_is_present() && !timer_pending(&successor_timer);
}

static void questions_give_up(void *opaque)
{
    calls_schedule_work();
}

static void questions_controller_left(void)
{
    Call *call, *oldest = calls_oldest_predicted();

    QTAILQ_FOREACH(call, &calls, next) {
        call->is_owed = false;
        if (call_is_unresolved(call)) {
            timer_del(&call->deadline);
        }
        calls_keep(&call->prediction, NULL);
    }
    questions_await_controller();
    calls_schedule_work();
    if (oldest) {
        call_fail_prediction(oldest);
    }
}

void questions_init(void)
{
    static const SpecChannelOps channel_ops = {
        .send = question_pass,
        .clear = question_clear,
        .resume = questions_resume,
    };
    static const ControllerOps controller_ops = {
        .arrived = questions_controller_arrived,
        .predicted = questions_controller_predicted,
        .answered = questions_controller_answered,
        .left = questions_controller_left,
    };

    spec_timer_init(&successor_timer, SCALE_MS, questions_give_up, NULL);
    spec_channel_add(&questions, &channel_ops,
                     SPECULATION_CHANNEL_KIND_QUESTION, "questions", NULL);
    controller_init(&controller_ops);
}
