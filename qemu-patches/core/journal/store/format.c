/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Encodes and decodes the parts of a journal file.  All is little-endian. */
#include "speculation/core/journal/store/format.h"

#include <xxhash.h>

#include "speculation/core/bytes.h"

#define MAGIC_BYTES 8
#define HEADER_MAGIC "SPECVMJ\n"
#define BATCH_MAGIC "SPECVMB\n"

/* Where the fields lie that frame the rest. */
#define HEADER_VERSION_AT 8
#define HEADER_LENGTH_AT 12
#define HEADER_CHECKSUM_AT 16
#define HEADER_BODY_AT 24
#define BATCH_CHECKSUM_AT 8
#define BATCH_FIELDS_AT 16

#define HEADER_FLAG_DRAINED 1

GQuark journal_error_quark(void)
{
    return g_quark_from_static_string("specvm-journal");
}

static void append_string(GByteArray *array, const char *string)
{
    bytes_append(array, strlen(string), 4);
    g_byte_array_append(array, (const uint8_t *)string, strlen(string));
}

static char *take_string(ByteReader *reader)
{
    size_t length = bytes_get(reader, 4);

    return g_strndup((const char *)bytes_take(reader, length), length);
}

static void append_witnesses(GByteArray *array, const JournalDisk *disk)
{
    bytes_append(array, disk->witness_count, 1);
    for (unsigned i = 0; i < disk->witness_count; i++) {
        bytes_append(array, disk->witnesses[i].offset, 8);
        for (unsigned sector = 0; sector < JOURNAL_WITNESS_SECTORS; sector++) {
            bytes_append(array, disk->witnesses[i].hashes[sector], 4);
        }
    }
}

static void take_witnesses(ByteReader *reader, JournalDisk *disk)
{
    disk->witness_count = bytes_get(reader, 1);
    disk->witnesses = g_new(JournalWitness, disk->witness_count);
    for (unsigned i = 0; i < disk->witness_count; i++) {
        disk->witnesses[i].offset = bytes_get(reader, 8);
        for (unsigned sector = 0; sector < JOURNAL_WITNESS_SECTORS; sector++) {
            disk->witnesses[i].hashes[sector] = bytes_get(reader, 4);
        }
    }
}

static void disk_clear(void *opaque)
{
    JournalDisk *disk = opaque;

    g_free(disk->witnesses);
    g_free(disk->name);
    g_free(disk->format);
    g_free(disk->location);
}

GArray *journal_disks_new(void)
{
    GArray *disks = g_array_new(FALSE, TRUE, sizeof(JournalDisk));

    g_array_set_clear_func(disks, disk_clear);
    return disks;
}

GByteArray *journal_header_encode(const JournalHeader *header)
{
    g_autoptr(GByteArray) out = g_byte_array_new();

    g_byte_array_set_size(out, HEADER_BODY_AT);
    bytes_append(out, header->generation, 8);
    g_byte_array_append(out, header->session, JOURNAL_SESSION_BYTES);
    bytes_append(out, header->salt, 8);
    bytes_append(out, header->capacity, 8);
    bytes_append(out, header->tail, 8);
    bytes_append(out, header->synced, 8);
    bytes_append(out, header->applied, 8);
    bytes_append(out, header->committed, 8);
    bytes_append(out, header->drained ? HEADER_FLAG_DRAINED : 0, 4);
    bytes_append(out, header->usual_capacity, 8);
    bytes_append(out, header->disks->len, 4);
    for (unsigned i = 0; i < header->disks->len; i++) {
        const JournalDisk *disk = journal_disk(header, i);

        bytes_append(out, disk->size, 8);
        bytes_append(out, disk->stamp, 8);
        bytes_append(out, disk->kind, 4);
        bytes_append(out, disk->key_check, 8);
        bytes_append(out, disk->inode, 8);
        bytes_append(out, disk->written_from, 8);
        bytes_append(out, disk->written_until, 8);
        bytes_append(out, disk->has_bit, 1);
        append_witnesses(out, disk);
        append_string(out, disk->name);
        append_string(out, disk->format);
        append_string(out, disk->location);
    }
    if (out->len > JOURNAL_HEADER_ROOM) {
        return NULL;
    }

    memcpy(out->data, HEADER_MAGIC, MAGIC_BYTES);
    bytes_put(out->data + HEADER_VERSION_AT, JOURNAL_VERSION, 4);
    bytes_put(out->data + HEADER_LENGTH_AT, out->len, 4);
    bytes_put(
        out->data + HEADER_CHECKSUM_AT,
        XXH3_64bits(out->data + HEADER_BODY_AT, out->len - HEADER_BODY_AT), 8);

    /* Whole blocks spare the host a read before the write. */
    while (out->len % JOURNAL_BLOCK) {
        bytes_append(out, 0, 1);
    }
    return g_steal_pointer(&out);
}

