/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Labels of points, their retention, and which go first when room runs out. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/atomic.h"
#include "qemu/cutils.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/archive/points.h"

#define MAX_NAME_BYTES 128
#define MAX_NOTE_BYTES 1024
/* Of each of the kinds try and rewind. */
#define AUTOMATIC_POINTS 5
#define DEFAULT_PERIODIC_POINTS 60

/* Name, kind, note, time and problem. */
#define LABEL "(sssxs)"
#define LOST "lost:"

/* An automatic point's name is one of these, and its id. */
static const char *const prefixes[SPECULATION_POINT_KIND__MAX] = {
    [SPECULATION_POINT_KIND_TRY] = "before-try-",
    [SPECULATION_POINT_KIND_REWIND] = "before-rewind-",
    [SPECULATION_POINT_KIND_PERIODIC] = "periodic-",
    [SPECULATION_POINT_KIND_FORK] = "forked-",
};

static GMutex pins_lock;
static GSList *pins;

void point_free(Point *point)
{
    g_free(point->info.name);
    g_free(point->info.note);
    g_free(point->info.problem);
    g_free(point);
}

static bool name_is_automatic(const char *name)
{
    const char *id;

    for (int kind = 0; kind < SPECULATION_POINT_KIND__MAX; kind++) {
        if (prefixes[kind] && strstart(name, prefixes[kind], &id) && *id &&
            !id[strspn(id, "0123456789")]) {
            return true;
        }
    }
    return false;
}

static bool name_is_printable(const char *name)
{
    gunichar last = ' ';

    for (const char *at = name; *at; at = g_utf8_next_char(at)) {
        last = g_utf8_get_char(at);
        if (!g_unichar_isprint(last) ||
            (at == name && g_unichar_isspace(last))) {
            return false;
        }
    }
    return !g_unichar_isspace(last);
}

bool points_check_text(const char *name, const char *note, Error **errp)
{
    if (note &&
        (strlen(note) > MAX_NOTE_BYTES || !g_utf8_validate(note, -1, NULL))) {
        error_setg(errp, "a note is text of %d bytes at most", MAX_NOTE_BYTES);
    } else if (name &&
               (strlen(name) > MAX_NAME_BYTES ||
                !g_utf8_validate(name, -1, NULL) || !name_is_printable(name))) {
        error_setg(errp,
                   "a name has 1 to %d bytes of visible text, with no space at "
                   "either end",
                   MAX_NAME_BYTES);
    } else if (name && name_is_automatic(name)) {
        error_setg(errp, "such names are for automatic points. Choose another");
    } else {
        return true;
    }
    return false;
}

/* One name can be typed in several ways, as an accent shows. */
static bool name_equal(const char *one, const char *other)
{
    g_autofree char *left = g_utf8_normalize(one, -1, G_NORMALIZE_NFC);
    g_autofree char *right = g_utf8_normalize(other, -1, G_NORMALIZE_NFC);

    return left && !g_strcmp0(left, right);
}

static bool point_check_new(Store *store, const char *name, Error **errp)
{
    g_autoptr(GPtrArray) points = points_list(store);
    unsigned named = 0;

    for (guint i = 0; i < points->len; i++) {
        const Point *point = points->pdata[i];

        named += point->info.kind == SPECULATION_POINT_KIND_KEEP;
        if (name_equal(point->info.name, name)) {
            error_setg(errp, "a point has that name. Choose another, or forget "
                             "that point first");
            return false;
        }
    }
    if (named >= MAX_NAMED_POINTS) {
        error_setg(errp, "a VM can have %d named points. Forget some",
                   MAX_NAMED_POINTS);
    }
    return named < MAX_NAMED_POINTS;
}

Point *point_new(Store *store, SpeculationPointKind kind, const char *name,
                 const char *note, int64_t time_us, Error **errp)
{
    Point *point;

    if (name && !point_check_new(store, name, errp)) {
        return NULL;
    }
    point = g_new(Point, 1);
    point->id = store_new_id(store);
    point->info = (SpeculationPoint){
        .name = name ? g_strdup(name)
                     : g_strdup_printf("%s%" PRIu64, prefixes[kind], point->id),
        .kind = kind,
        .note = g_strdup(note ?: ""),
        .time_us = time_us,
    };
    return point;
}

static GVariant *point_to_variant(const Point *point, const char *problem)
{
    const SpeculationPoint *info = &point->info;

    return g_variant_new(LABEL, info->name,
                         SpeculationPointKind_str(info->kind), info->note,
                         info->time_us, problem);
}

GBytes *point_label(const Point *point)
{
    return variant_to_bytes(point_to_variant(point, ""));
}

