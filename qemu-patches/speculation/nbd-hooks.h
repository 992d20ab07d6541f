/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The writes that an NBD server may still lose, for block/nbd.c.  Any thread.
 */
#ifndef SPECULATION_NBD_HOOKS_H
#define SPECULATION_NBD_HOOKS_H

#include "block/nbd.h"
#include "qemu/iov.h"

typedef struct NBDUnflushed NBDUnflushed;
typedef struct NBDKeptRequest NBDKeptRequest;

/* In block/nbd.c.  Does nothing unless @bs is an NBD client.  It is idle. */
void nbd_keep_unflushed(BlockDriverState *bs);

NBDUnflushed *nbd_unflushed_new(void);
void nbd_unflushed_free(NBDUnflushed *unflushed);

/* If so, flush before the next write. */
bool nbd_unflushed_is_full(NBDUnflushed *unflushed);

/* Bracket each write, zeroing, trim and flush, with all its retries. */
NBDKeptRequest *nbd_unflushed_begin(NBDUnflushed *unflushed,
                                    const NBDRequest *request,
                                    QEMUIOVector *data);
void nbd_unflushed_end(NBDUnflushed *unflushed, NBDKeptRequest *kept,
                       int result);

/* Sends them again, over a new connection that nothing else uses yet. */
bool coroutine_fn nbd_unflushed_co_resend(NBDUnflushed *unflushed,
                                          BlockDriverState *bs, QIOChannel *ioc,
                                          NBDMode mode);

#endif