static bool header_take_disks(ByteReader *reader, uint32_t version,
                              GArray *disks)
{
    for (uint32_t count = bytes_get(reader, 4); count; count--) {
        JournalDisk disk = { 0 };

        disk.size = bytes_get(reader, 8);
        disk.stamp = bytes_get(reader, 8);
        disk.kind = bytes_get(reader, 4);
        if (version >= 2) {
            disk.key_check = bytes_get(reader, 8);
            disk.inode = bytes_get(reader, 8);
            disk.written_from = bytes_get(reader, 8);
            disk.written_until = bytes_get(reader, 8);
            disk.has_bit = bytes_get(reader, 1);
            take_witnesses(reader, &disk);
        }
        disk.name = take_string(reader);
        disk.format = take_string(reader);
        disk.location = take_string(reader);
        g_array_append_val(disks, disk);
        if (reader->overrun || disk.size > INT64_MAX ||
            (unsigned)disk.kind > JOURNAL_DISK_TEMPORARY) {
            return false;
        }
    }
    return !reader->overrun && !reader->left;
}

static bool header_capacity_is_valid(uint64_t capacity)
{
    return capacity >= JOURNAL_MIN_CAPACITY &&
           capacity <= JOURNAL_MAX_CAPACITY && !(capacity % JOURNAL_BLOCK);
}

static bool header_take_body(ByteReader *reader, JournalHeader *header)
{
    g_autoptr(GArray) disks = journal_disks_new();
    uint32_t flags;

    header->generation = bytes_get(reader, 8);
    for (int i = 0; i < JOURNAL_SESSION_BYTES; i++) {
        header->session[i] = bytes_get(reader, 1);
    }
    header->salt = bytes_get(reader, 8);
    header->capacity = bytes_get(reader, 8);
    header->tail = bytes_get(reader, 8);
    header->synced = bytes_get(reader, 8);
    header->applied = bytes_get(reader, 8);
    header->committed = bytes_get(reader, 8);
    flags = bytes_get(reader, 4);
    header->drained = flags & HEADER_FLAG_DRAINED;
    header->usual_capacity =
        header->version >= 2 ? bytes_get(reader, 8) : header->capacity;

    if (!header_take_disks(reader, header->version, disks) ||
        (flags & ~HEADER_FLAG_DRAINED) || header->generation > INT64_MAX ||
        !header_capacity_is_valid(header->capacity) ||
        !header_capacity_is_valid(header->usual_capacity) ||
        header->tail > INT64_MAX || header->tail % JOURNAL_BLOCK) {
        return false;
    }
    header->disks = g_steal_pointer(&disks);
    return true;
}

bool journal_header_decode(const uint8_t *bytes, size_t length,
                           JournalHeader *header, GError **error)
{
    uint32_t version, used;

    if (length < HEADER_BODY_AT || memcmp(bytes, HEADER_MAGIC, MAGIC_BYTES)) {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_FOREIGN,
                    "is not a specvm journal, or its header is damaged. "
                    "Check the path");
        return false;
    }
    version = bytes_peek(bytes + HEADER_VERSION_AT, 4);
    if (version > JOURNAL_VERSION) {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_NEWER,
                    "has a newer format (version %u) than this specvm reads "
                    "(version %d). Use the specvm that wrote it",
                    version, JOURNAL_VERSION);
        return false;
    }

    used = bytes_peek(bytes + HEADER_LENGTH_AT, 4);
    header->version = version;
    if (version && used >= HEADER_BODY_AT && used <= length) {
        ByteReader body = { bytes + HEADER_BODY_AT, used - HEADER_BODY_AT,
                            false };

        if (XXH3_64bits(body.at, body.left) ==
                bytes_peek(bytes + HEADER_CHECKSUM_AT, 8) &&
            header_take_body(&body, header)) {
            return true;
        }
    }
    g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_DAMAGED,
                "is damaged: neither copy of its header is whole. "
                "Restore it from a copy");
    return false;
}

