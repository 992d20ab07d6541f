/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Creates a journal, starts its sessions, and stores its header. */
#include "speculation/core/journal/store/session.h"

#include <errno.h>

#define NS_PER_US 1000

bool journal_sync_file(JournalFile *file, JournalFault *fault)
{
    return journal_check(file->sync(file), JOURNAL_ITSELF, JOURNAL_OP_FLUSH,
                         fault);
}

bool journal_write_header(JournalFile *file, const JournalHeader *header,
                          unsigned copy, JournalFault *fault)
{
    g_autoptr(GByteArray) bytes = journal_header_encode(header);
    int result = -E2BIG;

    if (bytes) {
        result = file->write(file, bytes->data, bytes->len,
                             copy * JOURNAL_HEADER_ROOM);
    }
    return journal_check(result, JOURNAL_ITSELF, JOURNAL_OP_WRITE, fault);
}

bool journal_store_copy(JournalFile *file, const JournalHeader *header,
                        unsigned copy, JournalFault *fault)
{
    return journal_write_header(file, header, copy, fault) &&
           journal_sync_file(file, fault);
}

bool journal_store_header(JournalFile *file, JournalHeader *header,
                          JournalFault *fault)
{
    header->generation++;
    return journal_store_copy(file, header, 0, fault) &&
           journal_store_copy(file, header, 1, fault);
}

void journal_note_mtime(JournalHeader *header, JournalImages *images,
                        uint32_t index, bool writes)
{
    JournalDisk *disk = journal_disk(header, index);
    int64_t mtime = disk->inode ? images->written_at(images, index) : -1;
    int64_t now = g_get_real_time() * NS_PER_US;

    if (mtime < 0) {
        disk->written_until = 0;
        return;
    }
    /* A file server's clock may be ahead of ours, and ours may go back. */
    disk->written_until =
        writes ? (uint64_t)MAX(mtime, now) + JOURNAL_LEASE * NS_PER_US
               : (uint64_t)MAX(mtime, 1);
    if ((uint64_t)MIN(mtime, now) < disk->written_from) {
        disk->written_from = 0;
    }
}

bool journal_create(JournalFile *file, uint64_t size, JournalFault *fault)
{
    g_autoptr(GArray) disks = journal_disks_new();
    JournalHeader header = {
        .capacity = journal_capacity_of(size),
        .usual_capacity = journal_capacity_of(size),
        .drained = true,
        .disks = disks,
    };

    g_assert(size >= JOURNAL_RING_OFFSET + JOURNAL_MIN_CAPACITY &&
             size <= JOURNAL_MAX_CAPACITY);
    return journal_store_copy(file, &header, 0, fault);
}

bool journal_copy_ring(JournalFile *file, const JournalHeader *header,
                       uint64_t capacity, uint64_t start, uint64_t end,
                       JournalFault *fault)
{
    g_autofree uint8_t *buffer = g_malloc(JOURNAL_MAX_BATCH);
    size_t length;

    for (uint64_t at = start; at < end; at += length) {
        length = MIN(end - at, JOURNAL_MAX_BATCH);
        if (!journal_check(
                journal_ring_read(file, header->capacity, buffer, length, at),
                JOURNAL_ITSELF, JOURNAL_OP_READ, fault) ||
            !journal_check(
                journal_ring_write(file, capacity, buffer, length, at),
                JOURNAL_ITSELF, JOURNAL_OP_WRITE, fault)) {
            return false;
        }
    }
    return true;
}

static bool resize_file(JournalFile *file, int64_t size, JournalFault *fault)
{
    return file->size(file) == size ||
           journal_check(file->resize(file, size), JOURNAL_ITSELF,
                         JOURNAL_OP_WRITE, fault);
}

static bool has_encrypted_disk(const JournalHeader *header)
{
    bool encrypted = false;

    for (unsigned i = 0; i < header->disks->len; i++) {
        encrypted |= journal_disk(header, i)->key_check != 0;
    }
    return encrypted;
}

bool journal_start_session(JournalFile *file, JournalScan *scan,
                           JournalHeader *header, JournalFault *fault)
{
    uint64_t capacity = scan->header.usual_capacity;

    g_assert(scan->header.drained);
    /* An earlier session may have left that disk's data in plain text. */
    if (has_encrypted_disk(header) &&
        !resize_file(file, JOURNAL_RING_OFFSET, fault)) {
        return false;
    }
    if (!resize_file(file, JOURNAL_RING_OFFSET + capacity, fault) ||
        !journal_sync_file(file, fault)) {
        return false;
    }

    header->generation = scan->header.generation + 1;
    header->capacity = header->usual_capacity = capacity;
    header->tail = header->synced = 0;
    /* The copy that does not count goes first: it may be torn already. */
    return journal_store_copy(file, header, !scan->header_copy, fault) &&
           journal_store_copy(file, header, scan->header_copy, fault);
}
