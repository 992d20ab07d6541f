/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The commands that keep, forget and list restore points. */
#include "qemu/osdep.h"
#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-speculation-history.h"
#include "qapi/qapi-visit-speculation-history.h"
#include "speculation/base/config.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/disks/table.h"
#include "speculation/features/history/keep/keep.h"
#include "speculation/features/history/keep/schedule.h"

typedef struct KeepRequest {
    char *name, *note;
    Keep *keep; /* NULL until the job has taken the present */
} KeepRequest;

static bool run_keep(void *opaque, SpeculationJobState *result, Error **errp)
{
    g_autofree KeepRequest *request = opaque;
    g_autofree char *name = request->name, *note = request->note;
    KeepLabel label = { SPECULATION_POINT_KIND_KEEP, name, note };
    Keep *keep = request->keep ?: keep_new_of_present(&label, errp);
    g_autoptr(Pin) pin = keep ? keep_finish(keep, &result->point, errp) : NULL;

    if (pin && !name) {
        points_retire(pin->store);
    }
    return pin;
}

SpeculationJob *qmp_speculation_keep(const char *name, const char *note,
                                     bool has_speculation, uint64_t id,
                                     Error **errp)
{
    ERRP_GUARD();
    g_autofree char *action = name ? g_strdup_printf("keep '%s'", name)
                                   : g_strdup("keep the state before");
    KeepLabel label = { name ? SPECULATION_POINT_KIND_KEEP
                             : SPECULATION_POINT_KIND_TRY,
                        name, note };
    Speculation *speculation = NULL;
    KeepRequest *request;
    Keep *keep = NULL;

    if (!spec_qmp_check_object(errp) || !jobs_check_room(errp) ||
        (has_speculation && !(speculation = spec_open_find(id, errp)))) {
        return NULL;
    }
    if (!name && !speculation) {
        error_setg(errp, "Give 'name', 'speculation' or both");
        return NULL;
    }
    if (!points_check_text(name, note, errp) ||
        (speculation && !(keep = keep_new(speculation, &label, errp)))) {
        error_prepend(errp, "Cannot %s: ", action);
        return NULL;
    }
    request = g_new(KeepRequest, 1);
    *request = (KeepRequest){ g_strdup(name), g_strdup(note), keep };
    return job_submit(run_keep, request, g_steal_pointer(&action));
}

static bool step_open(void *store, Error **errp)
{
    return table_open(store, errp);
}

static bool run_forget(void *opaque, SpeculationJobState *result, Error **errp)
{
    g_autofree char *name = opaque;
    g_autoptr(Store) store = NULL;
    g_autoptr(Point) point = NULL;

    return job_on_main(step_open, &store, errp) &&
           (name ? (point = points_find(store, name, errp)) &&
                       points_forget(store, point, errp)
                 : points_forget_undo(errp));
}

static bool step_forget_all(void *opaque, Error **errp)
{
    return table_remove_store(errp);
}

static bool run_forget_all(void *opaque, SpeculationJobState *result,
                           Error **errp)
{
    return points_check_unread(errp) &&
           job_on_main(step_forget_all, NULL, errp);
}

SpeculationJob *qmp_speculation_forget(const char *name, bool has_all, bool all,
                                       Error **errp)
{
    if (!spec_qmp_check_object(errp) || !jobs_check_room(errp)) {
        return NULL;
    }
    if (name && all) {
        error_setg(errp, "Give either 'name' or 'all'");
        return NULL;
    }
    return all ? job_submit(run_forget_all, NULL, g_strdup("forget the points"))
               : job_submit(run_forget, g_strdup(name),
                            g_strdup_printf("forget '%s'", name ?: "undo"));
}

static void describe_store(Store *store, SpeculationHistoryInfo *info)
{
    g_autoptr(GPtrArray) points = points_list(store);
    SpeculationPointList **tail = &info->points;
    uint64_t undo = points_get_undo(store);

    for (guint i = 0; i < points->len; i++) {
        Point *point = points->pdata[i];

        if (!point->info.problem) {
            point->info.problem = g_strdup(table_misfit());
        }
        if (undo && point->id == undo) {
            info->undo = g_strdup(point->info.name);
        }
        QAPI_LIST_APPEND(tail, QAPI_CLONE(SpeculationPoint, &point->info));
    }
    info->size = store_size(store);
    info->encrypted = store_is_encrypted(store);
    info->schedule = points_get_schedule(store);
    info->schedule_error = info->schedule ? g_strdup(schedule_error()) : NULL;
}

SpeculationHistoryInfo *qmp_query_speculation_history(Error **errp)
{
    ERRP_GUARD();
    g_autoptr(Store) store = NULL;
    SpeculationHistoryInfo *info;

    if (!spec_qmp_check_object(errp)) {
        return NULL;
    }
    if (!table_open(&store, errp)) {
        error_prepend(errp, "Cannot list the restore points: ");
        return NULL;
    }
    info = g_new0(SpeculationHistoryInfo, 1);
    info->limit = archive_room(false).limit;
    info->path = table_journal() ? archive_path(table_journal()) : NULL;
    info->fork = spec_config->fork;
    if (store) {
        describe_store(store, info);
    }
    return info;
}