size_t journal_record_encode(uint8_t *bytes, const JournalRecord *record,
                             const void *data)
{
    size_t length = journal_record_data_bytes(record);

    bytes = bytes_put(bytes, record->sequence, 8);
    bytes = bytes_put(bytes, record->offset, 8);
    bytes = bytes_put(bytes, record->length, 8);
    bytes = bytes_put(bytes, record->disk, 4);
    bytes = bytes_put(bytes, record->action, 4);
    if (length) {
        memcpy(bytes, data, length);
    }
    return JOURNAL_RECORD_HEAD + length;
}

void journal_record_decode(const uint8_t *bytes, JournalRecord *record)
{
    ByteReader reader = { bytes, JOURNAL_RECORD_HEAD, false };

    record->sequence = bytes_get(&reader, 8);
    record->offset = bytes_get(&reader, 8);
    record->length = bytes_get(&reader, 8);
    record->disk = bytes_get(&reader, 4);
    record->action = bytes_get(&reader, 4);
}

static uint64_t batch_head_checksum(const uint8_t *bytes, uint64_t salt)
{
    return XXH3_64bits_withSeed(bytes + BATCH_FIELDS_AT,
                                JOURNAL_BATCH_HEAD - BATCH_FIELDS_AT, salt);
}

static uint64_t batch_body_checksum(const uint8_t *bytes, uint32_t length,
                                    uint64_t salt)
{
    return XXH3_64bits_withSeed(bytes + JOURNAL_BATCH_HEAD,
                                length ? length - JOURNAL_BATCH_HEAD : 0, salt);
}

void journal_batch_seal(uint8_t *bytes, const JournalBatch *batch,
                        uint64_t salt)
{
    size_t used = MAX(batch->length, JOURNAL_BATCH_HEAD);
    uint8_t *next = bytes + BATCH_FIELDS_AT;

    next = bytes_put(next, batch->position, 8);
    next = bytes_put(next, batch->length, 4);
    next = bytes_put(next, batch->count, 4);
    next = bytes_put(next, batch->synced, 8);
    next = bytes_put(next, batch->committed, 8);
    next = bytes_put(next, batch->aborted, 8);
    bytes_put(next, batch_body_checksum(bytes, batch->length, salt), 8);

    memcpy(bytes, BATCH_MAGIC, MAGIC_BYTES);
    bytes_put(bytes + BATCH_CHECKSUM_AT, batch_head_checksum(bytes, salt), 8);
    memset(bytes + used, 0, journal_padded(used) - used);
}

bool journal_batch_decode(const uint8_t *bytes, uint64_t salt,
                          JournalBatch *batch)
{
    ByteReader reader = { bytes + BATCH_FIELDS_AT,
                          JOURNAL_BATCH_HEAD - BATCH_FIELDS_AT, false };

    if (memcmp(bytes, BATCH_MAGIC, MAGIC_BYTES) ||
        bytes_peek(bytes + BATCH_CHECKSUM_AT, 8) !=
            batch_head_checksum(bytes, salt)) {
        return false;
    }
    batch->position = bytes_get(&reader, 8);
    batch->length = bytes_get(&reader, 4);
    batch->count = bytes_get(&reader, 4);
    batch->synced = bytes_get(&reader, 8);
    batch->committed = bytes_get(&reader, 8);
    batch->aborted = bytes_get(&reader, 8);
    batch->body_checksum = bytes_get(&reader, 8);
    return !batch->length || (batch->length >= JOURNAL_BATCH_HEAD &&
                              batch->length <= JOURNAL_MAX_BATCH);
}

bool journal_batch_is_whole(const uint8_t *bytes, const JournalBatch *batch,
                            uint64_t salt)
{
    return batch_body_checksum(bytes, batch->length, salt) ==
           batch->body_checksum;
}

int journal_ring_read(JournalFile *file, uint64_t capacity, void *data,
                      size_t length, uint64_t position)
{
    uint64_t at = position % capacity;
    size_t first = MIN(length, capacity - at);
    int result = file->read(file, data, first, JOURNAL_RING_OFFSET + at);

    if (result < 0 || first == length) {
        return result;
    }
    return file->read(file, (uint8_t *)data + first, length - first,
                      JOURNAL_RING_OFFSET);
}

int journal_ring_write(JournalFile *file, uint64_t capacity, const void *data,
                       size_t length, uint64_t position)
{
    uint64_t at = position % capacity;
    size_t first = MIN(length, capacity - at);
    int result = file->write(file, data, first, JOURNAL_RING_OFFSET + at);

    if (result < 0 || first == length) {
        return result;
    }
    return file->write(file, (const uint8_t *)data + first, length - first,
                       JOURNAL_RING_OFFSET);
}
