/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Decides when the journal is in use, and for which disks.
 *
 * Whatever needs whole images or another set of disks ends the session: the
 * journal is drained, and the filters and markers go.  The VM is then an
 * ordinary one with honest flushes, on which all of QEMU's block operations
 * work unchanged.  When nothing is in the way any more, a new session starts
 * with the disks as they are by then.
 */
#include "qemu/osdep.h"

#include "block/block-io.h"
#include "block/block_int.h"
#include "migration/misc.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-block-export.h"
#include "qapi/qapi-commands-speculation-disk.h"
#include "qemu/error-report.h"
#include "qemu/job.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/disk-hooks.h"
#include "speculation/hooks.h"
#include "speculation/state/disk/copy/changes.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/disk/disks.h"
#include "speculation/state/disk/image/check.h"
#include "speculation/state/disk/session/guard.h"
#include "speculation/state/disk/session/location.h"
#include "speculation/state/disk/marks.h"
#include "speculation/state/disk/session/recovery.h"
#include "speculation/state/disk/session/report.h"
#include "speculation/state/disk/session/session.h"
#include "system/block-backend.h"
#include "system/runstate.h"
#include "system/system.h"

#define MIN_JOURNAL_SIZE (1 * MiB)
#define POLL_MS 100
#define RETRY_MS 500
/* A backup tool goes on to ask qemu-img, which refuses an image with a flag. */
#define AFTER_EXPORT_MS 10000

static bool recovered;      /* at start-up */
static bool started;        /* from the end of start-up until shutdown */
static bool disk_unplugged; /* and still in the session */
static bool disabled;       /* by speculation-disable, for good */

static NotifierList disable_notifiers;

static unsigned commands_running; /* that need whole images */

static uint64_t generation;
static int64_t unflagged_until_ms; /* unless a speculation needs the journal */

static GPtrArray *held; /* the disks, during replication */
static bool held_by_standby;

/* Runs in the main loop proper, so never in the middle of a command. */
static QEMUTimer resume_timer;

static void disk_resume_in(int64_t ms)
{
    timer_mod(&resume_timer, spec_now_ms() + ms);
}

static bool disk_is_writable(BlockBackend *blk)
{
    return blk_get_attached_dev(blk) && blk_bs(blk) &&
           !bdrv_is_read_only(blk_bs(blk));
}

static int disk_compare(const void *a, const void *b)
{
    g_autofree char *left = blk_get_attached_dev_id(*(BlockBackend **)a);
    g_autofree char *right = blk_get_attached_dev_id(*(BlockBackend **)b);

    return strverscmp(left, right);
}

GPtrArray *disks_list(void)
{
    GPtrArray *backends;
    BlockBackend *blk = NULL;

    if (held) {
        return g_ptr_array_ref(held);
    }
    backends = g_ptr_array_new();
    while ((blk = blk_all_next(blk))) {
        if (disk_is_writable(blk)) {
            g_ptr_array_add(backends, blk);
        }
    }
    /* By device, so that a standby has them in the same order. */
    g_ptr_array_sort(backends, disk_compare);
    return backends;
}

static bool disk_recover(Error **errp)
{
    const char *path = location_choose();

    return !path || recovery_run(path, errp);
}

/* Every image on the command line is open before the first device is. */
static bool disk_recover_at_start(Error **errp)
{
    if (recovered) {
        return true;
    }
    recovered = true;
    if (spec_config->journal_size != SPEC_DEFAULT_SIZE &&
        (spec_config->journal_size < MIN_JOURNAL_SIZE ||
         spec_config->journal_size > JOURNAL_MAX_CAPACITY)) {
        error_setg(errp, "journal-size must be from 1M to 16T");
        return false;
    }
    return disk_recover(errp);
}

static bool disk_is_exported(void)
{
    g_autoptr(BlockExportInfoList) exports = qmp_query_block_exports(NULL);

    return exports;
}

/* What keeps the journal suspended, or NULL. */
static const char *disk_find_obstacle(GPtrArray *backends, bool standby)
{
    if (migration_is_running() ||
        (runstate_check(RUN_STATE_INMIGRATE) && !standby)) {
        return "a migration is under way";
    }
    if (disk_is_exported()) {
        return "a disk is exported";
    }
    if (commands_running) {
        return "a block command is running";
    }
    WITH_JOB_LOCK_GUARD()
    {
        for (Job *job = job_next_locked(NULL); job;
             job = job_next_locked(job)) {
            if (job->status != JOB_STATUS_CONCLUDED &&
                job->status != JOB_STATUS_NULL) {
                return "a block job is running";
            }
        }
    }
    for (unsigned i = 0; i < backends->len; i++) {
        if (bdrv_is_inactive(blk_bs(backends->pdata[i]))) {
            return "a disk is inactive";
        }
    }
    return NULL;
}

