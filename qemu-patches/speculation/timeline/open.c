/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The one list of open speculations. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/base/clock.h"
#include "speculation/timeline/open.h"

union SpeculationList spec_open = QTAILQ_HEAD_INITIALIZER(spec_open);

static int count, undecided;
static uint64_t last_id;
static GDestroyNotify slot_clears[SPEC_SLOTS];
static int slot_count;

int spec_open_add_slot(GDestroyNotify clear)
{
    assert(slot_count < SPEC_SLOTS);
    slot_clears[slot_count] = clear;
    return slot_count++;
}

Speculation *open_add(Checkpoint *checkpoint)
{
    Speculation *speculation = g_new(Speculation, 1);

    *speculation = (Speculation){ .id = ++last_id, .checkpoint = checkpoint };
    QTAILQ_INSERT_TAIL(&spec_open, speculation, next);
    count++;
    return speculation;
}

void open_set_undecided(Speculation *speculation, bool is_undecided)
{
    undecided += is_undecided - speculation->is_undecided;
    speculation->is_undecided = is_undecided;
    if (!is_undecided) {
        timer_del(&speculation->deadline);
    }
}

void open_remove(Speculation *speculation)
{
    open_set_undecided(speculation, false);
    QTAILQ_REMOVE(&spec_open, speculation, next);
    count--;
    g_clear_pointer(&speculation->checkpoint, checkpoint_unref);
    for (int slot = 0; slot < slot_count; slot++) {
        if (speculation->slots[slot]) {
            slot_clears[slot](speculation->slots[slot]);
        }
    }
    SPEC_RUN_STEP(closed, speculation->id);
    g_free(speculation);
}

int spec_open_count(void)
{
    return count;
}

Speculation *spec_open_lookup(uint64_t id)
{
    Speculation *speculation;

    QTAILQ_FOREACH_REVERSE(speculation, &spec_open, next) {
        if (speculation->id == id) {
            return speculation;
        }
    }
    return NULL;
}

Speculation *spec_open_find(uint64_t id, Error **errp)
{
    Speculation *speculation = spec_open_lookup(id);
    const char *reason = "is unknown";

    if (speculation && speculation->is_undecided) {
        return speculation;
    }
    if (speculation) {
        reason = "is one that only its verifiers can resolve";
    } else if (id && id <= last_id) {
        reason = "is already resolved: it has committed, failed or passed its "
                 "deadline";
    }
    error_setg(errp,
               "Speculation %" PRIu64 " %s. query-speculation lists the open "
               "ones",
               id, reason);
    return NULL;
}

uint64_t spec_open_newest_id(void)
{
    return count ? QTAILQ_LAST(&spec_open)->id : 0;
}

uint64_t spec_open_id_after(uint64_t id)
{
    Speculation *speculation;

    QTAILQ_FOREACH(speculation, &spec_open, next) {
        if (speculation->id > id) {
            return speculation->id;
        }
    }
    return 0;
}

Checkpoint *spec_open_oldest_checkpoint(void)
{
    return count ? QTAILQ_FIRST(&spec_open)->checkpoint : NULL;
}

uint64_t spec_open_last_id(void)
{
    return last_id;
}

bool spec_open_has_undecided(void)
{
    return undecided > 0;
}

bool spec_open_check_decided(const char *action, Error **errp)
{
    Speculation *speculation;

    QTAILQ_FOREACH(speculation, &spec_open, next) {
        if (speculation->is_undecided) {
            error_setg(errp,
                       "Cannot %s while speculation %" PRIu64 " is open. "
                       "Commit or fail it first",
                       action, speculation->id);
            return false;
        }
    }
    return true;
}

SpeculationOpenInfoList *spec_open_query(void)
{
    int64_t now_ms = spec_now_ms();
    SpeculationOpenInfoList *list = NULL, **tail = &list;
    Speculation *speculation;

    QTAILQ_FOREACH(speculation, &spec_open, next) {
        SpeculationOpenInfo *open;

        if (!speculation->is_undecided) {
            continue;
        }
        open = g_new(SpeculationOpenInfo, 1);
        open->id = speculation->id;
        open->owner = speculation->owner;
        open->age_ms = now_ms - speculation->began_ms;
        open->deadline_ms = MAX(speculation->deadline_ms - now_ms, 0);
        QAPI_LIST_APPEND(tail, open);
    }
    return list;
}
