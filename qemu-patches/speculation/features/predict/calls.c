/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The table of the guest's calls. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "qemu/units.h"
#include "speculation/base/clock.h"
#include "speculation/features/predict/calls.h"
#include "speculation/features/rules/policy.h"
#include "speculation/timeline/explicit.h"

#define MAX_WAITING 256
#define MAX_KEPT 4096
#define MAX_KEPT_BYTES (32 * MiB)

union CallList calls = QTAILQ_HEAD_INITIALIZER(calls);
SpeculationPredictionsInfo call_counts;

static GHashTable *by_serial;
static GHashTable *waiting_by_address;
static uint64_t last_serial;
static size_t kept_bytes;
static int64_t rate_paid_until_ns;
static QEMUBH *work_bh;

void calls_schedule_work(void)
{
    qemu_bh_schedule(work_bh);
}

bool calls_have_waiting(uint64_t address)
{
    return g_hash_table_contains(waiting_by_address, &address);
}

/* A second's worth of calls may come at once. */
bool calls_admit(void)
{
    int64_t now_ns = spec_now_ns();
    int64_t paid_until_ns = MAX(rate_paid_until_ns, now_ns) +
                            NANOSECONDS_PER_SECOND / controller_max_rate();

    if (g_hash_table_size(waiting_by_address) >= MAX_WAITING ||
        g_hash_table_size(by_serial) >= MAX_KEPT ||
        kept_bytes >= MAX_KEPT_BYTES ||
        paid_until_ns > now_ns + NANOSECONDS_PER_SECOND) {
        return false;
    }
    rate_paid_until_ns = paid_until_ns;
    return true;
}

/* Predictions leave room for the questions that follow from them. */
bool calls_have_room_for_predictions(void)
{
    return kept_bytes < MAX_KEPT_BYTES / 2;
}

Call *call_find(uint64_t serial)
{
    return g_hash_table_lookup(by_serial, &serial);
}

void calls_keep(GBytes **kept, GBytes *bytes)
{
    kept_bytes += bytes ? g_bytes_get_size(bytes) : 0;
    kept_bytes -= *kept ? g_bytes_get_size(*kept) : 0;
    g_bytes_unref(*kept);
    *kept = bytes ? g_bytes_ref(bytes) : NULL;
}

static void call_set_state(Call *call, CallState state)
{
    if (call->state == CALL_WAITING) {
        g_hash_table_remove(waiting_by_address, &call->memory.address);
    }
    if (state == CALL_WAITING) {
        g_hash_table_insert(waiting_by_address, &call->memory.address, call);
    }
    call->state = state;
    calls_schedule_work();
}

Call *call_add(CallMemory *memory, GBytes *question)
{
    Call *call = g_new(Call, 1);

    *call = (Call){
        .serial = ++last_serial,
        .memory = *memory,
        .state = CALL_GONE,
        .began_after = spec_open_last_id(),
    };
    calls_keep(&call->question, question);
    QTAILQ_INSERT_TAIL(&calls, call, next);
    g_hash_table_insert(by_serial, &call->serial, call);
    call_set_state(call, CALL_WAITING);
    return call;
}

void call_end(Call *call)
{
    call->ended_after = spec_open_last_id();
    call_set_state(call, CALL_ENDED);
}

bool call_is_unresolved(const Call *call)
{
    return call->memory.request.operation == SPECVM_CALL_ASK &&
           call->state != CALL_GONE && call->outcome == SPECVM_PENDING;
}

static void call_drop(Call *call)
{
    if (call_is_unresolved(call)) {
        timer_del(&call->deadline);
        if (call->is_owed) {
            controller_forget(call->serial, false);
        }
    }
    call_set_state(call, CALL_GONE);
}

static void call_free(Call *call)
{
    QTAILQ_REMOVE(&calls, call, next);
    g_hash_table_remove(by_serial, &call->serial);
    calls_keep(&call->question, NULL);
    calls_keep(&call->prediction, NULL);
    calls_keep(&call->answer, NULL);
    call_memory_clear(&call->memory);
    g_free(call);
}

void call_set_speculation(Call *call, uint64_t id)
{
    bool had_none = !call_counts.open;

    call->speculation = id;
    call_counts.open += id ? 1 : -1;
    if (had_none || !call_counts.open) {
        spec_policy_narrow(had_none, controller_exempt());
    }
}

Call *calls_oldest_predicted(void)
{
    Call *call, *oldest = NULL;

    QTAILQ_FOREACH(call, &calls, next) {
        if (call->speculation &&
            (!oldest || call->speculation < oldest->speculation)) {
            oldest = call;
        }
    }
    return oldest;
}

void call_fail_prediction(Call *call)
{
    spec_explicit_fail(call->speculation, SPECULATION_INPUT_REPLAY,
                       &error_abort);
}

void calls_sweep(void)
{
    uint64_t later = spec_open_id_after(0);
    Call *call, *following;

    QTAILQ_FOREACH_SAFE(call, &calls, next, following) {
        if (later && later <= call->began_after) {
            later = spec_open_id_after(call->began_after);
        }
        if (call->state == CALL_ENDED &&
            (!later || later > call->ended_after)) {
            call_drop(call);
        }
        /* What a slow controller owes still counts against the limits. */
        if (call->state == CALL_GONE && !call->is_owed) {
            call_free(call);
        }
    }
}

static void call_undo_prediction(Call *call, bool has_failed)
{
    call_set_speculation(call, 0);
    call->was_wrong |= has_failed;
    call_counts.wrong += has_failed && !call->is_withdrawn;

    /* Calls that wait together must not cost a checkpoint each per failure. */
    if (has_failed || call->was_undone) {
        call->flags |= QUESTION_EXACT;
        calls_keep(&call->prediction, NULL);
    }
    call->was_undone = true;
}

static void calls_rolled_back(const SpecRollback *rollback)
{
    uint64_t id = rollback->id;
    Call *call;

    /* The newest first: it may have the address of one that waits again. */
    QTAILQ_FOREACH_REVERSE(call, &calls, next) {
        if (call->speculation >= id) {
            call_undo_prediction(call, call->speculation == id);
        }
        if (call->began_after >= id) {
            call_drop(call);
        } else if (call->state == CALL_ENDED && call->ended_after >= id) {
            call_set_state(call, CALL_WAITING);
        }
    }
}

void calls_init(void (*work)(void *opaque))
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_FEATURE,
        .rolled_back = calls_rolled_back,
    };

    by_serial = g_hash_table_new(g_int64_hash, g_int64_equal);
    waiting_by_address = g_hash_table_new(g_int64_hash, g_int64_equal);
    /* Unlike the main context, this one never runs inside a drain. */
    work_bh = aio_bh_new(iohandler_get_aio_context(), work, NULL);
    spec_participant_add(&participant);
}
