/* SPDX-License-Identifier: GPL-2.0-or-later */
/* speculation-rewind: keeps the present, and puts back what differs from it. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-speculation-history.h"
#include "system/runstate.h"
#include "speculation/base/config.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/keep/head.h"
#include "speculation/features/history/keep/keep.h"
#include "speculation/features/history/keep/replace.h"
#include "speculation/features/history/keep/source.h"
#include "speculation/timeline/explicit.h"

typedef struct Rewind {
    const Source *target;
    Keep *present;
} Rewind;

/* The guest does nothing after the keep's checkpoint, so nothing is lost. */
static bool rewind_step_begin(void *opaque, Error **errp)
{
    Rewind *rewind = opaque;
    g_autofree char *note = g_strconcat("to ", rewind->target->name, NULL);
    KeepLabel label = { SPECULATION_POINT_KIND_REWIND, .note = note };
    Speculation *speculation;

    if (!g_bytes_equal(rewind->target->description, head_own_description())) {
        error_setg(errp, "the VM's devices have just changed. Try again");
        return false;
    }
    if (runstate_needs_reset()) {
        error_setg(errp, "the guest is down. Run 'virsh reset' or "
                         "system_reset, and try again");
        return false;
    }
    if (!replace_check(errp) || !(speculation = keep_begin_speculation(errp))) {
        return false;
    }
    rewind->present = keep_new(speculation, &label, errp);
    if (rewind->present) {
        replace_take(speculation);
    } else {
        spec_explicit_commit(speculation->id, &error_abort);
    }
    return rewind->present;
}

static bool rewind_put(Chunk *chunk, void *opaque, Error **errp)
{
    return replace_put(chunk, errp);
}

static bool rewind_from(const Source *target, const Pin *present, Error **errp)
{
    g_autoptr(GArray) keys = source_changes(target, present);

    if (!keys) {
        return archive_fail(-ENOENT, errp);
    }
    return replace_clear(SPECULATION_INPUT_DROP, errp) &&
           source_read_all(target, (uint64_t *)keys->data, keys->len,
                           rewind_put, NULL, errp) &&
           replace_commit(target->head, true, errp);
}

static bool rewind_to(const Source *target, char **kept, Error **errp)
{
    ERRP_GUARD();
    Store *store = target->point->store;
    uint64_t undo = points_get_undo(store);
    Rewind rewind = { target };
    g_autoptr(Pin) present = NULL;
    bool ok;

    if (!keep_prepare(errp) || !job_on_main(rewind_step_begin, &rewind, errp)) {
        return false;
    }
    present = keep_finish(rewind.present, kept, errp);
    if (!present) {
        error_prepend(errp, "the present has to be kept first, and ");
    }
    ok = present && rewind_from(target, present, errp);
    replace_end();
    if (!ok) {
        replace_take_back_point(present, undo);
    }
    return ok;
}

static bool rewind_run(void *opaque, SpeculationJobState *result, Error **errp)
{
    g_autofree char *name = opaque;
    g_autoptr(Source) target = source_find(name, errp);

    if (!target || !rewind_to(target, &result->kept, errp)) {
        return false;
    }
    result->point = g_strdup(target->name);
    g_clear_pointer(&target, source_free);
    points_retire_soon();
    return true;
}

SpeculationJob *qmp_speculation_rewind(const char *name, Error **errp)
{
    if (!spec_qmp_check_object(errp) || !jobs_check_room(errp)) {
        return NULL;
    }
    return job_submit(rewind_run, g_strdup(name),
                      name ? g_strdup_printf("rewind to '%s'", name)
                           : g_strdup("undo"));
}
