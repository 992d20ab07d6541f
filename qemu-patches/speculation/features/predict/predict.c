/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Takes the guest's calls, and gives them their predictions and answers. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qom/object.h"
#include "system/runstate.h"
#include "speculation/base/config.h"
#include "speculation/features/hints/hints.h"
#include "speculation/features/hints/shared.h"
#include "speculation/features/predict/predict.h"
#include "speculation/features/predict/questions.h"
#include "speculation/gate/output.h"
#include "speculation/state/ram/ram.h"
#include "speculation/timeline/explicit.h"

/* Leaves some of the nesting limit to operators and verifiers. */
#define MAX_PREDICTIONS 1000
/* For a prediction whose question never passes the gate. */
#define PREDICTION_DEADLINE_MS (10 * 60 * 1000)

static PCIDevice *device;
static bool is_enabled;
static SpecPrecopy precopy;
static uint64_t last_own_id, last_other_id; /* of speculations */

/* The guest's marks go on from those that it has seen in another QEMU. */
static uint64_t guest_mark(uint64_t id)
{
    return shared_table()->base.of[MARK_EXPLICIT] + id;
}

static void call_deliver(Call *call, enum specvm_outcome outcome,
                         GBytes *answer)
{
    struct specvm_reply reply = {
        .prediction = call->speculation ? guest_mark(call->speculation) : 0,
        .flags = call->was_wrong ? SPECVM_REPLY_CORRECTED : 0,
        .outcome = outcome,
    };

    call_memory_write(&call->memory, reply, answer);
    call_end(call);
    spec_hints_interrupt(SPECVM_IRQ_ANSWERED);
}

/* Returns false if this is no time to predict. */
static bool call_predict(Call *call)
{
    uint64_t id;

    /* None opens inside the operator's speculation, which it would hold up. */
    if (!call_counts.open && spec_open_has_undecided()) {
        return false;
    }
    /* At the layer limit the whole VM would wait, and not this call alone. */
    if (call_counts.open >= MAX_PREDICTIONS ||
        spec_explicit_layer_share() >= 0.5 || !spec_explicit_can_begin(NULL)) {
        return false;
    }
    if (spec_ram()->prepare(&precopy)) {
        calls_schedule_work();
        return false;
    }
    precopy = (SpecPrecopy){};
    id = spec_explicit_begin(SPECULATION_OWNER_PREDICTION,
                             PREDICTION_DEADLINE_MS, NULL);
    if (!id) {
        calls_keep(&call->prediction, NULL);
        return false;
    }
    if (id - 1 != last_own_id) {
        last_other_id = id - 1;
    }
    last_own_id = id;

    if (call->state != CALL_WAITING) {
        /* It was cancelled as the vCPUs stopped, so nothing is assumed. */
        spec_explicit_commit(id, &error_abort);
        return true;
    }
    call_set_speculation(call, id);
    call_counts.predicted++;
    call_deliver(call, SPECVM_ANSWERED, call->prediction);
    return true;
}

/* If the abort succeeds, it undoes its own call. */
static void call_abort(Call *call)
{
    uint64_t mark = call->memory.request.prediction;
    Call *each, *target = NULL;

    QTAILQ_FOREACH(each, &calls, next) {
        if (each->speculation && each->speculation <= call->began_after &&
            (mark ? guest_mark(each->speculation) == mark
                  : !target || each->speculation > target->speculation)) {
            target = each;
        }
    }
    if (!target) {
        call->outcome = SPECVM_NOT_OPEN;
    } else if (spec_open_last_id() != last_own_id ||
               last_other_id > target->speculation) {
        call->outcome = SPECVM_ENCLOSES_OTHERS;
    } else {
        call_fail_prediction(target);
    }
}

/* Real answers go first: a checkpoint then has fewer calls to keep. */
static void calls_serve(void)
{
    Call *call;

    QTAILQ_FOREACH(call, &calls, next) {
        if (call->state == CALL_WAITING && call->outcome == SPECVM_PENDING) {
            if (call->memory.request.operation == SPECVM_CALL_ABORT) {
                call_abort(call);
            } else if (questions_are_deserted()) {
                question_resolve(call, SPECVM_NO_CONTROLLER, NULL, false);
            }
        }
        if (call->state == CALL_WAITING && call->outcome != SPECVM_PENDING &&
            runstate_is_running()) {
            call_deliver(call, call->outcome, call->answer);
        }
    }
    QTAILQ_FOREACH(call, &calls, next) {
        if (call->state == CALL_WAITING && call->prediction &&
            (!runstate_is_running() || !call_predict(call))) {
            break;
        }
    }
}

