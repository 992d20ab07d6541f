/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Monitor commands that read images behind the filter's back, or change the
 * graph below it.  Each suspends the journal first, or is refused.
 */
#ifndef SPECULATION_STATE_DISK_COMMANDS_H
#define SPECULATION_STATE_DISK_COMMANDS_H

/* Guards the QMP commands.  HMP has a hook: spec_disk_allow_hmp(). */
void commands_init(void);

/* Whether one of them is running, as a coroutine that has yielded. */
bool commands_are_running(void);

#endif
