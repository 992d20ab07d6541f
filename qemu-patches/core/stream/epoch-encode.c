/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Turns pages and disk writes into the payloads of an epoch. */
#include "speculation/core/stream/epoch.h"

#include <zstd.h>

/* Small enough that the standby unpacks one while we pack the next. */
#define CHUNK_TARGET (256 * 1024)
#define COMPRESSION_LEVEL 1
/* After a chunk that shrinks by less than this share, some are only framed. */
#define LEAST_GAIN 8
#define MOST_SKIPPED 16

G_STATIC_ASSERT(CHUNK_TARGET + DISK_WRITE_MAX_DATA + 64 <= EPOCH_MAX_CHUNK);
G_STATIC_ASSERT(CHUNK_TARGET + PAGE_DELTA_MAX_BYTES + 64 <= EPOCH_MAX_CHUNK);

struct EpochEncoder {
    EpochEmit *emit;
    void *opaque;
    ZSTD_CCtx *zstd;
    unsigned
        skipped; /* how many chunks, after the last that would not shrink */
    unsigned to_skip; /* what is left of those */

    size_t used;
    uint8_t chunk[EPOCH_MAX_CHUNK];
    uint8_t payload[ZSTD_COMPRESSBOUND(EPOCH_MAX_CHUNK)];
};

EpochEncoder *epoch_encoder_new(EpochEmit *emit, void *opaque)
{
    EpochEncoder *encoder = g_new0(EpochEncoder, 1);

    encoder->emit = emit;
    encoder->opaque = opaque;
    encoder->zstd = ZSTD_createCCtx();
    return encoder;
}

void epoch_encoder_free(EpochEncoder *encoder)
{
    ZSTD_freeCCtx(encoder->zstd);
    g_free(encoder);
}

static void encoder_note_gain(EpochEncoder *encoder, size_t length)
{
    bool is_futile = length > encoder->used - encoder->used / LEAST_GAIN;

    encoder->skipped =
        is_futile ? MIN(2 * encoder->skipped + 1, MOST_SKIPPED) : 0;
    encoder->to_skip = encoder->skipped;
}

static void encoder_flush(EpochEncoder *encoder, bool last)
{
    /* A small chunk costs little, and says little of the others. */
    bool is_large = encoder->used >= CHUNK_TARGET / 4;
    bool skips = is_large && encoder->to_skip;
    size_t length = ZSTD_compressCCtx(
        encoder->zstd, encoder->payload, sizeof(encoder->payload),
        encoder->chunk, encoder->used,
        skips ? ZSTD_minCLevel() : COMPRESSION_LEVEL);

    g_assert(!ZSTD_isError(length));
    if (skips) {
        encoder->to_skip--;
    } else if (is_large) {
        encoder_note_gain(encoder, length);
    }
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

static void encoder_put_page(EpochEncoder *encoder, PageChange change)
{
    uint8_t *at;

    if (change.before && page_delta_is_futile(change.before, change.after)) {
        change.before = NULL;
    }
    at = record_begin(encoder, change.after && !change.before
                                   ? EPOCH_RECORD_PAGE
                                   : EPOCH_RECORD_PAGE_CHANGE);
    at = bytes_put(at, change.block, 2);
    at = bytes_put(at, change.page, 6);
    if (change.after) {
        at += page_delta_encode(
            at, change.before, change.after,
            page_delta_lines(change.before, change.after, INT_MAX));
    } else {
        memcpy(at, change.delta, change.delta_bytes);
        at += change.delta_bytes;
    }
    record_end(encoder, at);
}

void epoch_put_pages(EpochEncoder *encoder, const PageChanges *changes)
{
    for (size_t i = 0; i < page_changes_count(changes); i++) {
        encoder_put_page(encoder, page_changes_get(changes, i));
    }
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
