/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Collects the payloads of an epoch and applies them.
 *
 * One parser makes both passes, so that what has been checked cannot fail when
 * it is applied.
 */
#include "speculation/core/stream/epoch.h"

#include <zstd.h>

#include "speculation/core/stream/page-delta.h"

/* What a kept chunk costs besides its bytes. */
#define CHUNK_OVERHEAD 128

struct EpochReceiver {
    EpochTarget target;
    ZSTD_DCtx *zstd;
    GPtrArray *chunks; /* of GBytes */
    uint64_t bytes;
    uint64_t last_number;
    bool was_whole;
    uint8_t chunk[EPOCH_MAX_CHUNK];
};

typedef struct Pass {
    const EpochTarget *target;
    GPtrArray *writes; /* NULL while checking */
    PageStage *stage;
    uint64_t pages;
    bool ended;
    EpochEnd end;
} Pass;

EpochReceiver *epoch_receiver_new(const EpochTarget *target)
{
    EpochReceiver *receiver = g_new0(EpochReceiver, 1);

    receiver->target = *target;
    receiver->zstd = ZSTD_createDCtx();
    receiver->chunks =
        g_ptr_array_new_with_free_func((GDestroyNotify)g_bytes_unref);
    return receiver;
}

void epoch_receiver_free(EpochReceiver *receiver)
{
    g_ptr_array_unref(receiver->chunks);
    ZSTD_freeDCtx(receiver->zstd);
    g_free(receiver);
}

PageStage *page_stage_new(void)
{
    return g_hash_table_new_full(NULL, NULL, NULL, g_free);
}

void page_stage_free(PageStage *stage)
{
    g_hash_table_unref(stage);
}

static void page_stage_put(void *host, void *copy, void *unused)
{
    memcpy(host, copy, POOL_PAGE_SIZE);
}

void page_stage_commit(PageStage *stage)
{
    g_hash_table_foreach(stage, page_stage_put, NULL);
    page_stage_free(stage);
}

static uint8_t *page_stage_get(PageStage *stage, uint8_t *host)
{
    uint8_t *copy = g_hash_table_lookup(stage, host);

    if (!copy) {
        copy = g_memdup2(host, POOL_PAGE_SIZE);
        g_hash_table_insert(stage, host, copy);
    }
    return copy;
}

static bool parse_page(Pass *pass, ByteReader *reader, bool from_zeroes)
{
    uint64_t block = bytes_get(reader, 2);
    uint64_t page = bytes_get(reader, 6);
    uint8_t *host = NULL;

    if (block >= pass->target->block_count ||
        page >= pass->target->blocks[block].pages) {
        return false;
    }
    if (pass->writes) {
        host = pass->target->blocks[block].host + page * POOL_PAGE_SIZE;
        host = pass->stage ? page_stage_get(pass->stage, host) : host;
        if (from_zeroes) {
            memset(host, 0, POOL_PAGE_SIZE);
        }
    }
    page_delta_read(reader, host);
    pass->pages++;
    return true;
}

static bool parse_write(Pass *pass, ByteReader *reader)
{
    uint64_t disk = bytes_get(reader, 4);
    uint64_t action = bytes_get(reader, 1);
    uint64_t offset = bytes_get(reader, 8);
    uint64_t length = bytes_get(reader, 8);
    uint64_t data_bytes = action == JOURNAL_WRITE ? length : 0;
    const uint8_t *data = bytes_take(reader, data_bytes);

    if (disk >= pass->target->disk_count || action < JOURNAL_WRITE ||
        action > JOURNAL_DISCARD || data_bytes > DISK_WRITE_MAX_DATA ||
        !length || offset > pass->target->disk_sizes[disk] ||
        length > pass->target->disk_sizes[disk] - offset) {
        return false;
    }
    if (pass->writes) {
        DiskWrite *write = g_malloc(sizeof(*write) + data_bytes);

        *write = (DiskWrite){ disk, action, offset, length };
        memcpy(write->data, data, data_bytes);
        g_ptr_array_add(pass->writes, write);
    }
    return true;
}

static bool parse_end(Pass *pass, ByteReader *reader)
{
    pass->ended = true;
    pass->end.number = bytes_get(reader, 8);
    pass->end.flags = bytes_get(reader, 4);
    pass->end.ram_hash = bytes_get(reader, 8);
    pass->end.disk_hash = bytes_get(reader, 8);
    return !reader->left && !(pass->end.flags & ~EPOCH_ALL_FLAGS);
}

static bool parse_record(Pass *pass, ByteReader *reader)
{
    switch (bytes_get(reader, 1)) {
    case EPOCH_RECORD_PAGE:
        return parse_page(pass, reader, true);
    case EPOCH_RECORD_PAGE_CHANGE:
        return parse_page(pass, reader, false);
    case EPOCH_RECORD_DISK:
        return parse_write(pass, reader);
    case EPOCH_RECORD_END:
        return parse_end(pass, reader);
    default:
        return false;
    }
}

static bool parse_chunk(Pass *pass, const void *chunk, size_t length)
{
    ByteReader reader = { .at = chunk, .left = length };

    while (reader.left) {
        if (!parse_record(pass, &reader)) {
            return false;
        }
    }
    return !reader.overrun;
}

static bool receiver_refuse(GError **error, const char *what)
{
    g_set_error(error, STREAM_ERROR, 0, "sent %s", what);
    return false;
}

bool epoch_receive(EpochReceiver *receiver, const void *payload, size_t length,
                   bool last, EpochEnd *end, GError **error)
{
    Pass pass = { .target = &receiver->target };
    size_t size = ZSTD_decompressDCtx(receiver->zstd, receiver->chunk,
                                      sizeof(receiver->chunk), payload, length);

    if (ZSTD_isError(size)) {
        return receiver_refuse(error, "an epoch that does not decompress");
    }
    if (!parse_chunk(&pass, receiver->chunk, size) || pass.ended != last) {
        return receiver_refuse(error, "an invalid record");
    }
    receiver->bytes += size + CHUNK_OVERHEAD;
    if (receiver->bytes > receiver->target.max_bytes) {
        return receiver_refuse(error, "an epoch larger than RAM and journal");
    }
    if (last) {
        bool whole = pass.end.flags & EPOCH_WHOLE;

        if (pass.end.number != receiver->last_number + 1 ||
            (receiver->was_whole && !whole)) {
            return receiver_refuse(error, "an epoch out of order");
        }
        receiver->last_number++;
        receiver->was_whole = whole;
        *end = pass.end;
    }
    g_ptr_array_add(receiver->chunks, g_bytes_new(receiver->chunk, size));
    return true;
}

GPtrArray *epoch_apply(EpochReceiver *receiver, PageStage *stage,
                       uint64_t *page_count)
{
    Pass pass = {
        .target = &receiver->target,
        .writes = g_ptr_array_new_with_free_func(g_free),
        .stage = stage,
    };

    for (guint i = 0; i < receiver->chunks->len; i++) {
        g_autoptr(GBytes) chunk = g_steal_pointer(&receiver->chunks->pdata[i]);
        size_t size;
        const void *records = g_bytes_get_data(chunk, &size);

        parse_chunk(&pass, records, size);
    }
    g_assert(pass.ended);
    g_ptr_array_set_size(receiver->chunks, 0);
    receiver->bytes = 0;
    *page_count = pass.pages;
    return pass.writes;
}
