/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What has to happen before a monitor command runs. */
#include "qemu/osdep.h"

#include "qemu/coroutine.h"
#include "qemu/main-loop.h"
#include "speculation/base/config.h"
#include "speculation/gate/output.h"
#include "speculation/monitor-hooks.h"
#include "speculation/state/disk/commands.h"

/* Queries only report, and our own commands check for themselves. */
static bool command_needs_nothing(const char *name)
{
    return g_str_has_prefix(name, "speculation-") ||
           g_str_has_prefix(name, "query-") ||
           g_str_has_prefix(name, "x-query-");
}

/* A command may take away a link or chardev that is still owed output. */
static void command_await_output(void)
{
    if (bql_locked() && !qemu_in_coroutine()) {
        spec_output_finish_release();
    }
}

void coroutine_mixed_fn speculation_run_qmp(const QmpCommand *command,
                                            QDict *args, QObject **ret,
                                            Error **errp)
{
    if (!spec_config || command_needs_nothing(command->name)) {
        command->fn(args, ret, errp);
        return;
    }
    command_await_output();
    spec_disk_run_qmp(command, args, ret, errp);
}

bool speculation_allow_hmp(Monitor *mon, const HMPCommand *command)
{
    command_await_output();
    return spec_disk_allow_hmp(mon, command);
}
