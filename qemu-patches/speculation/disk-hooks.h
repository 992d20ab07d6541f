/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Where QEMU's own files meet the disk path.  All need the BQL and no
 * coroutine, and may be called in a VM without the speculation object.
 */
#ifndef SPECULATION_DISK_HOOKS_H
#define SPECULATION_DISK_HOOKS_H

#include "block/block-common.h"
#include "qemu/iov.h"

/*
 * A device has taken @blk, and has not read from it yet.  Recovers the journal
 * if need be, and refuses an image that is not whole.
 */
bool spec_disk_attached(BlockBackend *blk, Error **errp);

/* A job or an export is about to use @bs.  Refuses one that is not whole. */
bool spec_disk_check_whole(BlockDriverState *bs, Error **errp);

/* The device of @blk is about to let go of it. */
void spec_disk_detaching(BlockBackend *blk);

/*
 * The host is about to read images or to rearrange them.  Drains the journal
 * and takes the filters out, at least until the main loop runs again.
 * @action completes the sentence "Cannot ...".
 */
bool spec_disk_suspend(const char *action, Error **errp);

/* QEMU exits.  libvirt kills it once the monitors close, which comes next. */
void speculation_disks_closed(void);

/* An internal snapshot is about to be loaded. */
void spec_disk_before_revert(void);

/* In any thread, before each write or discard of a device.  0 or -errno. */
int coroutine_fn spec_disk_co_before_write(BlockBackend *blk, int64_t offset,
                                           int64_t bytes, bool has_data);

/*
 * In any thread, with the graph lock.  As bdrv_co_pwritev_part() and
 * bdrv_co_pdiscard() on the @root of @blk, but a standby gets to know.
 */
int coroutine_fn spec_disk_co_pwritev(BlockBackend *blk, BdrvChild *root,
                                      int64_t offset, int64_t bytes,
                                      QEMUIOVector *qiov, size_t qiov_offset,
                                      int flags);
int coroutine_fn spec_disk_co_pdiscard(BlockBackend *blk, BdrvChild *root,
                                       int64_t offset, int64_t bytes);

/* The node below @bs if that is our filter, or else @bs. */
BlockDriverState *spec_disk_image_of(BlockDriverState *bs);

/*
 * In block/file-posix.c; any context.  Lets flushes of @bs succeed again after
 * one has failed.  The caller repeats every write since the last good one.
 */
void raw_forget_flush_error(BlockDriverState *bs);

/* There too.  Whether flushes of @bs fail because an earlier one has. */
bool raw_has_flush_error(BlockDriverState *bs);

#endif
