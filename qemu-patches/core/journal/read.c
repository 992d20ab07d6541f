/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Finds what the journal lays over an image, for a guest's read. */
#include <errno.h>
#include <string.h>

#include "speculation/core/journal/store/apply.h"
#include "speculation/core/journal/internal.h"

bool journal_overlaps(Journal *j, uint32_t disk, uint64_t offset,
                      uint64_t length)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);

    return extent_map_first(j->disks[disk].view, offset, offset + length);
}

static void journal_read_add(JournalRead *read, const Extent *extent,
                             uint64_t start, uint64_t end)
{
    const Entry *entry = extent->record;
    uint64_t skip = start - entry->record.offset;
    uint8_t *target = read->data + (start - read->offset);
    JournalPiece piece = { .start = start, .end = end };

    if (entry->record.action != JOURNAL_WRITE) {
        memset(target, 0, end - start);
    } else if (!entry->synced) {
        memcpy(target, (uint8_t *)entry->data + skip, end - start);
    } else {
        read->needs_fetch = piece.in_ring = true;
        piece.sequence = extent->sequence;
        piece.position = entry->record.position + skip;
    }
    g_array_append_val(read->pieces, piece);
}

static void journal_read_gap(JournalRead *read, uint64_t start, uint64_t end)
{
    if (start < end) {
        if (read->image_start == read->image_end) {
            read->image_start = start;
        }
        read->image_end = end;
    }
}

JournalRead *journal_read_new(Journal *j, uint32_t disk, uint64_t offset,
                              size_t length)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&j->lock);
    ExtentMap *view = j->disks[disk].view;
    uint64_t at = offset, end = offset + length;
    JournalRead *read = g_new0(JournalRead, 1);
    const Extent *extent;

    read->journal = j;
    read->disk = disk;
    read->capacity = j->header.capacity;
    read->resizes = j->resize.count;
    read->offset = offset;
    read->data = g_malloc(length);
    read->pieces = g_array_new(FALSE, FALSE, sizeof(JournalPiece));

    while ((extent = extent_map_first(view, at, end))) {
        uint64_t start = MAX(extent->start, at);

        journal_read_gap(read, at, start);
        at = MIN(extent->end, end);
        if (extent->sequence < j->header.applied) {
            /* About to retire, and its place in the ring is free already. */
            journal_read_gap(read, start, at);
        } else {
            journal_read_add(read, extent, start, at);
        }
    }
    journal_read_gap(read, at, end);
    return read;
}

int journal_read_fetch(JournalRead *read)
{
    Journal *j = read->journal;
    uint64_t oldest = UINT64_MAX;
    int result = 0;
    bool moved;

    for (unsigned i = 0; result >= 0 && i < read->pieces->len; i++) {
        JournalPiece *piece = &g_array_index(read->pieces, JournalPiece, i);
        uint8_t *data = read->data + (piece->start - read->offset);
        size_t length = piece->end - piece->start;

        if (piece->in_ring) {
            result = journal_ring_read(j->options.file, read->capacity, data,
                                       length, piece->position);
            journal_crypt(&j->header, j->options.images, read->disk, data,
                          length, piece->position);
            oldest = MIN(oldest, piece->sequence);
        }
    }

    /* The ring is reused only where the header says that it was applied. */
    g_mutex_lock(&j->lock);
    moved = oldest < j->header.applied || read->resizes != j->resize.count;
    g_mutex_unlock(&j->lock);
    return moved ? -EAGAIN : result == -EAGAIN ? -EIO : result;
}

void journal_read_free(JournalRead *read)
{
    g_array_unref(read->pieces);
    g_free(read->data);
    g_free(read);
}
