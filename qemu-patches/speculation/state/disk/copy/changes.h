/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The blocks in which these disks may differ from those on another host.  Each
 * write adds its own, unless it is queued for that host.  Main loop, unless
 * noted.
 */
#ifndef SPECULATION_STATE_DISK_COPY_CHANGES_H
#define SPECULATION_STATE_DISK_COPY_CHANGES_H

#include "speculation/core/journal/disk-queue.h"
#include "speculation/state/disk/copy/block-set.h"

/* Begins with none, for an array of BlockBackend. */
void changes_start(GPtrArray *backends);

/* For when the disks may change unseen. */
void changes_stop(void);

bool changes_are_tracked(GPtrArray *backends);

/* Any thread.  The number of @blk, or -1 unless it is tracked. */
int changes_find_disk(BlockBackend *blk);

/* Any thread.  These do nothing unless changes are tracked. */
void changes_add(BlockRange range);
void changes_add_writes(const GPtrArray *writes);

/* The rest needs changes to be tracked. */

void changes_add_all(void);
void changes_resize(uint32_t disk, uint64_t size);
uint64_t changes_bytes(void);

/* Leaves none. */
BlockSet *changes_take(void);
void changes_give_back(BlockSet *set);

void changes_encode(GByteArray *bytes);
bool changes_decode(ByteReader *reader);

/* While there is a @queue, writes go there.  Set one in a drained pause. */
void changes_set_queue(DiskQueue *queue);

/* Any thread. */
bool changes_are_queued(void);

/* Any thread.  Queues @write, or adds it if there is no queue. */
void changes_queue(const JournalRequest *write);

#endif
