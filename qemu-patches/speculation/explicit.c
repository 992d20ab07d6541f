/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The explicit source.
 *
 * Its mark is the id of the newest open speculation, and it has committed up
 * to just below the oldest.  A speculation that commits inside an open one is
 * simply forgotten: its output has a higher mark, and so shares the fate of
 * the one outside.
 */
#include "qemu/osdep.h"
#include "hw/boards.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qapi/qapi-events-speculation.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "core/page-pool.h"
#include "checkpoint.h"
#include "config.h"
#include "disk.h"
#include "explicit.h"
#include "hooks.h"
#include "output.h"
#include "pause.h"
#include "ram.h"
#include "replica/replica.h"
#include "source.h"
#include "wait.h"

#define MAX_DEPTH 1024

typedef struct Speculation {
    uint64_t id;
    Checkpoint *checkpoint;
    int64_t began_ms;
    int64_t deadline_ms;
    QEMUTimer deadline;
    QTAILQ_ENTRY(Speculation) next;
} Speculation;

static QTAILQ_HEAD(, Speculation) stack = QTAILQ_HEAD_INITIALIZER(stack);
static int depth;
static uint64_t last_id;
static SpeculationTiming pause_timing, rollback_timing;
static uint64_t resets;

bool spec_explicit_is_open(void)
{
    return depth > 0;
}

const Checkpoint *spec_explicit_oldest(void)
{
    return depth ? QTAILQ_FIRST(&stack)->checkpoint : NULL;
}

static uint64_t explicit_current(void)
{
    return depth ? QTAILQ_LAST(&stack)->id : 0;
}

static void timing_add(SpeculationTiming *timing, int64_t ns, size_t pages)
{
    timing->count++;
    timing->last_ns = ns;
    timing->max_ns = MAX(timing->max_ns, ns);
    timing->total_ns += ns;
    timing->last_pages = pages;
}

static Speculation *explicit_find(uint64_t id, Error **errp)
{
    Speculation *speculation;

    QTAILQ_FOREACH_REVERSE(speculation, &stack, next) {
        if (speculation->id == id) {
            return speculation;
        }
    }
    error_setg(errp,
               "Speculation %" PRIu64 " %s. query-speculation lists the open "
               "ones",
               id,
               id && id <= last_id ? "is already resolved: it has committed, "
                                     "failed or passed its deadline"
                                   : "is unknown");
    return NULL;
}

static void explicit_remove(Speculation *speculation)
{
    QTAILQ_REMOVE(&stack, speculation, next);
    depth--;
    timer_del(&speculation->deadline);
    g_free(speculation);
}

static void explicit_notify_ram(void)
{
    uint64_t limit = spec_config->layer_limit ?: current_machine->ram_size;

    spec_wait_set(SPECULATION_WAIT_REASON_LAYER_LIMIT,
                  depth &&
                      spec_ram()->pinned_pages() * POOL_PAGE_SIZE >= limit);
    if (spec_ram()->notify) {
        spec_ram()->notify();
    }
}

static void explicit_advance(void)
{
    uint64_t committed = depth ? QTAILQ_FIRST(&stack)->id - 1 : last_id;

    spec_disk_commit(committed);
    spec_source_committed(MARK_EXPLICIT, committed);
    explicit_notify_ram();
    spec_replica_notify();
}

static void explicit_roll_back(Speculation *speculation, SpeculationInput input,
                               SpeculationFailReason reason)
{
    uint64_t id = speculation->id;
    size_t pages;

    spec_pause_begin();
    resets += checkpoint_restore(speculation->checkpoint, input, &pages);
    while (explicit_current() >= id) {
        checkpoint_free(QTAILQ_LAST(&stack)->checkpoint);
        explicit_remove(QTAILQ_LAST(&stack));
    }
    explicit_advance();
    checkpoint_restart_devices();
    spec_output_release();
    timing_add(&rollback_timing, spec_pause_end(), pages);
    qapi_event_send_speculation_failed(id, reason);
}

static void explicit_deadline_passed(void *opaque)
{
    explicit_roll_back(opaque, SPECULATION_INPUT_REPLAY,
                       SPECULATION_FAIL_REASON_DEADLINE);
}

