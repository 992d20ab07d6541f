/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A monitor command might read an image behind the filter's back, or change the
 * nodes below it.  So each needs whole images, unless it is listed here.  It
 * may also change a disk behind the standby's back, unless it is known not to.
 */
#include "qemu/osdep.h"

#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/coroutine.h"
#include "qemu/main-loop.h"
#include "qobject/qbool.h"
#include "qobject/qdict.h"
#include "qobject/qlist.h"
#include "qobject/qnum.h"
#include "speculation/disk-hooks.h"
#include "speculation/hooks.h"
#include "speculation/state/disk/commands.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/disk/disks.h"
#include "speculation/state/disk/stream.h"
#include "system/block-backend.h"

/* clang-format off */
static const char *const harmless_qmp[] = {
    /* These meet a hook further on, which suspends or refuses if need be. */
    "device_add", "device_del", "human-monitor-command", "migrate",
    "migrate-incoming", "qom-set", "snapshot-load", "snapshot-save",
    /* These read no disk of the guest, and leave its nodes in place. */
    "block-export-del", "block-job-cancel", "block-job-change",
    "block-job-complete", "block-job-dismiss", "block-job-finalize",
    "block-job-pause", "block-job-resume", "block-job-set-speed",
    "block-latency-histogram-set", "block-set-write-threshold",
    "block_set_io_throttle", "blockdev-add", "blockdev-create", "blockdev-del",
    "cont", "job-cancel", "job-complete", "job-dismiss", "job-finalize",
    "job-pause", "job-resume", "migrate-continue", "migrate-pause",
    "migrate-recover", "migrate-set-capabilities", "migrate-set-parameters",
    "migrate-start-postcopy", "migrate_cancel", "nbd-server-remove",
    "nbd-server-start", "nbd-server-stop", "quit", "snapshot-delete", "stop",
    "x-debug-block-dirty-bitmap-sha256", "x-debug-query-block-graph",
    "xen-save-devices-state", "yank",
    /* These have nothing to do with disks. */
    "add-fd", "add_client", "announce-self", "balloon", "calc-dirty-rate",
    "cancel-vcpu-dirty-limit", "change-vnc-password", "chardev-add",
    "chardev-change", "chardev-remove", "chardev-send-break",
    "client_migrate_info", "closefd", "device-list-properties",
    "device-sync-config", "display-reload", "display-update",
    "dump-guest-memory", "expire_password", "getfd", "inject-nmi",
    "input-send-event", "memsave", "netdev_add", "netdev_del", "object-add",
    "object-del", "pmemsave", "qmp_capabilities", "qom-get", "qom-list",
    "qom-list-properties", "qom-list-types", "remove-fd", "ringbuf-read",
    "ringbuf-write", "rtc-reset-reinjection", "screendump", "send-key",
    "set-action", "set-numa-node", "set-vcpu-dirty-limit", "set_link",
    "set_password", "system_powerdown", "system_reset", "system_wakeup",
    "trace-event-get-state", "trace-event-set-state", "watchdog-set-action",
    "x-exit-preconfig",
    NULL
};

static const char *const harmless_hmp[] = {
    /* These meet a hook further on, which suspends or refuses if need be. */
    "device_add", "device_del", "loadvm", "migrate", "migrate_incoming",
    "qom-set", "savevm",
    /* Given a drive or a device, this goes through the filter. */
    "qemu-io",
    /* These read no disk of the guest, and leave its nodes in place. */
    "block_job_cancel", "block_job_complete", "block_job_pause",
    "block_job_resume", "block_job_set_speed", "block_set_io_throttle",
    "cont|c", "delvm", "drive_add", "info", "migrate_cancel",
    "migrate_continue", "migrate_pause", "migrate_recover",
    "migrate_set_capability", "migrate_set_parameter", "migrate_start_postcopy",
    "nbd_server_remove", "nbd_server_stop", "quit|q", "stop|s",
    /* These have nothing to do with disks. */
    "announce_self", "balloon", "boot_set", "calc_dirty_rate",
    "cancel_vcpu_dirty_limit", "chardev-add", "chardev-change",
    "chardev-remove", "chardev-send-break", "client_migrate_info", "closefd",
    "cpu", "dump-guest-memory", "exit_preconfig", "expire_password",
    "gdbserver", "getfd", "gpa2hpa", "gpa2hva", "gva2gpa", "help|?",
    "hostfwd_add", "hostfwd_remove", "i", "log", "logfile", "mce", "memsave",
    "mouse_button", "mouse_move", "mouse_set", "netdev_add", "netdev_del",
    "nmi", "o", "object_add", "object_del", "one-insn-per-tb",
    "pcie_aer_inject_error", "pmemsave", "print|p", "qom-get", "qom-list",
    "ringbuf_read", "ringbuf_write", "screendump", "sendkey", "set_link",
    "set_password", "set_vcpu_dirty_limit", "stopcapture", "sum",
    "sync-profile", "system_powerdown", "system_reset", "system_wakeup",
    "trace-event", "watchdog_action", "wavcapture", "x", "xp",
    NULL
};

