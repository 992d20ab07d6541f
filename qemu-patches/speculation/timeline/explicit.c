/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The explicit source.
 *
 * Its mark is the id of the newest open speculation, and it has committed up
 * to just below the oldest.  A speculation that commits inside an open one is
 * simply forgotten: its output has a higher mark, and so shares the fate of
 * the one outside.
 *
 * While the VM is verified, each speculation is also an epoch, and stays here
 * until it is both decided and passed.  One that is begun only to close the
 * epoch before it is decided from the start.
 */
#include "qemu/osdep.h"
#include "hw/boards.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qapi/qapi-events-speculation.h"
#include "qemu/error-report.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/base/wait.h"
#include "speculation/core/ram/page-pool.h"
#include "speculation/features/replica/replica.h"
#include "speculation/features/rules/policy.h"
#include "speculation/features/verify/epochs.h"
#include "speculation/features/verify/verify.h"
#include "speculation/gate/output.h"
#include "speculation/gate/source.h"
#include "speculation/hooks.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/pause.h"
#include "speculation/state/ram/ram.h"
#include "speculation/timeline/checkpoint.h"
#include "speculation/timeline/explicit.h"

#define MAX_DEPTH 1024
/* An epoch can only pass once the next has begun. */
#define EPOCH_RESERVE 2

typedef struct Speculation {
    uint64_t id;
    uint64_t predecessor; /* the newest when it began; 0 if none */
    SpeculationOwner owner;
    bool is_decided; /* only the verifiers have yet to speak */
    Checkpoint *checkpoint;
    int64_t began_ms;
    int64_t deadline_ms;
    QEMUTimer deadline;
    QTAILQ_ENTRY(Speculation) next;
} Speculation;

static QTAILQ_HEAD(, Speculation) stack = QTAILQ_HEAD_INITIALIZER(stack);
static int depth, undecided;
static uint64_t last_id;
static SpeculationTiming pause_timing, rollback_timing;
static uint64_t resets;
static NotifierList rollback_notifiers =
    NOTIFIER_LIST_INITIALIZER(rollback_notifiers);

bool spec_explicit_is_open(void)
{
    return depth > 0;
}

bool spec_explicit_is_undecided(void)
{
    return undecided > 0;
}

const Checkpoint *spec_explicit_oldest(void)
{
    return depth ? QTAILQ_FIRST(&stack)->checkpoint : NULL;
}

