/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Turns pages and disk writes into the payloads of an epoch. */
#include "speculation/core/stream/epoch.h"

#include <zstd.h>

#include "speculation/core/stream/page-delta.h"

/* Small enough that the standby unpacks one while we pack the next. */
#define CHUNK_TARGET (256 * 1024)
#define COMPRESSION_LEVEL 1
#define PAGE_BITS 48

G_STATIC_ASSERT(CHUNK_TARGET + DISK_WRITE_MAX_DATA + 64 <= EPOCH_MAX_CHUNK);
G_STATIC_ASSERT(CHUNK_TARGET + PAGE_DELTA_MAX_BYTES + 64 <= EPOCH_MAX_CHUNK);

/* A page as the standby has it. */
typedef struct CachedPage {
    uint64_t key;
    void *contents;
    GList link;
} CachedPage;

struct EpochEncoder {
    EpochEmit *emit;
    void *opaque;
    ZSTD_CCtx *zstd;

    PagePool pool;
    GHashTable *cache;
    GQueue by_age; /* the least recently sent first */
    size_t cache_pages;

    size_t used;
    uint8_t chunk[EPOCH_MAX_CHUNK];
    uint8_t payload[ZSTD_COMPRESSBOUND(EPOCH_MAX_CHUNK)];
};

EpochEncoder *epoch_encoder_new(size_t cache_pages, EpochEmit *emit,
                                void *opaque)
{
    EpochEncoder *encoder = g_new0(EpochEncoder, 1);

    g_assert(cache_pages > 0);
    encoder->emit = emit;
    encoder->opaque = opaque;
    encoder->zstd = ZSTD_createCCtx();
    encoder->cache = g_hash_table_new(g_int64_hash, g_int64_equal);
    encoder->cache_pages = cache_pages;
    return encoder;
}

void epoch_encoder_free(EpochEncoder *encoder)
{
    GList *link;

    while ((link = g_queue_pop_head_link(&encoder->by_age))) {
        CachedPage *cached = link->data;

        page_pool_put(&encoder->pool, cached->contents);
        g_free(cached);
    }
    page_pool_trim(&encoder->pool, 0);
    g_hash_table_destroy(encoder->cache);
    ZSTD_freeCCtx(encoder->zstd);
    g_free(encoder);
}

static void encoder_flush(EpochEncoder *encoder, bool last)
{
    size_t length = ZSTD_compressCCtx(encoder->zstd, encoder->payload,
                                      sizeof(encoder->payload), encoder->chunk,
                                      encoder->used, COMPRESSION_LEVEL);

    g_assert(!ZSTD_isError(length));
    encoder->used = 0;
    encoder->emit(encoder->payload, length, last, encoder->opaque);
}

/* Returns where the record's fields go.  Any record fits. */
static uint8_t *record_begin(EpochEncoder *encoder, EpochRecordType type)
{
    if (encoder->used >= CHUNK_TARGET) {
        encoder_flush(encoder, false);
    }
    return bytes_put(encoder->chunk + encoder->used, type, 1);
}

static void record_end(EpochEncoder *encoder, const uint8_t *at)
{
    encoder->used = at - encoder->chunk;
}

/* The entry is not in by_age, and its contents mean nothing yet. */
static CachedPage *cache_add(EpochEncoder *encoder, uint64_t key)
{
    CachedPage *cached;

    if (encoder->by_age.length < encoder->cache_pages) {
        cached = g_new0(CachedPage, 1);
        cached->contents = page_pool_get(&encoder->pool);
        cached->link.data = cached;
    } else {
        cached = g_queue_pop_head_link(&encoder->by_age)->data;
        g_hash_table_remove(encoder->cache, &cached->key);
    }
    cached->key = key;
    g_hash_table_add(encoder->cache, &cached->key);
    return cached;
}

void epoch_put_page(EpochEncoder *encoder, uint16_t block, uint64_t page,
                    const void *contents, bool remember)
{
    uint64_t key = (uint64_t)block << PAGE_BITS | page;
    CachedPage *cached = g_hash_table_lookup(encoder->cache, &key);
    uint8_t *at = record_begin(encoder, cached ? EPOCH_RECORD_PAGE_CHANGE
                                               : EPOCH_RECORD_PAGE);
    size_t length;

    at = bytes_put(at, block, 2);
    at = bytes_put(at, page, PAGE_BITS / 8);
    length = page_delta_encode(at, cached ? cached->contents : NULL, contents);

    if (cached) {
        g_queue_unlink(&encoder->by_age, &cached->link);
        g_queue_push_tail_link(&encoder->by_age, &cached->link);
        if (length == PAGE_DELTA_EMPTY_BYTES) {
            return;
        }
    } else if (remember) {
        cached = cache_add(encoder, key);
        g_queue_push_tail_link(&encoder->by_age, &cached->link);
    }
    if (cached) {
        memcpy(cached->contents, contents, POOL_PAGE_SIZE);
    }
    record_end(encoder, at + length);
}

void epoch_put_write(EpochEncoder *encoder, const DiskWrite *write)
{
    uint8_t *at = record_begin(encoder, EPOCH_RECORD_DISK);

    at = bytes_put(at, write->disk, 4);
    at = bytes_put(at, write->action, 1);
    at = bytes_put(at, write->offset, 8);
    at = bytes_put(at, write->length, 8);
    if (write->action == JOURNAL_WRITE) {
        g_assert(write->length <= DISK_WRITE_MAX_DATA);
        memcpy(at, write->data, write->length);
        at += write->length;
    }
    record_end(encoder, at);
}

void epoch_put_end(EpochEncoder *encoder, const EpochEnd *end)
{
    uint8_t *at = record_begin(encoder, EPOCH_RECORD_END);

    at = bytes_put(at, end->number, 8);
    at = bytes_put(at, end->flags, 4);
    at = bytes_put(at, end->ram_hash, 8);
    at = bytes_put(at, end->disk_hash, 8);
    record_end(encoder, at);
    encoder_flush(encoder, true);
}