/* These need whole images, and leave what the guest reads as it is. */
static const char *const preserving_qmp[] = {
    "block-commit", "block-dirty-bitmap-add", "block-dirty-bitmap-clear",
    "block-dirty-bitmap-disable", "block-dirty-bitmap-enable",
    "block-dirty-bitmap-merge", "block-dirty-bitmap-remove", "block-export-add",
    "block-stream", "blockdev-backup", "blockdev-mirror", "blockdev-reopen",
    "blockdev-snapshot", "blockdev-snapshot-delete-internal-sync",
    "blockdev-snapshot-internal-sync", "blockdev-snapshot-sync",
    "change-backing-file", "drive-backup", "drive-mirror", "nbd-server-add",
    "transaction",
    NULL
};

static const char *const medium_qmp[] = {
    "blockdev-change-medium", "blockdev-close-tray", "blockdev-insert-medium",
    "blockdev-open-tray", "blockdev-remove-medium", "eject",
    NULL
};
/* clang-format on */

/* A command, whose arguments nobody has checked yet.  HMP's are not given. */
typedef struct Call {
    const char *command;
    const QDict *args;
    Error **errp;
    Coroutine *co;
    void (*step)(struct Call *call);
    bool ok;
} Call;

static bool call_has(const Call *call, const char *name, const char *value)
{
    return !g_strcmp0(qdict_get_try_str(call->args, name), value);
}

static BlockDriverState *call_find_node(const Call *call, const char *argument)
{
    const char *name = qdict_get_try_str(call->args, argument);

    return name ? bdrv_lookup_bs(name, name, NULL) : NULL;
}

/* For a command, or an action of a transaction. */
static bool call_preserves_disks(const Call *call)
{
    QBool *writable = qobject_to(QBool, qdict_get(call->args, "writable"));
    QList *actions = qobject_to(QList, qdict_get(call->args, "actions"));
    BlockDriverState *bs, *overlay;

    for (const QListEntry *entry = actions ? qlist_first(actions) : NULL; entry;
         entry = qlist_next(entry)) {
        QDict *action = qobject_to(QDict, entry->value);
        Call part = { action ? qdict_get_try_str(action, "type") : NULL,
                      action ? qdict_get_qdict(action, "data") : NULL };

        if (part.command && part.args && !call_preserves_disks(&part)) {
            return false;
        }
    }
    if (g_str_equal(call->command, "blockdev-snapshot")) {
        bs = call_find_node(call, "node");
        overlay = call_find_node(call, "overlay");
        return !bs || !overlay ||
               spec_disk_stream_is_blank_overlay(bs, overlay);
    }
    if (g_str_equal(call->command, "blockdev-snapshot-sync")) {
        return !call_has(call, "mode", "existing");
    }
    /* A mirror of nothing but new writes may take the disk's place. */
    return g_strv_contains(preserving_qmp, call->command) &&
           !(writable && qbool_get_bool(writable)) &&
           !(g_str_has_suffix(call->command, "-mirror") &&
             call_has(call, "sync", "none"));
}

