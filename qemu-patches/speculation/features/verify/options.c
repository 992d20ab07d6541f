/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The options of speculation-verify: their limits and defaults. */
#include "qemu/osdep.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-builtin-visit.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "speculation/base/config.h"
#include "speculation/features/verify/options.h"

#define DEFAULT_INTERVAL_MS 100
#define MAX_INTERVAL_MS 60000
#define DEFAULT_EPOCH_SIZE (16 * MiB)
#define MIN_EPOCH_SIZE (64 * KiB)
#define DEFAULT_AHEAD 4

static bool strings_contain(const strList *list, const char *string)
{
    while (list && !g_str_equal(list->value, string)) {
        list = list->next;
    }
    return list;
}

bool verify_options_check(const SpeculationVerifyOptions *given, Error **errp)
{
    for (strList *name = given->exempt; name; name = name->next) {
        if (!strings_contain(spec_config->allow, name->value)) {
            error_setg(errp,
                       "Cannot exempt '%s' from verification. Name a channel "
                       "as the object's allow property does",
                       name->value);
            return false;
        }
    }
    if (given->has_interval_ms &&
        (given->interval_ms < 1 || given->interval_ms > MAX_INTERVAL_MS)) {
        error_setg(errp, "Parameter 'interval-ms' must be from 1 to %d",
                   MAX_INTERVAL_MS);
    } else if (given->has_epoch_size && given->epoch_size < MIN_EPOCH_SIZE) {
        error_setg(errp, "Parameter 'epoch-size' must be at least 64K");
    } else if (given->has_ahead && given->ahead > VERIFY_MAX_AHEAD) {
        error_setg(errp, "Parameter 'ahead' must be from 0 to %d",
                   VERIFY_MAX_AHEAD);
    } else if (given->has_workers && !given->workers) {
        error_setg(errp, "Parameter 'workers' must be at least 1");
    } else {
        return true;
    }
    return false;
}

void verify_options_set(VerifyOptions *options,
                        const SpeculationVerifyOptions *given)
{
    int64_t interval_ms =
        given->has_interval_ms ? given->interval_ms : DEFAULT_INTERVAL_MS;

    verify_options_clear(options);
    *options = (VerifyOptions){
        .verifiers = QAPI_CLONE(strList, given->verifiers),
        .exempt = QAPI_CLONE(strList, given->exempt),
        .interval_ns = interval_ms * SCALE_MS,
        .epoch_size =
            given->has_epoch_size ? given->epoch_size : DEFAULT_EPOCH_SIZE,
        .ahead = given->has_ahead ? given->ahead : DEFAULT_AHEAD,
        .workers = given->has_workers ? given->workers : 1,
    };
}

void verify_options_clear(VerifyOptions *options)
{
    qapi_free_strList(options->verifiers);
    qapi_free_strList(options->exempt);
    *options = (VerifyOptions){};
}
