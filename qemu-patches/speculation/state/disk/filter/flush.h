/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A guest's flush: honest if it may wait, otherwise early and marked. */
#ifndef SPECULATION_STATE_DISK_FILTER_FLUSH_H
#define SPECULATION_STATE_DISK_FILTER_FLUSH_H

#include "speculation/state/disk/image/image-io.h"

int coroutine_fn GRAPH_RDLOCK flush_co_request(BlockDriverState *filter,
                                               ImageIO *io, uint32_t disk);

/* Counts a write as flushed, early, for a device that has no flush. */
void coroutine_fn flush_imply(ImageIO *io);

/* The same for the host's writes, in a pause. */
void flush_unseen(ImageIO *io);

/* The VM has made output, and output has to wait for the disks.  BQL. */
void flush_count_output(void);
void flush_count_held(void);

/* The mark of the latest flush that completed early.  Any thread. */
uint64_t flush_current_mark(void);

#endif