static void calls_work(void *opaque)
{
    /* The RAM of a stopped VM must not change. */
    if (runstate_is_running() && !spec_is_exiting) {
        calls_serve();
    }
    calls_sweep();
}

static GBytes *open_speculations(void)
{
    g_autoptr(SpeculationOpenInfoList) list = spec_open_query();
    GByteArray *bytes = g_byte_array_new();

    for (SpeculationOpenInfoList *each = list; each; each = each->next) {
        struct specvm_listed listed = {
            .mark = guest_mark(each->value->id),
            .age_ms = each->value->age_ms,
            .flags = each->value->owner == SPECULATION_OWNER_PREDICTION
                         ? SPECVM_LISTED_PREDICTION
                         : 0,
        };

        g_byte_array_append(bytes, (uint8_t *)&listed, sizeof(listed));
    }
    return g_byte_array_free_to_bytes(bytes);
}

/* Takes the struct specvm_call at @address, unless it has taken it before. */
static void predict_call(uint64_t address)
{
    g_autoptr(GBytes) question = NULL;
    g_autoptr(GBytes) answer = NULL;
    struct specvm_reply reply = {};
    CallMemory memory;

    if (calls_have_waiting(address) ||
        !call_memory_open(&memory, device, address)) {
        return;
    }
    if (!is_enabled) {
        reply.outcome = SPECVM_DISABLED;
    } else if (!(question = call_memory_read(&memory))) {
        reply.outcome = SPECVM_MALFORMED;
    } else if (memory.request.operation == SPECVM_CALL_LIST) {
        reply.outcome = SPECVM_ANSWERED;
        answer = open_speculations();
    } else if (!calls_admit()) {
        reply.outcome = SPECVM_BUSY;
    } else {
        Call *call = call_add(&memory, question);

        if (call_is_unresolved(call)) {
            question_ask(call);
        }
        return;
    }
    call_counts.refused += reply.outcome != SPECVM_ANSWERED;
    call_memory_write(&memory, reply, answer);
    call_memory_clear(&memory);
}

/* That call's memory is the guest's again; with 0, that of all calls. */
static void predict_cancel(uint64_t address)
{
    Call *call;

    QTAILQ_FOREACH(call, &calls, next) {
        if (call->state == CALL_WAITING &&
            (!address || call->memory.address == address)) {
            call_end(call);
        }
    }
}

static void predict_write(uint64_t offset, uint64_t address)
{
    if (offset == 0) {
        predict_call(address);
    } else if (offset == SPECVM_REG_CANCEL - SPECVM_REG_CALL) {
        predict_cancel(address);
    }
}

static void predict_unmap(void)
{
    predict_cancel(0);
}

static void predict_resume(bool has_arrived)
{
    static bool has_run;

    if (is_enabled && (has_arrived || !has_run) && !controller_is_present()) {
        questions_await_controller();
    }
    has_run = true;
    calls_schedule_work();
}

void spec_predict_withdraw(void)
{
    Call *oldest = calls_oldest_predicted();

    if (oldest) {
        oldest->is_withdrawn = true;
        call_fail_prediction(oldest);
    }
}

SpeculationPredictionsInfo *spec_predict_query(void)
{
    SpeculationPredictionsInfo *info;
    Call *call;

    if (!is_enabled) {
        return NULL;
    }
    info = g_memdup2(&call_counts, sizeof(call_counts));
    info->controller = controller_is_present();
    QTAILQ_FOREACH(call, &calls, next) {
        info->pending += call_is_unresolved(call);
    }
    return info;
}

static void predict_attach(PCIDevice *pci)
{
    device = pci;
    is_enabled =
        object_property_get_bool(OBJECT(pci), "predictions", &error_abort);
    calls_init(calls_work);
    if (is_enabled) {
        questions_init();
    }
}

void spec_predict_init(void)
{
    static SpecDeviceWindow window = {
        .start = SPECVM_REG_CALL,
        .size = SPECVM_REG_CANCEL + sizeof(uint64_t) - SPECVM_REG_CALL,
        .attach = predict_attach,
        .write = predict_write,
        .unmap = predict_unmap,
        .resume = predict_resume,
    };

    spec_hints_add_window(&window);
}
