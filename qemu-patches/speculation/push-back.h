/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * For character devices that can make the guest wait.  While the guest has an
 * xsync mount, a full gate cannot stop the vCPUs, as it needs their work to
 * empty.  Call with the BQL.
 */
#ifndef SPECULATION_PUSH_BACK_H
#define SPECULATION_PUSH_BACK_H

#include "chardev/char-fe.h"

/* Whether the device should keep its output, as for a busy backend. */
bool speculation_pushes_back(void);

/* As qemu_chr_fe_add_watch(): calls @func when it no longer should. */
guint speculation_watch_room(FEWatchFunc func, void *opaque);

#endif
