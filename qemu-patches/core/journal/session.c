/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Creates and recovers a journal, and moves its header on. */
#include "speculation/core/journal/session.h"

#include <errno.h>

#include "speculation/core/journal/apply.h"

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

static bool store_copy(JournalFile *file, const JournalHeader *header,
                       unsigned copy, JournalFault *fault)
{
    return journal_write_header(file, header, copy, fault) &&
           journal_sync_file(file, fault);
}

bool journal_store_header(JournalFile *file, JournalHeader *header,
                          JournalFault *fault)
{
    header->generation++;
    return store_copy(file, header, 0, fault) &&
           store_copy(file, header, 1, fault);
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
    return store_copy(file, &header, 0, fault);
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

/*
 * After a crash of the process alone, the scan may have read bytes that are
 * only in the host's cache, even some that a failed sync gave up on.  They
 * must be durable before an image depends on them.
 */
static bool settle_ring(JournalFile *file, const JournalScan *scan,
                        JournalFault *fault)
{
    return journal_copy_ring(file, &scan->header, scan->header.capacity,
                             scan->synced, scan->head, fault);
}

/* Makes both copies say, durably, what the scan went by. */
static bool settle_header(JournalFile *file, JournalScan *scan,
                          JournalFault *fault)
{
    if (!journal_sync_file(file, fault) ||
        (!scan->headers_agree &&
         !store_copy(file, &scan->header, !scan->header_copy, fault))) {
        return false;
    }
    scan->headers_agree = true;
    return true;
}

bool journal_recover(JournalFile *file, JournalScan *scan,
                     JournalImages *images, JournalFault *fault)
{
    if (!settle_ring(file, scan, fault) || !settle_header(file, scan, fault)) {
        return false;
    }
    if (scan->header.drained) {
        return true;
    }
    if (!journal_replay(file, scan, images, fault)) {
        return false;
    }
    scan->header.drained = true;
    return journal_store_header(file, &scan->header, fault);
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
    return store_copy(file, header, !scan->header_copy, fault) &&
           store_copy(file, header, scan->header_copy, fault);
}