/* Whether it concerns a CD drive, and leaves nothing writable in it. */
static bool call_changes_cd(const Call *call)
{
    const char *id = qdict_get_try_str(call->args, "id");
    const char *name = qdict_get_try_str(call->args, "device");
    const char *node = qdict_get_try_str(call->args, "node-name");
    BlockDriverState *medium = node ? bdrv_find_node(node) : NULL;
    BlockBackend *blk;
    Object *device;

    if (!g_strv_contains(medium_qmp, call->command)) {
        return false;
    }
    blk = id ? blk_by_qdev_id(id, NULL) : name ? blk_by_name(name) : NULL;
    device = blk ? OBJECT(blk_get_attached_dev(blk)) : NULL;
    return (object_dynamic_cast(device, "ide-cd") ||
            object_dynamic_cast(device, "scsi-cd")) &&
           !blk_supports_write_perm(blk) &&
           (!medium || bdrv_is_read_only(medium)) &&
           !call_has(call, "read-only-mode", "read-write");
}

static bool call_prepare_resize(const Call *call, const char *action)
{
    QNum *number = qobject_to(QNum, qdict_get(call->args, "size"));
    BlockDriverState *bs;
    int64_t size;

    if (!number || !qnum_get_try_int(number, &size) || size < 0 ||
        size > BDRV_MAX_LENGTH) {
        error_setg(call->errp, "Parameter 'size' must be a number of bytes");
        return false;
    }
    bs = bdrv_lookup_bs(qdict_get_try_str(call->args, "device"),
                        qdict_get_try_str(call->args, "node-name"), call->errp);
    return bs && speculation_check_idle(action, call->errp) &&
           spec_disk_stream_prepare_resize(bs, size, call->errp) &&
           spec_disk_suspend_unchanged(action, call->errp);
}

static void call_prepare(Call *call)
{
    g_autofree char *action = g_strconcat("run ", call->command, NULL);
    bool replicated = call->args && disks_are_held();

    if (replicated && call_changes_cd(call)) {
        call->ok = speculation_check_idle(action, call->errp);
    } else if (replicated && g_str_equal(call->command, "block_resize")) {
        call->ok = call_prepare_resize(call, action);
    } else if (call->args &&
               (call_preserves_disks(call) || call_changes_cd(call))) {
        call->ok = spec_disk_suspend_unchanged(action, call->errp);
    } else {
        call->ok = spec_disk_suspend(action, call->errp);
    }
}

static void call_finish(Call *call)
{
    spec_disk_stream_finish_resize();
}

static void call_step_bh(void *opaque)
{
    Call *call = opaque;

    call->step(call);
    aio_co_wake(call->co);
}

/* Runs @step in the main loop itself. */
static void coroutine_mixed_fn call_step(Call *call, void (*step)(Call *call))
{
    if (!qemu_in_coroutine()) {
        step(call);
        return;
    }
    call->step = step;
    call->co = qemu_coroutine_self();
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), call_step_bh, call);
    qemu_coroutine_yield();
}

void coroutine_mixed_fn spec_disk_run_qmp(const QmpCommand *command,
                                          QDict *args, QObject **ret,
                                          Error **errp)
{
    Call call = { command->name, args, errp };

    if (g_strv_contains(harmless_qmp, command->name)) {
        command->fn(args, ret, errp);
        return;
    }
    if (!bql_locked()) {
        error_setg(errp,
                   "%s may need whole images, so it cannot run out of band. "
                   "Send it with 'execute'",
                   command->name);
        return;
    }
    spec_disk_command_begin();
    call_step(&call, call_prepare);
    if (call.ok) {
        command->fn(args, ret, errp);
    }
    call_step(&call, call_finish);
    spec_disk_command_end();
}

/* A subcommand, such as "info block", goes by the name of its parent. */
static const char *commands_hmp_name(const HMPCommand *command)
{
    for (const HMPCommand *top = hmp_cmds; top->name; top++) {
        for (const HMPCommand *sub = top->sub_table; sub && sub->name; sub++) {
            if (sub == command) {
                return top->name;
            }
        }
    }
    return command->name;
}

bool spec_disk_allow_hmp(Monitor *mon, const HMPCommand *command)
{
    const char *name = commands_hmp_name(command);
    Error *error = NULL;
    Call call = { name, NULL, &error };

    if (g_strv_contains(harmless_hmp, name)) {
        return true;
    }
    call_prepare(&call);
    if (call.ok) {
        return true;
    }
    /* Not hmp_handle_error(): @mon is not the current monitor yet. */
    monitor_printf(mon, "Error: %s\n", error_get_pretty(error));
    error_free(error);
    return false;
}
