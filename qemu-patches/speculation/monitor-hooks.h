/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Every monitor command passes through one of these. */
#ifndef SPECULATION_MONITOR_HOOKS_H
#define SPECULATION_MONITOR_HOOKS_H

struct HMPCommand;
struct QmpCommand;

/* Calls the handler of @command, or refuses with @errp. */
void coroutine_mixed_fn speculation_run_qmp(const struct QmpCommand *command,
                                            QDict *args, QObject **ret,
                                            Error **errp);

/* Whether @command may run.  If not, prints the reason. */
bool speculation_allow_hmp(Monitor *mon, const struct HMPCommand *command);

#endif
