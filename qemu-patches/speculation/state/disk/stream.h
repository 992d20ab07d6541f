/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The disk half of replication.  Main loop, outside coroutines, unless noted.
 * Every function works in a VM without writable disks.
 *
 * Meanwhile the set of disks is fixed.  A primary allows the commands that
 * leave their contents as they are, such as backups and snapshots.
 */
#ifndef SPECULATION_STATE_DISK_STREAM_H
#define SPECULATION_STATE_DISK_STREAM_H

#include "speculation/state/disk/copy/pass.h"

/*
 * The writable disks, in an order that is the same for the same devices.
 * DiskWrite.disk is an index into them.
 */
uint32_t spec_disk_stream_count(void);
uint64_t spec_disk_stream_size(uint32_t disk);
/* Names the guest's device, not the image.  Free it with g_free(). */
char *spec_disk_stream_name(uint32_t disk);

/*
 * The primary's side, for a whole session.  @resize has the standby change the
 * size of a disk, and waits for that.
 */
typedef bool SpecDiskResize(uint32_t disk, uint64_t size, Error **errp);

bool spec_disk_stream_open(SpecDiskResize *resize, Error **errp);
void spec_disk_stream_close(void);

/* Before a command sets the size of the node @bs, and after it. */
bool spec_disk_stream_prepare_resize(BlockDriverState *bs, uint64_t size,
                                     Error **errp);
void spec_disk_stream_finish_resize(void);

/* Whether the guest would read the same with @overlay on top of @bs. */
bool spec_disk_stream_is_blank_overlay(BlockDriverState *bs,
                                       BlockDriverState *overlay);

/*
 * In a drained pause.  Begins a pass over what copy/changes.h has, once the one
 * before has been taken.  From the @last on, each write of the guest is queued.
 * spec_disk_abort() takes writes out again.
 */
void spec_disk_stream_begin_pass(const PassOptions *options, bool last);

/* The link has ended.  What was not taken counts as changed again. */
void spec_disk_stream_stop(void);

/* About the memory that spec_disk_stream_take() would return. */
uint64_t spec_disk_stream_queued(void);

/*
 * Returns the queued writes, in order, as an array of DiskWrite that owns them:
 * those before the oldest open speculation or, with none open, all.  The guest
 * may be running.  Applied in order, all arrays together give the disks as they
 * were at that speculation's beginning, or at a take in a drained pause.
 */
GPtrArray *spec_disk_stream_take(void);

/*
 * The standby's side.  Makes the disks of a VM in state inmigrate writable for
 * spec_disk_receive().  May be called again.
 */
bool spec_disk_receive_start(Error **errp);

/*
 * Applies an array of DiskWrite whose disks and ranges have been checked, and
 * need not be aligned.  Blocks while storage is slow, and keeps the writes in
 * memory if it fails.  For one thread without the BQL; needs the main context
 * to be polled.  After a crash, the disks hold all of a call with @whole or
 * none of it, if it fits into the journal.
 *
 * With @give_up, a call without @whole stays in the journal, and counts as part
 * of the next one with it.  A crash, an exit or a takeover before that leaves
 * the disks as they were.  If the journal gets no more room, @give_up is called
 * before they change.
 */
bool spec_disk_receive(const GPtrArray *writes, bool whole,
                       void (*give_up)(void), Error **errp);

/* Whether another program has changed an image's file since the last call. */
bool spec_disk_receive_was_touched(void);

/* For the main loop, between those calls.  The first sets @hashes. */
bool spec_disk_receive_compare(ByteReader question, uint64_t seed,
                               GByteArray *hashes, Error **errp);
bool spec_disk_receive_resize(uint32_t disk, uint64_t size, Error **errp);

/*
 * For the same thread, after each spec_disk_receive().  Waits until storage
 * works and, with @durable, until all that was received would survive a power
 * cut. Fails if storage does for @patience_ms; what was received is kept even
 * then.
 */
bool spec_disk_receive_settle(bool durable, int64_t patience_ms, Error **errp);

/*
 * Until the next start, spec_disk_receive() keeps in memory what storage is not
 * ready for.  Call it before joining that thread.  Any thread.
 */
void spec_disk_receive_hurry(void);

/* Syncs what has been received so far, and fails if any storage does. */
bool spec_disk_receive_check(Error **errp);

/* For a takeover: makes what was received durable, and hands the disks over. */
bool spec_disk_receive_finish(Error **errp);

/*
 * For debugging on either side: a hash of the contents of all disks, read now.
 * In a drained pause with no speculation open, or between receives.
 */
bool spec_disk_stream_hash(uint64_t *hash, Error **errp);

#endif
