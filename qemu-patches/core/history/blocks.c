/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Blocks by their hashes, and the segments that hold them. */
#include "speculation/core/history/blocks.h"

#include <errno.h>

#include "speculation/core/bytes.h"

#define SEGMENT_BYTES (1024 * 1024)
#define MAX_SEGMENTS (1 << 24)
#define NO_SEGMENT UINT32_MAX
#define MOVE_SEGMENTS 64
#define TOLERATED_DEAD_BYTES (16 * SEGMENT_BYTES)
#define READ_BLOCKS 64

/* A place is an offset in the file, and below that a length. */
#define LENGTH_BITS 16

struct Block {
    uint8_t hash[CODEC_HASH_BYTES];
    uint64_t place;
    uint32_t refs;
    uint32_t round : 30; /* in which it was written */
    uint32_t is_new : 1;
    uint32_t is_damaged : 1;
};

typedef struct Segment {
    uint32_t used; /* 0: it is free */
    uint32_t live;
} Segment;

struct Blocks {
    JournalFile *file;
    Codec *codec;

    GMutex lock; /* for these, and each Block; never held during I/O */
    GHashTable *table;
    GArray *segments;
    uint64_t used, live; /* sums over @segments */
    uint32_t round;      /* counts the syncs; 0 is for what was found */
    GHashTable *failed_rounds;

    GMutex writing; /* for the rest; taken before @lock */
    uint32_t current, first_free;
    uint8_t *buffer; /* ends where the current segment is used up to */
    size_t buffered;
    bool needs_sync, is_closed;
};

static uint64_t place_offset(uint64_t place)
{
    return place >> LENGTH_BITS;
}

static size_t place_length(uint64_t place)
{
    return place & ((1 << LENGTH_BITS) - 1);
}

static Segment *segment_at(Blocks *b, uint32_t index)
{
    if (index >= b->segments->len) {
        g_array_set_size(b->segments, index + 1);
    }
    return &g_array_index(b->segments, Segment, index);
}

static void segment_set_used(Blocks *b, uint32_t index, uint32_t used)
{
    Segment *segment = segment_at(b, index);

    b->used += (int64_t)used - segment->used;
    segment->used = used;
}

static void block_set_place(Blocks *b, Block *block, uint64_t place)
{
    uint32_t index = place_offset(place) / SEGMENT_BYTES;
    uint32_t end = place_offset(place) % SEGMENT_BYTES + place_length(place);

    segment_at(b, place_offset(block->place) / SEGMENT_BYTES)->live -=
        place_length(block->place);
    segment_at(b, index)->live += place_length(place);
    segment_set_used(b, index, MAX(segment_at(b, index)->used, end));
    b->live += place_length(place) - place_length(block->place);
    block->place = place;
}

static guint block_hash(const void *hash)
{
    return bytes_peek(hash, 4);
}

static gboolean block_equal(const void *a, const void *b)
{
    return !memcmp(a, b, CODEC_HASH_BYTES);
}

/* A new one has no place. */
static Block *blocks_ref_or_add(Blocks *b, const uint8_t *hash)
{
    Block *block = g_hash_table_lookup(b->table, hash);

    if (!block) {
        block = g_new0(Block, 1);
        memcpy(block->hash, hash, CODEC_HASH_BYTES);
        g_hash_table_add(b->table, block);
    }
    block->refs++;
    return block;
}

Blocks *blocks_new(JournalFile *file, Codec *codec)
{
    Blocks *b = g_new(Blocks, 1);

    *b = (Blocks){
        .file = file,
        .codec = codec,
        .table = g_hash_table_new_full(block_hash, block_equal, g_free, NULL),
        .segments = g_array_new(false, true, sizeof(Segment)),
        .round = 1,
        .failed_rounds = g_hash_table_new(NULL, NULL),
        .current = NO_SEGMENT,
        .buffer = g_malloc(SEGMENT_BYTES),
    };
    g_mutex_init(&b->lock);
    g_mutex_init(&b->writing);
    return b;
}

void blocks_free(Blocks *b)
{
    g_hash_table_destroy(b->table);
    g_hash_table_destroy(b->failed_rounds);
    g_array_unref(b->segments);
    g_mutex_clear(&b->lock);
    g_mutex_clear(&b->writing);
    g_free(b->buffer);
    g_free(b);
}

void blocks_close(Blocks *b)
{
    g_autoptr(GMutexLocker) writing = g_mutex_locker_new(&b->writing);

    b->is_closed = true;
}