static Point *point_parse(GBytes *label, uint64_t id, uint64_t size)
{
    g_autoptr(GVariant) value = variant_from_bytes(label, LABEL);
    Point *point = g_new(Point, 1);
    g_autofree char *kind = NULL;

    *point = (Point){ .id = id, .info.size = size };
    g_variant_get(value, LABEL, &point->info.name, &kind, &point->info.note,
                  &point->info.time_us, &point->info.problem);
    point->info.kind = qapi_enum_parse(&SpeculationPointKind_lookup, kind,
                                       SPECULATION_POINT_KIND_KEEP, NULL);
    if (id) {
        g_clear_pointer(&point->info.problem, g_free);
    }
    return point;
}

static int point_compare_times(const void *a, const void *b)
{
    int64_t left = (*(Point **)a)->info.time_us;
    int64_t right = (*(Point **)b)->info.time_us;

    return (left > right) - (left < right);
}

GPtrArray *points_list(Store *store)
{
    GPtrArray *points =
        g_ptr_array_new_with_free_func((GDestroyNotify)point_free);
    g_auto(GStrv) lost = store_note_keys(store, LOST);
    g_autoptr(GArray) kept = store_list(store);

    for (char **key = lost; *key; key++) {
        g_autoptr(GBytes) label = store_get_note(store, *key);

        if (label) {
            g_ptr_array_add(points, point_parse(label, 0, 0));
        }
    }
    g_ptr_array_sort(points, point_compare_times);
    for (guint i = 0; i < kept->len; i++) {
        StorePoint *each = &g_array_index(kept, StorePoint, i);

        g_ptr_array_add(points, point_parse(each->label, each->id, each->size));
    }
    return points;
}

Point *points_find(Store *store, const char *name, Error **errp)
{
    g_autoptr(GPtrArray) points = store ? points_list(store) : NULL;
    uint64_t undo = store && !name ? points_get_undo(store) : 0;

    for (guint i = points ? points->len : 0; i; i--) {
        Point *point = points->pdata[i - 1];

        if (name ? name_equal(point->info.name, name)
                 : undo && point->id == undo) {
            return g_ptr_array_steal_index(points, i - 1);
        }
    }
    error_setg(errp, "%s. 'specvm history' lists the points",
               name   ? "there is no point of that name"
               : undo ? "the state before the last try or rewind was not kept, "
                        "or has been forgotten"
                      : "no try has committed, and there has been no rewind");
    return NULL;
}

uint64_t points_get_undo(Store *store)
{
    g_autoptr(GVariant) id = note_get(store, "undo", "t");

    return id ? g_variant_get_uint64(id) : 0;
}

void points_set_undo(Store *store, uint64_t id)
{
    note_set(store, "undo", g_variant_new_uint64(id));
}

bool points_forget_undo(Error **errp)
{
    g_autoptr(Store) store = archive_get();
    int ret = 0;

    if (store && points_get_undo(store) != UINT64_MAX) {
        points_set_undo(store, UINT64_MAX);
        ret = store_flush(store);
    }
    return ret >= 0 || archive_fail(ret, errp);
}

SpeculationSchedule *points_get_schedule(Store *store)
{
    g_autoptr(GVariant) value = note_get(store, "schedule", "(ttt)");
    SpeculationSchedule *schedule;

    if (!value) {
        return NULL;
    }
    schedule = g_new(SpeculationSchedule, 1);
    g_variant_get(value, "(ttt)", &schedule->interval_ms, &schedule->count,
                  &schedule->age_ms);
    schedule->has_count = true;
    schedule->has_age_ms = schedule->age_ms;
    return schedule;
}

void points_set_schedule(Store *store, const SpeculationSchedule *schedule)
{
    uint64_t count = schedule->has_count    ? schedule->count
                     : schedule->has_age_ms ? MAX_PERIODIC_POINTS
                                            : DEFAULT_PERIODIC_POINTS;

    note_set(store, "schedule",
             schedule->interval_ms
                 ? g_variant_new("(ttt)", schedule->interval_ms, count,
                                 schedule->age_ms)
                 : NULL);
}

/* Pins */

Pin *pin_new(Store *store, uint64_t id, bool is_read)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&pins_lock);
    Pin *pin = g_new(Pin, 1);

    *pin = (Pin){ store_ref(store), id, is_read };
    pins = g_slist_prepend(pins, pin);
    return pin;
}

void pin_free(Pin *pin)
{
    g_mutex_lock(&pins_lock);
    pins = g_slist_remove(pins, pin);
    g_mutex_unlock(&pins_lock);
    store_unref(pin->store);
    g_free(pin);
}

static bool point_is_pinned(Store *store, const Point *point, bool only_read)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&pins_lock);

    for (GSList *link = pins; link; link = link->next) {
        Pin *pin = link->data;

        if (pin->store == store && pin->id == point->id &&
            (pin->is_read || !only_read)) {
            return true;
        }
    }
    return false;
}

/* Forgetting */

static bool points_fail_read(Error **errp)
{
    error_setg(errp, "an export or a race is reading it. End that first");
    return false;
}

bool points_check_unread(Error **errp)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&pins_lock);

    for (GSList *link = pins; link; link = link->next) {
        if (((Pin *)link->data)->is_read) {
            return points_fail_read(errp);
        }
    }
    return true;
}

