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
#include "qemu/error-report.h"
#include "system/runstate.h"
#include "speculation/base/blockers.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/base/wait.h"
#include "speculation/core/ram/page-pool.h"
#include "speculation/gate/output.h"
#include "speculation/gate/source.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/pause.h"
#include "speculation/state/ram/ram.h"
#include "speculation/timeline/explicit.h"
#include "speculation/trace.h"

#define MAX_DEPTH 1024
/* A speculation can pass only once the next has begun. */
#define CUT_RESERVE 2

static bool pass_is_required;
static SpeculationTiming pause_timing, rollback_timing;
static uint64_t resets;

static void timing_add(SpeculationTiming *timing, int64_t ns, size_t pages)
{
    timing->count++;
    timing->last_ns = ns;
    timing->max_ns = MAX(timing->max_ns, ns);
    timing->total_ns += ns;
    timing->last_pages = pages;
}

double spec_explicit_layer_share(void)
{
    double limit = spec_config->layer_limit ?: current_machine->ram_size;

    return spec_open_count()
               ? spec_ram()->pinned_pages() * POOL_PAGE_SIZE / limit
               : 0;
}

void spec_explicit_notify_ram(void)
{
    spec_wait_set(SPECULATION_WAIT_REASON_LAYER_LIMIT,
                  spec_explicit_layer_share() >= 1);
    if (spec_ram()->notify) {
        spec_ram()->notify();
    }
}

static void explicit_advance(void)
{
    uint64_t committed = spec_open_count() ? QTAILQ_FIRST(&spec_open)->id - 1
                                           : spec_open_last_id();

    spec_disk_commit(committed);
    spec_source_committed(MARK_EXPLICIT, committed);
    spec_explicit_notify_ram();
    SPEC_RUN_STEP(committed, committed);
}

/* In a drained pause, with the VM at @checkpoint. */
static Speculation *explicit_open(Checkpoint *checkpoint)
{
    Speculation *speculation = open_add(checkpoint_ref(checkpoint));

    speculation->needs_pass = pass_is_required;
    spec_disk_begin(speculation->id);
    SPEC_RUN_STEP(opened, speculation->id);
    return speculation;
}

/* Rolling back */

static bool explicit_reopen(Checkpoint *checkpoint)
{
    Error *error = NULL;

    if (!checkpoint->has_ram) {
        error_setg(&error, "its checkpoint could not be kept");
    } else if (spec_participants_prepare(&error)) {
        explicit_open(checkpoint);
        return true;
    }
    error_reportf_err(error, "speculation: pausing the VM, which must not run "
                             "unchecked: ");
    return false;
}

static void explicit_finish_rollback(const CheckpointLoad *load)
{
    checkpoint_finish_load(load);
    SPEC_RUN_STEP(rolled_back, load->rollback);
    spec_output_release();
    timing_add(&rollback_timing, spec_pause_end(), load->pages);
}

void spec_explicit_roll_back(Speculation *speculation, SpeculationInput input,
                             SpeculationFailReason reason)
{
    SpecRollback rollback = { speculation->id, input, reason };
    CheckpointLoad load = { .rollback = &rollback };
    Checkpoint *checkpoint = g_steal_pointer(&speculation->checkpoint);
    Checkpoint *again = pass_is_required ? checkpoint_ref(checkpoint) : NULL;
    bool may_run;

    spec_pause_begin();
    checkpoint_load(checkpoint, &load, &error_abort);
    while (spec_open_newest_id() >= rollback.id) {
        open_remove(QTAILQ_LAST(&spec_open));
    }
    spec_set_restoring(true);
    may_run = !again || explicit_reopen(again);
    spec_set_restoring(false);
    g_clear_pointer(&again, checkpoint_unref);
    explicit_advance();
    if (!may_run && runstate_is_running()) {
        spec_pause_undrain();
        vm_stop(RUN_STATE_PAUSED);
    }
    explicit_finish_rollback(&load);
    resets += load.has_reset;
    trace_speculation_rollback(rollback.id, SpeculationFailReason_str(reason),
                               load.pages, rollback_timing.last_ns);
    qapi_event_send_speculation_failed(rollback.id, reason);
}