uint64_t blocks_size(Blocks *b)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&b->lock);

    return b->used;
}

Block *block_ref(Blocks *b, Block *block)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&b->lock);

    if (block) {
        block->refs++;
    }
    return block;
}

void block_unref(Blocks *b, Block *block)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&b->lock);

    if (block && !--block->refs) {
        block_set_place(b, block, 0);
        g_hash_table_remove(b->table, block);
    }
}

static bool block_has_failed(Blocks *b, const Block *block)
{
    return g_hash_table_contains(b->failed_rounds,
                                 GUINT_TO_POINTER(block->round));
}

bool block_is_lost(Blocks *b, const Block *block)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&b->lock);

    return block && block_has_failed(b, block);
}

bool block_is_new(Blocks *b, const Block *block)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&b->lock);

    return block && block->is_new;
}

void block_name(Blocks *b, const Block *block, uint8_t name[BLOCK_NAME_BYTES])
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&b->lock);

    memset(name, 0, BLOCK_NAME_BYTES);
    if (block) {
        memcpy(name, block->hash, CODEC_HASH_BYTES);
        bytes_put(name + CODEC_HASH_BYTES, block->place, 8);
    }
}

bool blocks_find(Blocks *b, const uint8_t name[BLOCK_NAME_BYTES], bool moves,
                 Block **result)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&b->lock);
    uint64_t place = bytes_peek(name + CODEC_HASH_BYTES, 8);
    uint64_t offset = place_offset(place);

    *result = NULL;
    if (offset / SEGMENT_BYTES >= MAX_SEGMENTS ||
        place_length(place) > CODEC_MAX_PACKED ||
        offset % SEGMENT_BYTES + place_length(place) > SEGMENT_BYTES) {
        return false;
    }
    if (place) {
        *result = blocks_ref_or_add(b, name);
        if (moves) {
            block_set_place(b, *result, place);
        }
        (*result)->is_new &= (*result)->place != place;
    }
    return true;
}

/* Writing.  The static functions need @writing. */

static int blocks_end_round(Blocks *b, int result)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&b->lock);

    if (result < 0) {
        g_hash_table_add(b->failed_rounds, GUINT_TO_POINTER(b->round));
    }
    b->round++;
    b->needs_sync = false;
    /* No later write may touch a sector that has been synced. */
    if (b->current != NO_SEGMENT) {
        uint32_t used = segment_at(b, b->current)->used;

        segment_set_used(b, b->current, used + -used % STORE_BLOCK);
    }
    return result;
}

static uint64_t blocks_end(Blocks *b)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&b->lock);

    return (uint64_t)b->current * SEGMENT_BYTES +
           segment_at(b, b->current)->used;
}

static int blocks_write_buffer(Blocks *b)
{
    size_t length = b->buffered;
    int result;

    if (!length) {
        return 0;
    }
    b->buffered = 0;
    b->needs_sync = true;
    result = b->file->write(b->file, b->buffer, length, blocks_end(b) - length);
    return result < 0 ? blocks_end_round(b, result) : 0;
}

static int blocks_next_segment(Blocks *b, uint64_t reserve)
{
    g_autoptr(GMutexLocker) locked = NULL;
    int result = blocks_write_buffer(b);

    if (result < 0) {
        return result;
    }
    if (b->current != NO_SEGMENT && b->file->start_sync) {
        b->file->start_sync(b->file, (uint64_t)b->current * SEGMENT_BYTES,
                            SEGMENT_BYTES);
    }
    if (reserve && b->file->room(b->file) < reserve + SEGMENT_BYTES) {
        return -ENOSPC;
    }
    locked = g_mutex_locker_new(&b->lock);
    while (segment_at(b, b->first_free)->used) {
        b->first_free++;
    }
    if (b->first_free == MAX_SEGMENTS) {
        return -EFBIG;
    }
    b->current = b->first_free;
    return 0;
}

static int blocks_append(Blocks *b, const uint8_t *packed, size_t length,
                         BlockRoom room, uint64_t *place)
{
    uint64_t offset;
    int result = 0;

    if (blocks_size(b) + length > room.limit) {
        return -EFBIG;
    }
    if (b->current == NO_SEGMENT ||
        blocks_end(b) + length > (b->current + UINT64_C(1)) * SEGMENT_BYTES) {
        result = blocks_next_segment(b, room.reserve);
    }
    if (result < 0) {
        return result;
    }
    offset = blocks_end(b);
    memcpy(b->buffer + b->buffered, packed, length);
    b->buffered += length;
    *place = offset << LENGTH_BITS | length;

    g_mutex_lock(&b->lock);
    segment_set_used(b, b->current, offset % SEGMENT_BYTES + length);
    g_mutex_unlock(&b->lock);
    return 0;
}

