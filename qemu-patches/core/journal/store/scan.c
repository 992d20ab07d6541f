/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Reads the header, follows the batches from the tail until one is not whole,
 * and then decides whether that is a torn tail or damage.  Each batch says how
 * far the ring was durable before it was written, so a batch that is missing
 * although a later one vouches for it has been damaged.
 */
#include "speculation/core/journal/store/scan.h"

#include <inttypes.h>
#include <string.h>

#define SEARCH_BYTES (1024 * 1024)

typedef struct Scanner {
    JournalFile *file;
    JournalScan *scan;
    uint8_t *buffer; /* JOURNAL_MAX_BATCH bytes */
    uint64_t committed;
    uint64_t last_sequence;
} Scanner;

static bool scan_check(int64_t result, GError **error)
{
    if (result < 0) {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_IO,
                    "cannot be read: %s", g_strerror(-result));
    }
    return result >= 0;
}

static bool scan_damaged(Scanner *s, const char *why, GError **error)
{
    g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_DAMAGED,
                "is damaged: the batch at byte %" PRIu64 " %s. Nothing was "
                "replayed. Restore the journal from a copy, or give up the "
                "writes in it with 'specvm journal discard'",
                JOURNAL_RING_OFFSET + s->scan->head % s->scan->header.capacity,
                why);
    return false;
}

/*
 * Creation writes one block and syncs it before the file grows.  Its first
 * sector holds all of that header, so a cut leaves the header or zeroes.
 */
static bool scan_is_blank(const uint8_t *bytes, uint64_t size)
{
    static const uint8_t zeroes[JOURNAL_BLOCK];

    return size <= JOURNAL_BLOCK && !memcmp(bytes, zeroes, size);
}

static bool scan_headers(Scanner *s, GError **error)
{
    JournalScan *scan = s->scan;
    int64_t size = s->file->size(s->file);
    g_autoptr(GError) first_error = NULL;
    JournalHeader copies[2] = { 0 };
    size_t length = MIN(size, JOURNAL_RING_OFFSET);
    bool newer = false;

    if (!scan_check(size, error) ||
        !scan_check(s->file->read(s->file, s->buffer, length, 0), error)) {
        return false;
    }
    if (scan_is_blank(s->buffer, size)) {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_BLANK, "is empty");
        return false;
    }

    for (unsigned i = 0; i < 2; i++) {
        size_t start = MIN(length, i * JOURNAL_HEADER_ROOM);
        g_autoptr(GError) why = NULL;

        if (journal_header_decode(s->buffer + start,
                                  MIN(length - start, JOURNAL_HEADER_ROOM),
                                  &copies[i], &why)) {
            continue;
        }
        if (!newer && (!first_error || why->code != JOURNAL_ERROR_FOREIGN)) {
            newer = why->code == JOURNAL_ERROR_NEWER;
            g_clear_error(&first_error);
            first_error = g_steal_pointer(&why);
        }
    }

    scan->header_copy =
        !copies[0].disks ||
        (copies[1].disks && copies[1].generation > copies[0].generation);
    scan->headers_agree =
        !first_error && copies[0].generation == copies[1].generation;
    scan->header = copies[scan->header_copy];
    g_clear_pointer(&copies[!scan->header_copy].disks, g_array_unref);

    if (newer || !scan->header.disks) {
        g_propagate_error(error, g_steal_pointer(&first_error));
        return false;
    }
    if (!scan->header.drained &&
        (uint64_t)size < JOURNAL_RING_OFFSET + scan->header.capacity) {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_DAMAGED,
                    "is damaged: it has %" PRId64 " of its %" PRIu64 " bytes. "
                    "Restore it from a copy",
                    size, JOURNAL_RING_OFFSET + scan->header.capacity);
        return false;
    }
    return true;
}

static bool scan_record_is_valid(Scanner *s, const JournalRecord *record)
{
    const JournalHeader *header = &s->scan->header;
    uint64_t size;

    if (record->sequence <= s->last_sequence ||
        record->disk >= header->disks->len || record->action < JOURNAL_WRITE ||
        record->action > JOURNAL_DISCARD) {
        return false;
    }
    size = journal_disk(header, record->disk)->size;
    return record->length && record->length <= size &&
           record->offset <= size - record->length;
}

/* Forgets the records from @sequence on, and returns how many there were. */
static uint64_t scan_drop_from(JournalScan *scan, uint64_t sequence)
{
    unsigned before = scan->records->len, count = before;

    while (count &&
           g_array_index(scan->records, JournalRecord, count - 1).sequence >=
               sequence) {
        count--;
    }
    g_array_set_size(scan->records, count);
    return before - count;
}

