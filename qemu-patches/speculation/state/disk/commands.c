/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The lists of commands that need whole images, and their guards. */
#include "qemu/osdep.h"

#include "monitor/monitor-internal.h"
#include "qapi/error.h"
#include "qemu/coroutine.h"
#include "qemu/main-loop.h"
#include "speculation/disk-hooks.h"
#include "speculation/state/disk/commands.h"

/* Migration, savevm and loadvm come through spec_disk_prepare_migration(). */
/* clang-format off */
#define QMP_COMMANDS(X) \
    X(commit, "block-commit") \
    X(bitmap_add, "block-dirty-bitmap-add") \
    X(bitmap_clear, "block-dirty-bitmap-clear") \
    X(bitmap_disable, "block-dirty-bitmap-disable") \
    X(bitmap_enable, "block-dirty-bitmap-enable") \
    X(bitmap_merge, "block-dirty-bitmap-merge") \
    X(bitmap_remove, "block-dirty-bitmap-remove") \
    X(export_add, "block-export-add") \
    X(stream, "block-stream") \
    X(resize, "block_resize") \
    X(backup, "blockdev-backup") \
    X(change_medium, "blockdev-change-medium") \
    X(close_tray, "blockdev-close-tray") \
    X(insert_medium, "blockdev-insert-medium") \
    X(mirror, "blockdev-mirror") \
    X(open_tray, "blockdev-open-tray") \
    X(remove_medium, "blockdev-remove-medium") \
    X(reopen, "blockdev-reopen") \
    X(set_active, "blockdev-set-active") \
    X(snapshot, "blockdev-snapshot") \
    X(internal_delete, "blockdev-snapshot-delete-internal-sync") \
    X(internal_snapshot, "blockdev-snapshot-internal-sync") \
    X(snapshot_sync, "blockdev-snapshot-sync") \
    X(change_backing, "change-backing-file") \
    X(drive_backup, "drive-backup") \
    X(drive_mirror, "drive-mirror") \
    X(eject, "eject") \
    X(nbd_add, "nbd-server-add") \
    X(transaction, "transaction") \
    X(amend, "x-blockdev-amend") \
    X(change_child, "x-blockdev-change") \
    X(set_iothread, "x-blockdev-set-iothread")

static const char *const hmp_commands[] = {
    "block_resize", "block_stream", "change", "commit", "drive_backup",
    "drive_del", "drive_mirror", "eject", "nbd_server_add", "nbd_server_start",
    "snapshot_blkdev", "snapshot_blkdev_internal",
    "snapshot_delete_blkdev_internal", NULL
};
/* clang-format on */

typedef struct Suspension {
    const char *command;
    Error **errp;
    Coroutine *co;
    bool ok;
} Suspension;

static unsigned running;

bool commands_are_running(void)
{
    return running;
}

static void commands_suspend_bh(void *opaque)
{
    Suspension *suspension = opaque;

    suspension->ok = spec_disk_suspend(suspension->command, suspension->errp);
    aio_co_wake(suspension->co);
}

static bool coroutine_mixed_fn commands_suspend(const char *command,
                                                Error **errp)
{
    Suspension suspension = { command, errp };

    if (!qemu_in_coroutine()) {
        return spec_disk_suspend(command, errp);
    }
    suspension.co = qemu_coroutine_self();
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), commands_suspend_bh,
                            &suspension);
    qemu_coroutine_yield();
    return suspension.ok;
}

static void coroutine_mixed_fn commands_guard(const char *name,
                                              QmpCommandFunc *handler,
                                              QDict *args, QObject **ret,
                                              Error **errp)
{
    running++;
    if (commands_suspend(name, errp)) {
        handler(args, ret, errp);
    }
    running--;
}

/* A handler is not told which command it serves, so each needs its own. */
#define DEFINE_GUARD(id, name)                                       \
    static QmpCommandFunc *handler_##id;                             \
    static void guard_##id(QDict *args, QObject **ret, Error **errp) \
    {                                                                \
        commands_guard(name, handler_##id, args, ret, errp);         \
    }
QMP_COMMANDS(DEFINE_GUARD)

/* Returns the handler that it has replaced. */
static QmpCommandFunc *commands_replace(const char *name, QmpCommandFunc *guard)
{
    QmpCommand *command = (QmpCommand *)qmp_find_command(&qmp_commands, name);
    QmpCommandFunc *handler;

    /* A new QEMU has renamed it: look through its block commands again. */
    assert(command);
    handler = command->fn;
    command->fn = guard;
    return handler;
}

void commands_init(void)
{
#define INSTALL_GUARD(id, name) \
    handler_##id = commands_replace(name, guard_##id);
    QMP_COMMANDS(INSTALL_GUARD)
}

bool spec_disk_allow_hmp(Monitor *mon, const char *command)
{
    Error *error = NULL;

    if (!g_strv_contains(hmp_commands, command) ||
        spec_disk_suspend(command, &error)) {
        return true;
    }
    /* Not hmp_handle_error(): @mon is not the current monitor yet. */
    monitor_printf(mon, "Error: %s\n", error_get_pretty(error));
    error_free(error);
    return false;
}