static bool explicit_runstate_can_begin(void)
{
    return runstate_is_running() || runstate_check(RUN_STATE_PAUSED) ||
           runstate_check(RUN_STATE_PRELAUNCH) ||
           runstate_check(RUN_STATE_POSTMIGRATE);
}

bool spec_explicit_can_begin(Error **errp)
{
    if (!spec_config->rollback) {
        error_setg(errp, "Cannot begin a speculation with rollback=off. Start "
                         "the VM without that option");
    } else if (depth == MAX_DEPTH) {
        error_setg(errp,
                   "Cannot begin a speculation: %d are open, which is the "
                   "nesting limit. Commit or fail one first",
                   MAX_DEPTH);
    } else if (migration_is_running() || migration_in_incoming_postcopy()) {
        error_setg(errp, "Cannot begin a speculation during a migration. Wait "
                         "for its end, or cancel it");
    } else if (!explicit_runstate_can_begin()) {
        error_setg(errp,
                   "Cannot begin a speculation in state '%s'. The VM must be "
                   "running or paused",
                   RunState_str(runstate_get()));
    } else {
        return spec_replica_can_begin(errp) && spec_events_can_begin(errp) &&
               spec_disk_can_begin(errp);
    }
    return false;
}

uint64_t spec_explicit_begin(int64_t deadline_ms, Error **errp)
{
    Speculation *speculation;
    Checkpoint *checkpoint = NULL;
    size_t pages;

    /* The guest can power off until the moment that it stops. */
    spec_pause_begin();
    if (spec_explicit_can_begin(errp)) {
        checkpoint = checkpoint_take(last_id + 1, &pages, errp);
    }
    if (!checkpoint) {
        explicit_notify_ram();
        spec_pause_end();
        return 0;
    }

    speculation = g_new0(Speculation, 1);
    speculation->id = ++last_id;
    speculation->checkpoint = checkpoint;
    speculation->began_ms = qemu_clock_get_ms(QEMU_CLOCK_REALTIME);
    speculation->deadline_ms = speculation->began_ms + deadline_ms;
    QTAILQ_INSERT_TAIL(&stack, speculation, next);
    depth++;
    explicit_notify_ram();
    timing_add(&pause_timing, spec_pause_end(), pages);

    timer_init_ms(&speculation->deadline, QEMU_CLOCK_REALTIME,
                  explicit_deadline_passed, speculation);
    timer_mod(&speculation->deadline, speculation->deadline_ms);
    return speculation->id;
}

void spec_explicit_commit(uint64_t id, Error **errp)
{
    Speculation *speculation = explicit_find(id, errp);

    if (speculation) {
        checkpoint_release(speculation->checkpoint);
        explicit_remove(speculation);
        explicit_advance();
        qapi_event_send_speculation_committed(id);
        spec_output_release();
    }
}

void spec_explicit_fail(uint64_t id, SpeculationInput input, Error **errp)
{
    Speculation *speculation = explicit_find(id, errp);

    if (speculation) {
        explicit_roll_back(speculation, input, SPECULATION_FAIL_REASON_REQUEST);
    }
}

bool speculation_check_idle(const char *action, Error **errp)
{
    if (depth) {
        error_setg(errp,
                   "Cannot %s while speculation %" PRIu64 " is open. Commit "
                   "or fail it first",
                   action, QTAILQ_FIRST(&stack)->id);
    }
    return !depth;
}

void spec_explicit_query(SpeculationInfo *info)
{
    int64_t now_ms = qemu_clock_get_ms(QEMU_CLOCK_REALTIME);
    SpeculationOpenInfoList **tail = &info->open;
    Speculation *speculation;

    QTAILQ_FOREACH(speculation, &stack, next) {
        SpeculationOpenInfo *open = g_new(SpeculationOpenInfo, 1);

        open->id = speculation->id;
        open->age_ms = now_ms - speculation->began_ms;
        open->deadline_ms = MAX(speculation->deadline_ms - now_ms, 0);
        QAPI_LIST_APPEND(tail, open);
    }
    info->pause = g_memdup2(&pause_timing, sizeof(pause_timing));
    info->rollback = g_memdup2(&rollback_timing, sizeof(rollback_timing));
    info->resets = resets;
    info->stopped_ns = spec_pause_total_ns();
}

void spec_explicit_init(void)
{
    static const SpecSource source = { .current = explicit_current };

    spec_source_register(MARK_EXPLICIT, &source);
}
