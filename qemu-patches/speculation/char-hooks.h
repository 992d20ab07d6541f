/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * For character devices that can make the guest wait.  They do so where a rule
 * blocks them, and at a full gate that needs the vCPUs to empty.  Call with the
 * BQL.
 */
#ifndef SPECULATION_CHAR_HOOKS_H
#define SPECULATION_CHAR_HOOKS_H

#include "chardev/char-fe.h"

/* Whether the device should keep its output, as for a busy backend. */
bool speculation_pushes_back(CharBackend *be);

/* As qemu_chr_fe_add_watch(): calls @func when it no longer should. */
guint speculation_watch_room(CharBackend *be, FEWatchFunc func, void *opaque);

#endif