static bool scan_records(Scanner *s, const JournalBatch *batch)
{
    const JournalHeader *header = &s->scan->header;
    size_t at = JOURNAL_BATCH_HEAD;

    if (batch->aborted) {
        scan_drop_from(s->scan, batch->aborted);
    }
    for (uint32_t i = 0; i < batch->count; i++) {
        JournalRecord record;

        if (batch->length - at < JOURNAL_RECORD_HEAD) {
            return false;
        }
        journal_record_decode(s->buffer + at, &record);
        at += JOURNAL_RECORD_HEAD;
        if (!scan_record_is_valid(s, &record) ||
            batch->length - at < journal_record_data_bytes(&record)) {
            return false;
        }
        record.position = batch->position + at;
        at += journal_record_data_bytes(&record);
        s->last_sequence = record.sequence;

        if (record.sequence >= header->applied &&
            journal_disk(header, record.disk)->kind != JOURNAL_DISK_TEMPORARY) {
            g_array_append_val(s->scan->records, record);
        }
    }
    s->committed = MAX(s->committed, batch->committed);
    return at == batch->length;
}

static bool scan_read(Scanner *s, size_t length, uint64_t position,
                      GError **error)
{
    return scan_check(journal_ring_read(s->file, s->scan->header.capacity,
                                        s->buffer, length, position),
                      error);
}

static bool scan_batches(Scanner *s, GError **error)
{
    JournalScan *scan = s->scan;
    uint64_t end = scan->header.tail + scan->header.capacity;
    uint64_t salt = scan->header.salt;

    while (scan->head < end) {
        JournalBatch batch;

        if (!scan_read(s, JOURNAL_BATCH_HEAD, scan->head, error)) {
            return false;
        }
        if (!journal_batch_decode(s->buffer, salt, &batch) ||
            batch.position != scan->head || !batch.length ||
            batch.length > end - scan->head) {
            break;
        }
        if (!scan_read(s, batch.length, scan->head, error)) {
            return false;
        }
        if (!journal_batch_is_whole(s->buffer, &batch, salt)) {
            break;
        }
        if (!scan_records(s, &batch)) {
            return scan_damaged(s, "holds an impossible record", error);
        }
        scan->synced = MAX(scan->synced, batch.synced);
        scan->head += journal_padded(batch.length);
    }
    return true;
}

/* How many bytes from @position on lie in a hole, up to the end of the file. */
static uint64_t scan_hole(Scanner *s, uint64_t position)
{
    uint64_t capacity = s->scan->header.capacity;
    uint64_t offset = JOURNAL_RING_OFFSET + position % capacity;
    uint64_t data;

    if (!s->file->next_data) {
        return 0;
    }
    data = CLAMP(s->file->next_data(s->file, offset), offset,
                 JOURNAL_RING_OFFSET + capacity);
    return (data - offset) / JOURNAL_BLOCK * JOURNAL_BLOCK;
}

/* Looks through the rest of the ring for batches of this lap. */
static bool scan_beyond_head(Scanner *s, GError **error)
{
    JournalScan *scan = s->scan;
    uint64_t end = scan->header.tail + scan->header.capacity;
    uint64_t position = scan->head;

    while (position < end && scan->synced <= scan->head) {
        uint64_t hole = scan_hole(s, position);
        size_t length = MIN(end - position, SEARCH_BYTES);

        if (hole) {
            position += hole;
            continue;
        }
        if (!scan_read(s, length, position, error)) {
            return false;
        }
        for (size_t at = 0; at < length; at += JOURNAL_BLOCK) {
            JournalBatch batch;

            if (journal_batch_decode(s->buffer + at, scan->header.salt,
                                     &batch) &&
                batch.position >= position + at) {
                scan->synced = MAX(scan->synced, batch.synced);
                scan->torn |= batch.length != 0;
            }
        }
        position += length;
    }
    return scan->synced <= scan->head ||
           scan_damaged(s, "was durable and is no longer whole", error);
}

JournalScan *journal_scan(JournalFile *file, GError **error)
{
    g_autoptr(JournalScan) scan = g_new0(JournalScan, 1);
    g_autofree uint8_t *buffer = g_malloc(JOURNAL_MAX_BATCH);
    Scanner s = { .file = file, .scan = scan, .buffer = buffer };

    scan->records = g_array_new(FALSE, FALSE, sizeof(JournalRecord));
    if (!scan_headers(&s, error)) {
        return NULL;
    }
    scan->head = scan->synced = scan->header.tail;
    if (!scan->header.drained) {
        scan->synced = MAX(scan->synced, scan->header.synced);
        s.committed = scan->header.committed;
        if (!scan_batches(&s, error) || !scan_beyond_head(&s, error)) {
            return NULL;
        }
        scan->uncommitted = scan_drop_from(scan, s.committed);
    }
    return g_steal_pointer(&scan);
}

void journal_scan_free(JournalScan *scan)
{
    g_clear_pointer(&scan->header.disks, g_array_unref);
    g_array_unref(scan->records);
    g_free(scan);
}

uint64_t journal_scan_count(const JournalScan *scan, uint32_t disk)
{
    uint64_t count = 0;

    for (unsigned i = 0; i < scan->records->len; i++) {
        count += g_array_index(scan->records, JournalRecord, i).disk == disk;
    }
    return count;
}
