/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A queue of disk writes.  A point in it is a count of bytes. */
#include "speculation/core/journal/disk-queue.h"

#include <string.h>

#include "speculation/core/journal/extent-map.h"

typedef struct CopyState {
    uint64_t next;   /* offset */
    ExtentMap *sent; /* what taken writes have covered from there on */
} CopyState;

struct DiskQueue {
    GMutex lock;
    GQueue writes;
    uint64_t start;
    uint64_t end;

    GPtrArray *copy;
    uint64_t copy_bytes;
    CopyState *disks;
    uint32_t count;
};

DiskWrite *disk_write_new(const JournalRequest *request)
{
    size_t data = request->action == JOURNAL_WRITE ? request->length : 0;
    DiskWrite *write = g_malloc(sizeof(*write) + data);

    g_assert(data <= DISK_WRITE_MAX_DATA);
    write->disk = request->disk;
    write->action = request->action;
    write->offset = request->offset;
    write->length = request->length;
    if (data) {
        memcpy(write->data, request->data, data);
    }
    return write;
}

static uint64_t disk_write_bytes(const DiskWrite *write)
{
    return sizeof(*write) +
           (write->action == JOURNAL_WRITE ? write->length : 0);
}

DiskQueue *disk_queue_new(uint32_t disks)
{
    DiskQueue *queue = g_new0(DiskQueue, 1);

    g_mutex_init(&queue->lock);
    queue->copy = g_ptr_array_new_with_free_func(g_free);
    queue->count = disks;
    queue->disks = g_new0(CopyState, disks);
    for (uint32_t i = 0; i < disks; i++) {
        queue->disks[i] = (CopyState){ UINT64_MAX, extent_map_new() };
    }
    return queue;
}

void disk_queue_free(DiskQueue *queue)
{
    for (uint32_t i = 0; i < queue->count; i++) {
        extent_map_free(queue->disks[i].sent);
    }
    g_queue_clear_full(&queue->writes, g_free);
    g_ptr_array_unref(queue->copy);
    g_mutex_clear(&queue->lock);
    g_free(queue->disks);
    g_free(queue);
}

void disk_queue_push(DiskQueue *queue, DiskWrite *write)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&queue->lock);

    g_queue_push_tail(&queue->writes, write);
    queue->end += disk_write_bytes(write);
}

void disk_queue_set_copying(DiskQueue *queue, bool copying)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&queue->lock);

    for (uint32_t i = 0; i < queue->count; i++) {
        extent_map_clear(queue->disks[i].sent, 0, UINT64_MAX, NULL);
        queue->disks[i].next = copying ? 0 : UINT64_MAX;
    }
}

static void queue_copy_range(DiskQueue *queue, const JournalRequest *part,
                             uint64_t start, uint64_t end)
{
    JournalRequest range = *part;
    DiskWrite *write;

    if (start >= end) {
        return;
    }
    range.offset = start;
    range.length = end - start;
    if (part->action == JOURNAL_WRITE) {
        range.data = (uint8_t *)part->data + (start - part->offset);
    }
    write = disk_write_new(&range);
    g_ptr_array_add(queue->copy, write);
    queue->copy_bytes += disk_write_bytes(write);
}

void disk_queue_add_copy(DiskQueue *queue, const JournalRequest *part)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&queue->lock);
    CopyState *disk = &queue->disks[part->disk];
    uint64_t at = part->offset, end = at + part->length;
    const Extent *sent;

    g_assert(at >= disk->next);
    for (; (sent = extent_map_first(disk->sent, at, end)); at = sent->end) {
        queue_copy_range(queue, part, at, sent->start);
    }
    queue_copy_range(queue, part, at, end);
    extent_map_clear(disk->sent, disk->next, end, NULL);
    disk->next = end;
}

uint64_t disk_queue_end(DiskQueue *queue)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&queue->lock);

    return queue->end;
}

void disk_queue_truncate(DiskQueue *queue, uint64_t end)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&queue->lock);

    g_assert(end >= queue->start);
    while (queue->end > end) {
        g_autofree DiskWrite *write = g_queue_pop_tail(&queue->writes);

        queue->end -= disk_write_bytes(write);
    }
}

uint64_t disk_queue_bytes(DiskQueue *queue, uint64_t end)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&queue->lock);

    return queue->copy_bytes + (end - queue->start);
}

GPtrArray *disk_queue_take(DiskQueue *queue, uint64_t end)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&queue->lock);
    GPtrArray *taken = queue->copy;

    queue->copy = g_ptr_array_new_with_free_func(g_free);
    queue->copy_bytes = 0;

    while (queue->start < end) {
        DiskWrite *write = g_queue_pop_head(&queue->writes);
        CopyState *disk = &queue->disks[write->disk];
        Extent ahead = { .start = MAX(write->offset, disk->next),
                         .end = write->offset + write->length };

        if (ahead.start < ahead.end) {
            extent_map_set(disk->sent, ahead, NULL);
        }
        queue->start += disk_write_bytes(write);
        g_ptr_array_add(taken, write);
    }
    return taken;
}
