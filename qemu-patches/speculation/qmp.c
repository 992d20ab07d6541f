/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The QMP commands of qapi/speculation.json. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-speculation.h"
#include "qemu/coroutine.h"
#include "qemu/main-loop.h"
#include "speculation/base/config.h"
#include "speculation/base/wait.h"
#include "speculation/features/hints/hints.h"
#include "speculation/features/mounts/mounts.h"
#include "speculation/features/predict/predict.h"
#include "speculation/features/replica/replica.h"
#include "speculation/features/rules/policy.h"
#include "speculation/features/verify/verify.h"
#include "speculation/gate/output.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/ram/ram.h"
#include "speculation/timeline/explicit.h"

#define DEFAULT_DEADLINE_MS (10 * 60 * 1000)
#define MAX_DEADLINE_MS (7 * 24 * 60 * 60 * 1000)

typedef struct BeginRequest {
    Coroutine *co;
    int64_t deadline_ms;
    GArray *rules;
    SpecPrecopy precopy;
    uint64_t id;
    Error **errp;
} BeginRequest;

static void qmp_begin_step(void *opaque)
{
    BeginRequest *request = opaque;

    if (spec_qmp_check_object(request->errp) &&
        spec_explicit_can_begin(request->errp)) {
        if (spec_ram()->prepare(&request->precopy)) {
            aio_bh_schedule_oneshot(iohandler_get_aio_context(), qmp_begin_step,
                                    request);
            return;
        }
        spec_predict_withdraw();
        request->id = spec_explicit_begin(SPECULATION_OWNER_OPERATOR,
                                          request->deadline_ms, request->errp);
    }
    /* The guest runs again, but its output needs the lock that we hold. */
    if (request->id) {
        spec_policy_forget_unmatched();
    }
    if (request->id && request->rules) {
        spec_policy_set(request->id, request->rules);
    } else {
        spec_policy_free(request->rules);
    }
    aio_co_wake(request->co);
}

/* A coroutine, so that devices work on while a large dirty set is copied. */
SpeculationId *coroutine_fn
qmp_speculation_begin(bool has_deadline_ms, int64_t deadline_ms, bool has_rules,
                      SpeculationRuleList *rules, Error **errp)
{
    BeginRequest request = {
        .co = qemu_coroutine_self(),
        .deadline_ms = has_deadline_ms ? deadline_ms : DEFAULT_DEADLINE_MS,
        .errp = errp,
    };
    SpeculationId *result;

    if (request.deadline_ms < 1 || request.deadline_ms > MAX_DEADLINE_MS) {
        error_setg(errp,
                   "Parameter 'deadline-ms' must be from 1 to %d (a week)",
                   MAX_DEADLINE_MS);
        return NULL;
    }
    if (rules && !(spec_qmp_check_object(errp) &&
                   (request.rules = spec_policy_parse(0, rules, errp)))) {
        return NULL;
    }
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), qmp_begin_step,
                            &request);
    qemu_coroutine_yield();
    if (!request.id) {
        return NULL;
    }
    result = g_new(SpeculationId, 1);
    result->id = request.id;
    return result;
}

static bool qmp_check_operator_owns(uint64_t id, Error **errp)
{
    Speculation *speculation = spec_open_find(id, NULL);

    if (speculation && speculation->owner != SPECULATION_OWNER_OPERATOR) {
        error_setg(errp,
                   "Speculation %" PRIu64 " belongs to a %s, and only its "
                   "controller can commit it. Wait for that, or fail it",
                   id, SpeculationOwner_str(speculation->owner));
        return false;
    }
    return true;
}

void qmp_speculation_commit(uint64_t id, Error **errp)
{
    if (spec_qmp_check_object(errp) && qmp_check_operator_owns(id, errp)) {
        spec_explicit_commit(id, errp);
    }
}

void qmp_speculation_fail(uint64_t id, bool has_input, SpeculationInput input,
                          Error **errp)
{
    if (spec_qmp_check_object(errp)) {
        spec_explicit_fail(id, has_input ? input : SPECULATION_INPUT_REPLAY,
                           errp);
    }
}

SpeculationInfo *qmp_query_speculation(Error **errp)
{
    SpeculationInfo *info;

    if (!spec_qmp_check_object(errp)) {
        return NULL;
    }
    info = g_new0(SpeculationInfo, 1);
    info->xsync = spec_config->xsync;
    info->rollback_enabled = spec_config->rollback;
    spec_explicit_query(info);
    spec_output_query(info);
    info->policy = spec_policy_query();
    info->hints = spec_hints_query();
    info->mounts = spec_mounts_query();
    info->waiting = spec_wait_reasons();
    info->memory = g_new0(SpeculationMemoryInfo, 1);
    info->memory->backend = spec_config->ram_backend;
    spec_ram()->query(info->memory);
    info->journal = spec_disk_query();
    info->predictions = spec_predict_query();
    info->replication = spec_replica_query();
    info->verification = spec_verify_query();
    return info;
}
