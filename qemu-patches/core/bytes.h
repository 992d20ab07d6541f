/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Little-endian integers in byte buffers. */
#ifndef SPECULATION_CORE_BYTES_H
#define SPECULATION_CORE_BYTES_H

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

/* Returns the place after it. */
static inline uint8_t *bytes_put(uint8_t *at, uint64_t value, size_t size)
{
    value = GUINT64_TO_LE(value);
    memcpy(at, &value, size);
    return at + size;
}

static inline uint64_t bytes_peek(const uint8_t *at, size_t size)
{
    uint64_t value = 0;

    memcpy(&value, at, size);
    return GUINT64_FROM_LE(value);
}

static inline void bytes_append(GByteArray *array, uint64_t value, size_t size)
{
    value = GUINT64_TO_LE(value);
    g_byte_array_append(array, (const uint8_t *)&value, size);
}

/* Reading past the end gives NULL or 0, and sets @overrun for good. */
typedef struct ByteReader {
    const uint8_t *at;
    size_t left;
    bool overrun;
} ByteReader;

static inline const uint8_t *bytes_take(ByteReader *reader, uint64_t size)
{
    const uint8_t *taken = reader->at;

    if (size > reader->left) {
        *reader = (ByteReader){ .overrun = true };
        return NULL;
    }
    if (size) {
        reader->at += size;
        reader->left -= size;
    }
    return taken;
}

static inline uint64_t bytes_get(ByteReader *reader, size_t size)
{
    const uint8_t *taken = bytes_take(reader, size);

    return taken ? bytes_peek(taken, size) : 0;
}

/* As network protocols have it. */
static inline uint16_t bytes_get_be16(ByteReader *reader)
{
    uint16_t swapped = bytes_get(reader, 2);

    return GUINT16_SWAP_LE_BE(swapped);
}

#endif