static int blocks_put_one(Blocks *b, const uint8_t *data, BlockRoom room,
                          Block **block, uint64_t *added)
{
    uint8_t hash[CODEC_HASH_BYTES], packed[CODEC_MAX_PACKED];
    uint64_t place;
    bool is_there;
    int result;

    codec_hash(b->codec, data, hash);
    g_mutex_lock(&b->lock);
    *block = blocks_ref_or_add(b, hash);
    is_there = (*block)->place && !(*block)->is_damaged &&
               !block_has_failed(b, *block);
    g_mutex_unlock(&b->lock);
    if (is_there) {
        return 0;
    }

    result = blocks_append(b, packed, codec_pack(b->codec, data, packed), room,
                           &place);
    if (result < 0) {
        return result;
    }
    g_mutex_lock(&b->lock);
    block_set_place(b, *block, place);
    (*block)->round = b->round;
    (*block)->is_new = true;
    (*block)->is_damaged = false;
    g_mutex_unlock(&b->lock);
    *added += place_length(place);
    return 0;
}

static bool is_zero(const uint8_t *data)
{
    return !*data && !memcmp(data, data + 1, STORE_BLOCK - 1);
}

int blocks_put(Blocks *b, const uint8_t *data, size_t count, BlockRoom room,
               Block **results, uint64_t *added)
{
    g_autoptr(GMutexLocker) writing = g_mutex_locker_new(&b->writing);
    int result = b->is_closed ? -ESHUTDOWN : 0;

    memset(results, 0, count * sizeof(*results));
    for (size_t i = 0; result >= 0 && i < count; i++, data += STORE_BLOCK) {
        if (!is_zero(data)) {
            result = blocks_put_one(b, data, room, &results[i], added);
        }
    }
    result = blocks_write_buffer(b) ?: result;
    for (size_t i = 0; result < 0 && i < count; i++) {
        block_unref(b, g_steal_pointer(&results[i]));
    }
    return result;
}

static int blocks_sync_locked(Blocks *b)
{
    return b->needs_sync ? blocks_end_round(b, b->file->sync(b->file)) : 0;
}

int blocks_sync(Blocks *b)
{
    g_autoptr(GMutexLocker) writing = g_mutex_locker_new(&b->writing);

    return blocks_sync_locked(b);
}

/* Reading */

/* Reads those at the start of @wanted that lie in a row.  Says how many. */
static ssize_t blocks_read_run(Blocks *b, Block *const *wanted, size_t limit,
                               uint8_t *packed, uint8_t *data)
{
    uint64_t places[READ_BLOCKS], start, end;
    size_t count = 0;
    int result;

    g_mutex_lock(&b->lock);
    start = end = place_offset(wanted[0]->place);
    while (count < MIN(limit, READ_BLOCKS) && wanted[count] &&
           place_offset(wanted[count]->place) == end) {
        places[count] = wanted[count]->place;
        end += place_length(places[count++]);
    }
    g_mutex_unlock(&b->lock);

    result = b->file->read(b->file, packed, end - start, start);
    for (size_t i = 0; i < count; i++, data += STORE_BLOCK) {
        g_autoptr(GMutexLocker) locked = NULL;

        if (result >= 0 &&
            codec_unpack(b->codec, packed + place_offset(places[i]) - start,
                         place_length(places[i]), wanted[i]->hash, data)) {
            continue;
        }
        if (result < 0 && (uint64_t)b->file->size(b->file) < end) {
            result = 0; /* the file is short */
        }
        locked = g_mutex_locker_new(&b->lock);
        if (wanted[i]->place != places[i]) {
            return i; /* it has moved meanwhile */
        }
        wanted[i]->is_damaged = !result;
        return result ?: -EBADMSG;
    }
    return count;
}

int blocks_read(Blocks *b, Block *const *wanted, size_t count, uint8_t *data)
{
    g_autofree uint8_t *packed =
        g_malloc(MIN(count, READ_BLOCKS) * CODEC_MAX_PACKED);

    for (size_t at = 0; at < count;) {
        uint8_t *to = data + at * STORE_BLOCK;
        ssize_t done = 1;

        if (wanted[at]) {
            done = blocks_read_run(b, wanted + at, count - at, packed, to);
        } else {
            memset(to, 0, STORE_BLOCK);
        }
        if (done < 0) {
            return done;
        }
        at += done;
    }
    return 0;
}