bool spec_explicit_clear(Speculation *speculation, SpeculationInput input)
{
    SpecRollback rollback = { speculation->id, input,
                              SPECULATION_FAIL_REASON_REQUEST };
    CheckpointLoad load = { .rollback = &rollback, .leaves_reset = true };
    bool stays_open;

    assert(!pass_is_required);
    spec_pause_begin();
    checkpoint_load(checkpoint_ref(speculation->checkpoint), &load,
                    &error_abort);
    stays_open = speculation->checkpoint->has_ram;
    while (spec_open_newest_id() >= rollback.id + stays_open) {
        open_remove(QTAILQ_LAST(&spec_open));
    }
    if (stays_open) {
        spec_disk_begin(rollback.id);
    }
    explicit_advance();
    explicit_finish_rollback(&load);
    return stays_open;
}

void spec_explicit_fail(uint64_t id, SpeculationInput input, Error **errp)
{
    Speculation *speculation = spec_open_find(id, errp);

    if (speculation) {
        spec_explicit_roll_back(speculation, input,
                                SPECULATION_FAIL_REASON_REQUEST);
    }
}

static void explicit_deadline_passed(void *opaque)
{
    spec_explicit_roll_back(opaque, SPECULATION_INPUT_REPLAY,
                            SPECULATION_FAIL_REASON_DEADLINE);
}

/* Beginning */

static bool explicit_runstate_can_begin(void)
{
    return runstate_is_running() || runstate_check(RUN_STATE_PAUSED) ||
           runstate_check(RUN_STATE_PRELAUNCH) ||
           runstate_check(RUN_STATE_POSTMIGRATE);
}

bool spec_explicit_can_begin(Error **errp)
{
    int limit = MAX_DEPTH - (pass_is_required ? CUT_RESERVE : 0);

    /* First, since they can name the cause of an unfit run state. */
    if (!spec_blockers_check(SPEC_ACTION_BEGIN, "begin a speculation", errp)) {
        return false;
    }
    if (!spec_config->rollback) {
        error_setg(errp, "Cannot begin a speculation with rollback=off. Start "
                         "the VM without that option");
    } else if (spec_open_count() >= limit) {
        error_setg(errp,
                   "Cannot begin a speculation: %d are open, which is the "
                   "nesting limit. Commit or fail one first",
                   limit);
    } else if (migration_is_running() || migration_in_incoming_postcopy()) {
        error_setg(errp, "Cannot begin a speculation during a migration. Wait "
                         "for its end, or cancel it");
    } else if (!explicit_runstate_can_begin()) {
        error_setg(errp,
                   "Cannot begin a speculation in state '%s'. The VM must be "
                   "running or paused",
                   RunState_str(runstate_get()));
    } else {
        return spec_disk_can_begin(errp);
    }
    return false;
}

static Speculation *explicit_checkpoint_and_open(size_t *pages, Error **errp)
{
    g_autoptr(Checkpoint) checkpoint = NULL;

    spec_pause_drain();
    if (!spec_participants_prepare(errp) ||
        !(checkpoint = checkpoint_take(errp)) ||
        !checkpoint_keep_ram(checkpoint, pages, errp)) {
        return NULL;
    }
    checkpoint->predecessor = spec_open_newest_id();
    return explicit_open(checkpoint);
}

