/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The framing of the replication stream. */
#include "speculation/core/stream/stream.h"

#include <xxhash.h>

#include "speculation/core/bytes.h"

#define MAGIC "SPECVMR\n"
#define MAGIC_BYTES 8
#define CHECKED_HEAD_BYTES 16

G_DEFINE_QUARK(speculation_stream_error, stream_error)

void stream_greeting_encode(uint8_t *bytes)
{
    memcpy(bytes, MAGIC, MAGIC_BYTES);
    bytes_put(bytes + MAGIC_BYTES, STREAM_VERSION, 4);
}

bool stream_greeting_check(const uint8_t *bytes, GError **error)
{
    ByteReader reader = { .at = bytes + MAGIC_BYTES, .left = 4 };
    uint32_t version = bytes_get(&reader, 4);

    if (memcmp(bytes, MAGIC, MAGIC_BYTES)) {
        g_set_error(error, STREAM_ERROR, 0,
                    "does not speak specvm's replication protocol. Check the "
                    "address, and that both sides use TLS or neither");
        return false;
    }
    if (version != STREAM_VERSION) {
        g_set_error(error, STREAM_ERROR, 0,
                    "speaks version %u of the replication protocol, and this "
                    "side %u. Use one release of specvm on both",
                    version, STREAM_VERSION);
        return false;
    }
    return true;
}

void stream_head_encode(uint8_t *bytes, uint64_t index, StreamFrameType type,
                        const void *payload, size_t length)
{
    uint8_t *at = bytes;

    g_assert(length <= STREAM_MAX_PAYLOAD);
    at = bytes_put(at, type, 4);
    at = bytes_put(at, length, 4);
    at = bytes_put(at, XXH3_64bits(payload, length), 8);
    bytes_put(at, XXH3_64bits_withSeed(bytes, CHECKED_HEAD_BYTES, index), 8);
}

static bool stream_check_intact(bool intact, GError **error)
{
    if (!intact) {
        g_set_error(error, STREAM_ERROR, 0, "sent a damaged frame");
    }
    return intact;
}

bool stream_head_decode(const uint8_t *bytes, uint64_t index, StreamHead *head,
                        GError **error)
{
    ByteReader reader = { .at = bytes, .left = STREAM_HEAD_BYTES };

    head->type = bytes_get(&reader, 4);
    head->length = bytes_get(&reader, 4);
    head->checksum = bytes_get(&reader, 8);
    return stream_check_intact(
        bytes_get(&reader, 8) ==
                XXH3_64bits_withSeed(bytes, CHECKED_HEAD_BYTES, index) &&
            head->length <= STREAM_MAX_PAYLOAD,
        error);
}

bool stream_payload_check(const StreamHead *head, const void *payload,
                          GError **error)
{
    return stream_check_intact(
        XXH3_64bits(payload, head->length) == head->checksum, error);
}
