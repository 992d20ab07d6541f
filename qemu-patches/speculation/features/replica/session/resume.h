/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * "cont" for a VM that was started with -S, as libvirt starts all.  A side that
 * may not run stays paused, so its management layer never shows two that do.
 * Main loop only.
 */
#ifndef SPECULATION_FEATURES_REPLICA_SESSION_RESUME_H
#define SPECULATION_FEATURES_REPLICA_SESSION_RESUME_H

void resume_init(void);

/* Whether the VM is still as -S left it, and no primary. */
bool resume_is_unused(void);

/* Such a VM now waits as with -incoming, and refuses "cont". */
void resume_become_standby(void);

/* Carries out a "cont" that has had to wait. */
void resume_confirmed(Error **errp);

#endif