/* Getting room back */

static int name_compare(const void *a, const void *b)
{
    uint64_t left = bytes_peek((const uint8_t *)a + CODEC_HASH_BYTES, 8);
    uint64_t right = bytes_peek((const uint8_t *)b + CODEC_HASH_BYTES, 8);

    return (left > right) - (left < right);
}

/* The names of the blocks to move, in the order of the file. */
static GArray *blocks_choose_moves(Blocks *b, bool eager)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&b->lock);
    g_autofree bool *chosen = g_new0(bool, b->segments->len);
    GArray *names = g_array_new(false, false, BLOCK_NAME_BYTES);
    uint64_t tolerated = eager ? 0 : MAX(b->live / 4, TOLERATED_DEAD_BYTES);
    /* Each search goes through all blocks, so a large store has few. */
    unsigned count = 0, most = MAX(MOVE_SEGMENTS, b->segments->len / 64);
    GHashTableIter iter;
    Block *block;

    for (guint i = 0;
         b->used - b->live > tolerated && i < b->segments->len && count < most;
         i++) {
        Segment *segment = segment_at(b, i);

        chosen[i] = segment->live && i != b->current &&
                    segment->live < segment->used / 4 * 3;
        count += chosen[i];
    }
    g_hash_table_iter_init(&iter, b->table);
    while (count && g_hash_table_iter_next(&iter, (void **)&block, NULL)) {
        uint8_t name[BLOCK_NAME_BYTES];

        if (chosen[place_offset(block->place) / SEGMENT_BYTES] &&
            !block->is_new && !block->is_damaged) {
            memcpy(name, block->hash, CODEC_HASH_BYTES);
            bytes_put(name + CODEC_HASH_BYTES, block->place, 8);
            g_array_append_vals(names, name, 1);
        }
    }
    g_array_sort(names, name_compare);
    return names;
}

int blocks_move(Blocks *b, bool eager, GByteArray *names)
{
    g_autoptr(GMutexLocker) writing = g_mutex_locker_new(&b->writing);
    g_autoptr(GArray) old = blocks_choose_moves(b, eager);
    int result = b->is_closed ? -ESHUTDOWN : 0;

    for (guint i = 0; result >= 0 && i < old->len; i++) {
        uint8_t *name = (uint8_t *)old->data + i * BLOCK_NAME_BYTES;
        uint64_t place = bytes_peek(name + CODEC_HASH_BYTES, 8);
        uint8_t packed[CODEC_MAX_PACKED];

        result = b->file->read(b->file, packed, place_length(place),
                               place_offset(place))
                     ?: blocks_append(b, packed, place_length(place),
                                      (BlockRoom){ UINT64_MAX, 0 }, &place);
        g_byte_array_append(names, name, CODEC_HASH_BYTES);
        bytes_append(names, place, 8);
    }
    return blocks_write_buffer(b) ?: result ?: blocks_sync_locked(b);
}

/* Frees the next run of dead segments from @start on.  Returns its end. */
static uint32_t blocks_free_run(Blocks *b, uint32_t *start)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&b->lock);
    uint32_t end;

    while (*start < b->segments->len &&
           (!segment_at(b, *start)->used || segment_at(b, *start)->live)) {
        ++*start;
    }
    for (end = *start; end < b->segments->len && !segment_at(b, end)->live;
         end++) {
        segment_set_used(b, end, 0);
        b->current = end == b->current ? NO_SEGMENT : b->current;
    }
    b->first_free = MIN(b->first_free, *start);
    if (end == b->segments->len) {
        g_array_set_size(b->segments, *start);
        return end > *start ? NO_SEGMENT : end;
    }
    return end;
}

void blocks_trim(Blocks *b)
{
    g_autoptr(GMutexLocker) writing = g_mutex_locker_new(&b->writing);
    uint32_t start = 0, end;

    while (!b->is_closed && (end = blocks_free_run(b, &start)) > start) {
        uint64_t offset = (uint64_t)start * SEGMENT_BYTES;

        if (end == NO_SEGMENT) {
            b->file->resize(b->file, offset);
            return;
        }
        b->file->punch(b->file, offset,
                       (uint64_t)(end - start) * SEGMENT_BYTES);
        start = end;
    }
}