static bool disk_open_session(GPtrArray *backends, Error **errp)
{
    for (unsigned i = 0; i < backends->len; i++) {
        if (!spec_disk_check_whole(blk_bs(backends->pdata[i]), errp)) {
            return false;
        }
    }
    return session_open(location_path(), backends, errp);
}

/*
 * Starts a session if one is needed.  If something is in the way, that is no
 * error: @obstacle names it, and the timer tries again.
 */
static bool disk_resume(bool standby, const char **obstacle, Error **errp)
{
    g_autoptr(GPtrArray) backends = NULL;

    *obstacle = NULL;
    if (session_journal() || !started || disabled) {
        return true;
    }
    backends = disks_list();
    if (!backends->len) {
        report_storage_error(NULL);
        return true;
    }
    if (!location_check_disks(backends, errp)) {
        return false;
    }
    *obstacle = disk_find_obstacle(backends, standby);
    if (*obstacle) {
        disk_resume_in(POLL_MS);
        return true;
    }
    return disk_open_session(backends, errp);
}

/* For when there is nobody to return an error to. */
static void disk_resume_or_wait(void)
{
    Error *error = NULL;
    const char *obstacle;
    SpeculationStorageError *report;

    if (disk_resume(false, &obstacle, &error)) {
        return;
    }
    report = g_new(SpeculationStorageError, 1);
    *report = (SpeculationStorageError){
        .file = g_strdup(location_path() ?: "journal"),
        .operation = SPECULATION_STORAGE_OPERATION_OPEN,
        .reason = g_strdup(error_get_pretty(error)),
        .recoverable = true,
    };
    report_storage_error(report);
    error_free(error);
    disk_resume_in(RETRY_MS);
}

/* Lets go of an unplugged disk, as soon as the journal can be drained. */
static void disk_release_unplugged(void)
{
    Journal *journal = session_journal();

    if (journal &&
        (disk_marks_is_speculating() || held ||
         journal_status(journal).fault.error || !session_close(NULL))) {
        disk_resume_in(POLL_MS);
        return;
    }
    disk_unplugged = false;
    disk_resume_in(0);
}

static void disk_timer(void *opaque)
{
    if (disk_unplugged) {
        disk_release_unplugged();
    }
    if (spec_config->xsync && disk_is_exported()) {
        unflagged_until_ms = spec_now_ms() + AFTER_EXPORT_MS;
    }
    if (spec_now_ms() < unflagged_until_ms && !session_journal()) {
        disk_resume_in(POLL_MS);
    } else {
        disk_resume_or_wait();
    }
}

static void disk_vm_state_changed(void *opaque, bool running, RunState state)
{
    /* Stock QEMU leaves a paused VM's images whole, and backups count on it. */
    bool paused = state == RUN_STATE_PAUSED;

    if (running || paused) {
        session_write_through(SPECULATION_WRITE_THROUGH_PAUSED, paused);
    }
    if (qemu_in_coroutine()) {
        return;
    }
    if (paused) {
        session_await_images();
    } else if (running) {
        /* After an incoming migration, this checks the markers. */
        disk_resume_or_wait();
    }
}

static void disk_machine_done(Notifier *notifier, void *unused)
{
    const char *obstacle;

    disk_recover_at_start(&error_fatal);
    started = true;
    disk_resume(false, &obstacle, &error_fatal);
    /* Refuse now: once a migration has arrived, the VM could only wait. */
    if (obstacle && location_path()) {
        g_autoptr(GPtrArray) backends = disks_list();

        location_check_access(&error_fatal);
        session_check(location_path(), backends, &error_fatal);
    }
}

/* Hooks */

static bool disk_suspend(const char *action, bool may_change, Error **errp)
{
    if (!speculation_check_idle(action, errp)) {
        return false;
    }
    /* One that is decided may stay open until it has passed. */
    if (disk_marks_is_speculating()) {
        error_setg(errp, "Cannot %s while a speculation is open. Try again",
                   action);
        return false;
    }
    if (held && (may_change || held_by_standby)) {
        error_setg(errp, "Cannot %s during replication. %s", action,
                   held_by_standby ? "Do it on the primary" : "End that first");
        return false;
    }
    if (!session_close(errp)) {
        error_prepend(errp, "Cannot %s: that needs whole images, and ", action);
        return false;
    }
    if (may_change) {
        changes_stop();
    }
    generation++;
    disk_resume_in(0);
    return true;
}

bool spec_disk_suspend(const char *action, Error **errp)
{
    return !spec_config || disk_suspend(action, true, errp);
}

bool spec_disk_suspend_unchanged(const char *action, Error **errp)
{
    return disk_suspend(action, false, errp);
}

uint64_t spec_disk_generation(void)
{
    return generation;
}

void spec_disk_command_begin(void)
{
    commands_running++;
}

void spec_disk_command_end(void)
{
    commands_running--;
    generation++;
}

static bool disk_hotplug(Error **errp)
{
    const char *obstacle;

    if (!spec_disk_suspend("add a disk", errp)) {
        return false;
    }
    return disk_recover(errp) && disk_resume(false, &obstacle, errp);
}