static void point_note_lost(Store *store, const Point *point, const char *cause)
{
    g_autofree char *key = g_strconcat(LOST, point->info.name, NULL);

    if (point->info.kind == SPECULATION_POINT_KIND_KEEP) {
        note_set(store, key, cause ? point_to_variant(point, cause) : NULL);
    }
}

bool points_forget(Store *store, const Point *point, Error **errp)
{
    int ret;

    if (point_is_pinned(store, point, true)) {
        return points_fail_read(errp);
    }
    point_note_lost(store, point, NULL);
    ret = point->id ? store_forget(store, point->id) : store_flush(store);
    if (ret == -ENOSPC || ret == -EDQUOT) {
        error_setg(errp, "even that needs a few KiB beside the journal. Make "
                         "room there, or run 'specvm forget --all'");
        return false;
    }
    return ret >= 0 || archive_fail(ret, errp);
}

/* @newer counts the later ones of its kind. */
static bool point_is_past(const Point *point, unsigned newer,
                          const SpeculationSchedule *schedule)
{
    int64_t age_ms = (g_get_real_time() - point->info.time_us) / 1000;

    switch (point->info.kind) {
    case SPECULATION_POINT_KIND_KEEP:
        return false;
    case SPECULATION_POINT_KIND_FORK:
        return true;
    case SPECULATION_POINT_KIND_PERIODIC:
        return schedule && (newer >= schedule->count ||
                            (newer && schedule->has_age_ms &&
                             age_ms > (int64_t)schedule->age_ms));
    default:
        return newer >= AUTOMATIC_POINTS;
    }
}

void points_retire(Store *store)
{
    g_autoptr(SpeculationSchedule) schedule = points_get_schedule(store);
    g_autoptr(GPtrArray) points = points_list(store);
    unsigned left[SPECULATION_POINT_KIND__MAX] = {};

    for (guint i = 0; i < points->len; i++) {
        left[((Point *)points->pdata[i])->info.kind]++;
    }
    for (guint i = 0; i < points->len; i++) {
        Point *point = points->pdata[i];

        if (point_is_past(point, --left[point->info.kind], schedule) &&
            !point_is_pinned(store, point, false)) {
            store_forget(store, point->id);
        }
    }
}

static bool retire_is_planned;

static bool points_run_retire(void *opaque, SpeculationJobState *result,
                              Error **errp)
{
    g_autoptr(Store) store = archive_get();

    qatomic_set_mb(&retire_is_planned, false);
    if (store) {
        points_retire(store);
    }
    return true;
}

void points_retire_soon(void)
{
    if (!qatomic_xchg(&retire_is_planned, true)) {
        job_submit_quietly(points_run_retire, NULL);
    }
}

/* Of a try or a rewind.  An undo goes there, unless a new one is kept. */
static bool point_is_last_of_kind(GPtrArray *points, guint index)
{
    SpeculationPointKind kind = ((Point *)points->pdata[index])->info.kind;

    while (++index < points->len) {
        if (((Point *)points->pdata[index])->info.kind == kind) {
            return false;
        }
    }
    return kind == SPECULATION_POINT_KIND_TRY ||
           kind == SPECULATION_POINT_KIND_REWIND;
}

/* The oldest of the least precious; or NULL. */
static Point *points_choose_victim(Store *store, GPtrArray *points,
                                   bool for_guest)
{
    for (int round = 0; round < (for_guest ? 3 : 1); round++) {
        for (guint i = 0; i < points->len; i++) {
            Point *point = points->pdata[i];
            int worth = point->info.kind == SPECULATION_POINT_KIND_KEEP
                            ? 2
                            : point_is_pinned(store, point, false) ||
                                  point_is_last_of_kind(points, i);

            if (point->id && worth == round) {
                return point;
            }
        }
    }
    return NULL;
}

bool points_make_room(Store *store, int ret, bool for_guest, unsigned *failures)
{
    const char *cause = ret == -EFBIG
                            ? "the guest's writes have filled history-limit"
                            : "the guest's writes have found its storage full";
    g_autoptr(GPtrArray) points = NULL;
    Point *victim;

    if (ret != -EFBIG && ret != -ENOSPC && ret != -EDQUOT) {
        return false;
    }
    if (!(*failures)++) {
        store_tidy(store);
        return true;
    }
    points = points_list(store);
    victim = points_choose_victim(store, points, for_guest);
    if (victim) {
        point_note_lost(store, victim, cause);
        if (store_forget(store, victim->id) >= 0) {
            store_tidy(store);
            return true;
        }
    }
    return for_guest && points_lose_all(store, cause) >= 0;
}

int points_lose_all(Store *store, const char *cause)
{
    g_autoptr(GPtrArray) points = points_list(store);
    int ret = store_forget_all(store);

    for (guint i = 0; ret >= 0 && i < points->len; i++) {
        Point *point = points->pdata[i];

        if (point->id) {
            point_note_lost(store, point, cause);
        }
    }
    store_flush(store);
    return ret;
}
