/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Refuses what cannot be gated or rolled back.  hooks.h has the rest. */
#ifndef SPECULATION_ADMIT_H
#define SPECULATION_ADMIT_H

/* Checks the options that take effect after the object is created. */
bool spec_admit_command_line(Error **errp);

/* Checks the finished machine. */
bool spec_admit_machine(Error **errp);

#endif
