/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A monitor command might read an image behind the filter's back, or change the
 * nodes below it.  So each needs whole images, unless it is listed here.
 */
#include "qemu/osdep.h"

#include "qapi/error.h"
#include "qemu/coroutine.h"
#include "qemu/main-loop.h"
#include "speculation/disk-hooks.h"
#include "speculation/state/disk/commands.h"
#include "speculation/state/disk/disk.h"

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
/* clang-format on */

typedef struct Suspension {
    const char *command;
    Error **errp;
    Coroutine *co;
    bool ok;
} Suspension;

static bool commands_suspend_now(const char *command, Error **errp)
{
    g_autofree char *action = g_strconcat("run ", command, NULL);

    return spec_disk_suspend(action, errp);
}

static void commands_suspend_bh(void *opaque)
{
    Suspension *suspension = opaque;

    suspension->ok =
        commands_suspend_now(suspension->command, suspension->errp);
    aio_co_wake(suspension->co);
}

static bool coroutine_mixed_fn commands_suspend(const char *command,
                                                Error **errp)
{
    Suspension suspension = { command, errp };

    if (!qemu_in_coroutine()) {
        return commands_suspend_now(command, errp);
    }
    suspension.co = qemu_coroutine_self();
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), commands_suspend_bh,
                            &suspension);
    qemu_coroutine_yield();
    return suspension.ok;
}

void coroutine_mixed_fn spec_disk_run_qmp(const QmpCommand *command,
                                          QDict *args, QObject **ret,
                                          Error **errp)
{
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
    if (commands_suspend(command->name, errp)) {
        command->fn(args, ret, errp);
    }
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

    if (g_strv_contains(harmless_hmp, name) ||
        commands_suspend_now(name, &error)) {
        return true;
    }
    /* Not hmp_handle_error(): @mon is not the current monitor yet. */
    monitor_printf(mon, "Error: %s\n", error_get_pretty(error));
    error_free(error);
    return false;
}