static Speculation *explicit_begin(bool (*can_begin)(Error **errp),
                                   Error **errp)
{
    Speculation *speculation = NULL;
    int64_t pause_ns;
    size_t pages;

    /* The guest can power off until the moment that it stops. */
    spec_pause_begin();
    if (can_begin(errp)) {
        speculation = explicit_checkpoint_and_open(&pages, errp);
    }
    spec_explicit_notify_ram();
    pause_ns = spec_pause_end();
    if (speculation) {
        timing_add(&pause_timing, pause_ns, pages);
        trace_speculation_begin(speculation->id, pages);
    }
    return speculation;
}

uint64_t spec_explicit_begin(SpeculationOwner owner, int64_t deadline_ms,
                             Error **errp)
{
    Speculation *speculation = explicit_begin(spec_explicit_can_begin, errp);

    if (!speculation) {
        return 0;
    }
    open_set_undecided(speculation, true);
    speculation->owner = owner;
    speculation->began_ms = spec_now_ms();
    speculation->deadline_ms = speculation->began_ms + deadline_ms;
    spec_timer_init(&speculation->deadline, SCALE_MS, explicit_deadline_passed,
                    speculation);
    timer_mod(&speculation->deadline, speculation->deadline_ms);
    return speculation->id;
}

/* What the guest has done last, a power-off too, must be able to pass. */
static bool explicit_can_cut(Error **errp)
{
    if (spec_open_count() == MAX_DEPTH) {
        error_setg(errp, "%d speculations are open", MAX_DEPTH);
    }
    return spec_open_count() < MAX_DEPTH;
}

bool spec_explicit_cut(bool is_first, Error **errp)
{
    SpecPrecopy precopy = {};

    assert(pass_is_required);
    while (is_first && spec_explicit_can_begin(NULL) &&
           spec_ram()->prepare(&precopy)) {
    }
    return explicit_begin(is_first ? spec_explicit_can_begin : explicit_can_cut,
                          errp);
}

/* Committing */

static void explicit_close_if_done(Speculation *speculation)
{
    if (!speculation->is_undecided && !speculation->needs_pass) {
        trace_speculation_commit(speculation->id);
        checkpoint_expire(speculation->checkpoint);
        open_remove(speculation);
    }
}

void spec_explicit_commit(uint64_t id, Error **errp)
{
    Speculation *speculation = spec_open_find(id, errp);
    bool is_known;

    if (!speculation) {
        return;
    }
    /* Nobody has been told of the one that gives a point its checkpoint. */
    is_known = speculation->owner != SPECULATION_OWNER_HISTORY;
    open_set_undecided(speculation, false);
    explicit_close_if_done(speculation);
    explicit_advance();
    if (is_known) {
        qapi_event_send_speculation_committed(id);
    }
    spec_output_release();
}

void spec_explicit_require_pass(bool required)
{
    pass_is_required = required;
}

void spec_explicit_pass(uint64_t id)
{
    Speculation *speculation, *later;

    QTAILQ_FOREACH_SAFE(speculation, &spec_open, next, later) {
        if (speculation->id <= id) {
            speculation->needs_pass = false;
            explicit_close_if_done(speculation);
        }
    }
    explicit_advance();
    spec_output_release();
}

void spec_explicit_query(SpeculationInfo *info)
{
    info->open = spec_open_query();
    info->pause = g_memdup2(&pause_timing, sizeof(pause_timing));
    info->rollback = g_memdup2(&rollback_timing, sizeof(rollback_timing));
    info->resets = resets;
    info->stopped_ns = spec_pause_total_ns();
}

static void explicit_hurry(uint64_t id)
{
    SPEC_RUN_STEP(awaited, id);
}

static bool explicit_is_quiet(void)
{
    return !spec_open_count();
}

void spec_explicit_init(void)
{
    static const SpecSource source = {
        .current = spec_open_newest_id,
        .hurry = explicit_hurry,
        .is_quiet = explicit_is_quiet,
        .is_undecided = spec_open_has_undecided,
    };

    spec_source_register(MARK_EXPLICIT, &source);
    spec_blocker_add(SPEC_ACTION_INTERFERE, spec_open_check_decided);
}
