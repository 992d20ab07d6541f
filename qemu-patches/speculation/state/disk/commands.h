/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Unless a monitor command is known to be harmless, these suspend the journal
 * first, or refuse it.  Otherwise they are as the hooks of monitor-hooks.h.
 */
#ifndef SPECULATION_STATE_DISK_COMMANDS_H
#define SPECULATION_STATE_DISK_COMMANDS_H

#include "monitor/monitor-internal.h"

void coroutine_mixed_fn spec_disk_run_qmp(const QmpCommand *command,
                                          QDict *args, QObject **ret,
                                          Error **errp);

bool spec_disk_allow_hmp(Monitor *mon, const HMPCommand *command);

#endif