bool spec_disk_attached(BlockBackend *blk, Error **errp)
{
    if (!blk_bs(blk)) {
        return true;
    }
    if (spec_config) {
        if (!disk_recover_at_start(errp) ||
            (started && disk_is_writable(blk) && !disk_hotplug(errp))) {
            return false;
        }
    }
    return spec_disk_check_whole(blk_bs(blk), errp);
}

bool spec_disk_check_whole(BlockDriverState *bs, Error **errp)
{
    return image_check_markers(bs, session_name(), errp);
}

void spec_disk_detaching(BlockBackend *blk)
{
    if (spec_config) {
        spec_disk_guard->detach(blk);
    }
    if (!held && changes_find_disk(blk) >= 0) {
        changes_stop();
    }
    if (session_has_backend(blk)) {
        disk_unplugged = true;
        disk_release_unplugged();
    }
}

void spec_disk_add_disable_notifier(Notifier *notifier)
{
    notifier_list_add(&disable_notifiers, notifier);
}

void qmp_speculation_disable(Error **errp)
{
    ERRP_GUARD();

    if (spec_qmp_check_object(errp) &&
        speculation_check_fixed("disable speculation", errp) &&
        spec_disk_suspend("disable speculation", errp)) {
        notifier_list_notify(&disable_notifiers, errp);
        disabled = !*errp;
    }
}

static bool disk_is_disabled(void *opaque)
{
    return disabled;
}

static int disk_load_disabled(void *opaque, int version_id)
{
    disabled = true;
    return 0;
}

/* A saved VM comes back on its old command line, and must not journal again. */
static const VMStateDescription vmstate_disabled = {
    .name = "speculation/disabled",
    .version_id = 1,
    .needed = disk_is_disabled,
    .post_load = disk_load_disabled,
    .fields = (const VMStateField[]){ VMSTATE_END_OF_LIST() },
};

void spec_disk_init(void)
{
    static Notifier machine_done = { .notify = disk_machine_done };

    spec_timer_init(&resume_timer, SCALE_MS, disk_timer, NULL);
    disk_marks_init();
    vmstate_register(NULL, 0, &vmstate_disabled, NULL);
    qemu_add_machine_init_done_notifier(&machine_done);
    qemu_add_vm_change_state_handler(disk_vm_state_changed, NULL);
}

static bool disk_try_session(bool standby, const char **obstacle, Error **errp)
{
    if (disabled) {
        error_setg(errp, "Speculation has been disabled until QEMU exits. "
                         "Enable it, then shut the VM down and start it");
        return false;
    }
    return disk_resume(standby, obstacle, errp);
}

/* Fails unless all disks are in a session, so that they can be @purpose. */
static bool disk_require_session(bool standby, const char *purpose,
                                 Error **errp)
{
    const char *obstacle;

    if (!disk_try_session(standby, &obstacle, errp)) {
        return false;
    }
    if (obstacle) {
        error_setg(
            errp,
            "the disks cannot be %s while %s. Try again when that has ended",
            purpose, obstacle);
    }
    return !obstacle;
}

/* Nothing tells whether its target, which may take a disk's place, is whole. */
static bool disk_is_mirrored(void)
{
    JOB_LOCK_GUARD();
    for (Job *job = job_next_locked(NULL); job; job = job_next_locked(job)) {
        if (job_type(job) == JOB_TYPE_MIRROR && !job_is_completed_locked(job)) {
            return true;
        }
    }
    return false;
}

bool disks_hold(bool standby, Error **errp)
{
    const char *obstacle;

    if (disk_unplugged) {
        error_setg(errp, "a disk is still being unplugged. Try again");
        return false;
    }
    if (disk_is_mirrored()) {
        error_setg(errp,
                   "a mirror job is running. Try again when it has ended");
        return false;
    }
    if (standby ? !disk_require_session(true, "replicated", errp)
                : !disk_try_session(false, &obstacle, errp)) {
        return false;
    }
    held = held ?: disks_list();
    held_by_standby = standby;
    return true;
}

bool disks_are_held(void)
{
    return held;
}

void disks_release(void)
{
    g_clear_pointer(&held, g_ptr_array_unref);
}

bool spec_disk_can_begin(Error **errp)
{
    return disk_require_session(false, "rolled back", errp);
}

bool spec_disk_prepare_migration(Error **errp)
{
    return spec_disk_suspend("migrate, save or load the VM", errp);
}

void spec_disk_shutdown(void)
{
    Error *error = NULL;

    started = false;
    spec_disk_abort(0);
    if (!session_close(&error)) {
        error_append_hint(&error, "The next start replays it.\n");
        error_report_err(error);
        session_abandon();
        changes_stop();
    }
}

SpeculationJournalInfo *spec_disk_query(void)
{
    g_autoptr(GPtrArray) backends = disks_list();

    return session_journal() || backends->len
               ? session_query(location_path() ?: "")
               : NULL;
}