uint64_t spec_explicit_checkpoint_after(uint64_t id)
{
    Speculation *speculation;

    QTAILQ_FOREACH(speculation, &stack, next) {
        if (speculation->id > id) {
            return speculation->id;
        }
    }
    return 0;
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

static Speculation *explicit_lookup(uint64_t id)
{
    Speculation *speculation;

    QTAILQ_FOREACH_REVERSE(speculation, &stack, next) {
        if (speculation->id == id) {
            return speculation;
        }
    }
    return NULL;
}

/* Only among the undecided. */
static Speculation *explicit_find(uint64_t id, Error **errp)
{
    Speculation *speculation = explicit_lookup(id);

    if (speculation && !speculation->is_decided) {
        return speculation;
    }
    if (speculation) {
        error_setg(errp,
                   "Speculation %" PRIu64 " is an epoch that only its "
                   "verifiers can resolve. query-speculation lists the open "
                   "ones",
                   id);
        return NULL;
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

static void explicit_decide(Speculation *speculation)
{
    if (!speculation->is_decided) {
        speculation->is_decided = true;
        undecided--;
        timer_del(&speculation->deadline);
    }
}

/* It is decided, for now. */
static Speculation *explicit_push(Checkpoint *checkpoint, uint64_t predecessor)
{
    Speculation *speculation = g_new(Speculation, 1);

    *speculation = (Speculation){
        .id = ++last_id,
        .predecessor = predecessor,
        .is_decided = true,
        .checkpoint = checkpoint,
    };
    QTAILQ_INSERT_TAIL(&stack, speculation, next);
    depth++;
    spec_policy_open(speculation->id);
    if (spec_verify_is_on()) {
        spec_epochs_open(speculation->id);
        spec_verify_opened();
    }
    return speculation;
}

static void explicit_remove(Speculation *speculation)
{
    explicit_decide(speculation);
    QTAILQ_REMOVE(&stack, speculation, next);
    depth--;
    spec_policy_close(speculation->id);
    g_free(speculation);
}

double spec_explicit_layer_share(void)
{
    double limit = spec_config->layer_limit ?: current_machine->ram_size;

    return depth ? spec_ram()->pinned_pages() * POOL_PAGE_SIZE / limit : 0;
}

static void explicit_notify_ram(void)
{
    spec_wait_set(SPECULATION_WAIT_REASON_LAYER_LIMIT,
                  spec_explicit_layer_share() >= 1);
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

/*
 * Opens an epoch where the VM has gone back to, before anything can run.
 * Takes @checkpoint.
 */
static bool explicit_reopen(Checkpoint *checkpoint, uint64_t predecessor)
{
    Error *error = NULL;

    if (spec_epochs_prepare(&error) &&
        checkpoint_renew(checkpoint, last_id + 1, &error)) {
        explicit_push(checkpoint, predecessor);
        return true;
    }
    error_reportf_err(error, "speculation: pausing the VM, which has no epoch "
                             "to run in: ");
    checkpoint_free(checkpoint);
    return false;
}

static void explicit_roll_back(Speculation *speculation, SpeculationInput input,
                               SpeculationFailReason reason)
{
    Checkpoint *checkpoint = speculation->checkpoint;
    uint64_t id = speculation->id, predecessor = speculation->predecessor;
    ShutdownCause guest_end = checkpoint->guest_end;
    bool may_run = true;
    size_t pages;

    spec_pause_begin();
    resets += checkpoint_restore(checkpoint, input, &pages);
    while (explicit_current() > id) {
        checkpoint_free(QTAILQ_LAST(&stack)->checkpoint);
        explicit_remove(QTAILQ_LAST(&stack));
    }
    explicit_remove(speculation);
    if (spec_verify_is_on()) {
        spec_epochs_undo(id);
        may_run = explicit_reopen(checkpoint, predecessor);
        spec_verify_undone(id);
    } else {
        checkpoint_free(checkpoint);
    }
    explicit_advance();
    if (!may_run && runstate_is_running()) {
        spec_pause_undrain();
        vm_stop(RUN_STATE_PAUSED);
    }
    checkpoint_restart_devices();
    /* The host has reset the guest since, and that is undone. */
    if (guest_end && !spec_events_guest_end()) {
        spec_events_end_guest(guest_end);
    }
    notifier_list_notify(&rollback_notifiers, &(SpecRollback){ id, reason });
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
    int limit = MAX_DEPTH - (spec_verify_is_on() ? EPOCH_RESERVE : 0);

    if (!spec_config->rollback) {
        error_setg(errp, "Cannot begin a speculation with rollback=off. Start "
                         "the VM without that option");
    } else if (depth >= limit) {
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
        return spec_replica_can_begin(errp) && spec_events_can_begin(errp) &&
               spec_disk_can_begin(errp);
    }
    return false;
}

static Speculation *explicit_begin(bool (*can_begin)(Error **errp),
                                   Error **errp)
{
    Speculation *speculation;
    Checkpoint *checkpoint = NULL;
    size_t pages;

    /* The guest can power off until the moment that it stops. */
    spec_pause_begin();
    if (can_begin(errp) &&
        (!spec_verify_is_on() || spec_epochs_prepare(errp))) {
        checkpoint = checkpoint_take(last_id + 1, &pages, errp);
    }
    if (!checkpoint) {
        explicit_notify_ram();
        spec_pause_end();
        return NULL;
    }
    speculation = explicit_push(checkpoint, explicit_current());
    explicit_notify_ram();
    timing_add(&pause_timing, spec_pause_end(), pages);
    return speculation;
}

uint64_t spec_explicit_begin(int64_t deadline_ms, Error **errp)
{
    Speculation *speculation = explicit_begin(spec_explicit_can_begin, errp);

    if (!speculation) {
        return 0;
    }
    speculation->is_decided = false;
    undecided++;
    speculation->began_ms = spec_now_ms();
    speculation->deadline_ms = speculation->began_ms + deadline_ms;
    timer_init_ms(&speculation->deadline, QEMU_CLOCK_REALTIME,
                  explicit_deadline_passed, speculation);
    timer_mod(&speculation->deadline, speculation->deadline_ms);
    return speculation->id;
}

static void explicit_retire(Speculation *speculation)
{
    checkpoint_release(speculation->checkpoint);
    explicit_remove(speculation);
}

void spec_explicit_commit(uint64_t id, Error **errp)
{
    Speculation *speculation = explicit_find(id, errp);
    uint64_t oldest_epoch = spec_epochs_oldest_id();

    if (!speculation) {
        return;
    }
    explicit_decide(speculation);
    if (!oldest_epoch || id < oldest_epoch) {
        explicit_retire(speculation);
    }
    explicit_advance();
    qapi_event_send_speculation_committed(id);
    spec_output_release();
}

void spec_explicit_fail(uint64_t id, SpeculationInput input, Error **errp)
{
    Speculation *speculation = explicit_find(id, errp);

    if (speculation) {
        explicit_roll_back(speculation, input, SPECULATION_FAIL_REASON_REQUEST);
    }
}

/* What the guest has done last, a power-off too, is in the epoch to close. */
static bool explicit_can_begin_epoch(Error **errp)
{
    if (depth == MAX_DEPTH) {
        error_setg(errp, "%d speculations and epochs are open", MAX_DEPTH);
    }
    return depth < MAX_DEPTH;
}

bool spec_explicit_begin_epoch(bool is_first, Error **errp)
{
    return explicit_begin(
        is_first ? spec_explicit_can_begin : explicit_can_begin_epoch, errp);
}

void spec_explicit_pass(uint64_t id)
{
    Speculation *speculation, *later;

    QTAILQ_FOREACH_SAFE(speculation, &stack, next, later) {
        if (speculation->is_decided && speculation->id <= id) {
            explicit_retire(speculation);
        }
    }
    spec_epochs_pass(id);
    explicit_advance();
    spec_output_release();
}

void spec_explicit_reject(SpeculationInput input, SpeculationFailReason reason)
{
    explicit_roll_back(explicit_lookup(spec_epochs_oldest_id()), input, reason);
}

uint64_t spec_explicit_predecessor(uint64_t id)
{
    return explicit_lookup(id)->predecessor;
}

void spec_explicit_foreach_predecessor(void (*visit)(uint64_t id, void *opaque),
                                       void *opaque)
{
    Speculation *speculation;

    QTAILQ_FOREACH(speculation, &stack, next) {
        visit(speculation->predecessor, opaque);
    }
}

bool spec_explicit_check_open(uint64_t id, Error **errp)
{
    return explicit_find(id, errp);
}

void spec_explicit_set_owner(uint64_t id, SpeculationOwner owner)
{
    explicit_find(id, &error_abort)->owner = owner;
}

bool spec_explicit_check_operators(uint64_t id, Error **errp)
{
    Speculation *speculation = explicit_find(id, NULL);

    if (speculation && speculation->owner != SPECULATION_OWNER_OPERATOR) {
        error_setg(errp,
                   "Speculation %" PRIu64 " belongs to a %s, and only its "
                   "controller can commit it. Wait for that, or fail it",
                   id, SpeculationOwner_str(speculation->owner));
        return false;
    }
    return true;
}

uint64_t spec_explicit_last_id(void)
{
    return last_id;
}

void spec_explicit_add_rollback_notifier(Notifier *notifier)
{
    notifier_list_add(&rollback_notifiers, notifier);
}

bool spec_explicit_check_decided(const char *action, Error **errp)
{
    Speculation *speculation;

    QTAILQ_FOREACH(speculation, &stack, next) {
        if (!speculation->is_decided) {
            error_setg(errp,
                       "Cannot %s while speculation %" PRIu64 " is open. "
                       "Commit or fail it first",
                       action, speculation->id);
            return false;
        }
    }
    return true;
}

bool speculation_check_idle(const char *action, Error **errp)
{
    return spec_verify_check_off(action, errp) &&
           spec_explicit_check_decided(action, errp);
}

SpeculationOpenInfoList *spec_explicit_list(void)
{
    int64_t now_ms = spec_now_ms();
    SpeculationOpenInfoList *list = NULL, **tail = &list;
    Speculation *speculation;

    QTAILQ_FOREACH(speculation, &stack, next) {
        SpeculationOpenInfo *open;

        if (speculation->is_decided) {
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

void spec_explicit_query(SpeculationInfo *info)
{
    info->open = spec_explicit_list();
    info->pause = g_memdup2(&pause_timing, sizeof(pause_timing));
    info->rollback = g_memdup2(&rollback_timing, sizeof(rollback_timing));
    info->resets = resets;
    info->stopped_ns = spec_pause_total_ns();
}

void spec_explicit_init(void)
{
    static const SpecSource source = {
        .current = explicit_current,
        .hurry = spec_verify_hurry,
    };

    spec_source_register(MARK_EXPLICIT, &source);
}
