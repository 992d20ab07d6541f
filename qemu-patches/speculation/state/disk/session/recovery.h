/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Replays the journal that a crash has left.  Main loop, outside coroutines. */
#ifndef SPECULATION_STATE_DISK_SESSION_RECOVERY_H
#define SPECULATION_STATE_DISK_SESSION_RECOVERY_H

/*
 * Finds the disks of the journal at @path among the open block nodes, replays
 * it and removes its markers.  Nothing is written unless every check passes.
 * A journal that does not exist needs no recovery.
 */
bool recovery_run(const char *path, Error **errp);

#endif
