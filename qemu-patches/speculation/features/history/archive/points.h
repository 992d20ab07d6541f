/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What the restore points are called, and which of them stay.  Any thread. */
#ifndef SPECULATION_FEATURES_HISTORY_ARCHIVE_POINTS_H
#define SPECULATION_FEATURES_HISTORY_ARCHIVE_POINTS_H

#include "qapi/qapi-types-speculation-history.h"
#include "speculation/core/history/store.h"

#define MAX_NAMED_POINTS 1000
#define MAX_PERIODIC_POINTS 1000

typedef struct Point {
    uint64_t id; /* 0 if it is lost, and only its name is left */
    SpeculationPoint info;
} Point;

void point_free(Point *point);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Point, point_free)

/* Whether users may give a point this name and note.  Either may be NULL. */
bool points_check_text(const char *name, const char *note, Error **errp);

/* A point that is about to be kept.  Only one of kind keep has a @name. */
Point *point_new(Store *store, SpeculationPointKind kind, const char *name,
                 const char *note, int64_t time_us, Error **errp);
GBytes *point_label(const Point *point);

/* Of Point, the oldest first. */
GPtrArray *points_list(Store *store);

/* @store may be NULL.  Without a @name, the point that an undo goes to. */
Point *points_find(Store *store, const char *name, Error **errp);

/* Its id; or 0. */
uint64_t points_get_undo(Store *store);
void points_set_undo(Store *store, uint64_t id);
/* After a change without a point, an undo would take back more than that. */
bool points_forget_undo(Error **errp);

/* That no export or race reads a point. */
bool points_check_unread(Error **errp);

/* NULL if there is none. */
SpeculationSchedule *points_get_schedule(Store *store);
void points_set_schedule(Store *store, const SpeculationSchedule *schedule);

/* Keeps an automatic point from going, unless the guest needs its room. */
typedef struct Pin {
    Store *store;
    uint64_t id;
    bool is_read; /* so not even the operator may forget it */
} Pin;

Pin *pin_new(Store *store, uint64_t id, bool is_read);
void pin_free(Pin *pin);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(Pin, pin_free)

/* The rest waits for storage. */

bool points_forget(Store *store, const Point *point, Error **errp);

/* Forgets the automatic points that are past their time. */
void points_retire(Store *store);

/* Has a job do that, and does not wait. */
void points_retire_soon(void);

/*
 * A write has failed with @ret, and so have *@failures before it.  If it lacked
 * room, frees some and returns true.  From the second time on that costs a
 * point, and only @for_guest may that be any.
 */
bool points_make_room(Store *store, int ret, bool for_guest,
                      unsigned *failures);

/* The named ones stay in the list, with @cause. */
int points_lose_all(Store *store, const char *cause);

#endif
