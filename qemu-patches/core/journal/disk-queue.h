/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The changes that a standby's disks still need: the guest's writes since the
 * queue began, and a copy of the images.  Thread-safe.
 *
 * The copy may read an image at any time, with any of the queued writes in it
 * or not, but none that can still be aborted.  It leaves ahead of the writes
 * that are queued, and without the bytes that those before them have covered.
 * So it never undoes a write, and has to wait for none.
 */
#ifndef SPECULATION_CORE_JOURNAL_DISK_QUEUE_H
#define SPECULATION_CORE_JOURNAL_DISK_QUEUE_H

#include "speculation/core/journal/disk-write.h"

/* Copies the data of @request, if it has any. */
DiskWrite *disk_write_new(const JournalRequest *request);

typedef struct DiskQueue DiskQueue;

DiskQueue *disk_queue_new(uint32_t disks);
void disk_queue_free(DiskQueue *queue);

/* Takes ownership of a write of the guest. */
void disk_queue_push(DiskQueue *queue, DiskWrite *write);

/* Brackets a copy.  Meanwhile, the queue remembers where writes have gone. */
void disk_queue_set_copying(DiskQueue *queue, bool copying);

/* Adds a part of a disk's copy, from past the last one of that disk. */
void disk_queue_add_copy(DiskQueue *queue, const JournalRequest *part);

/* Names the point after the last write, for the three functions below. */
uint64_t disk_queue_end(DiskQueue *queue);

/* Drops the writes after @end. */
void disk_queue_truncate(DiskQueue *queue, uint64_t end);

/* The memory that disk_queue_take() would return. */
uint64_t disk_queue_bytes(DiskQueue *queue, uint64_t end);

/* The copy so far and the writes before @end, in an array that owns them. */
GPtrArray *disk_queue_take(DiskQueue *queue, uint64_t end);

#endif
