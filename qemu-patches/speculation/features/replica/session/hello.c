/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The primary's first frame. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/core/bytes.h"
#include "speculation/features/replica/session/hello.h"

enum {
    HELLO_WAITS = 1,
    HELLO_CONFIRMS_RESTART = 2,
    HELLO_HAS_ARBITER = 4,
    HELLO_IS_ASYNC = 8,
    HELLO_FLAGS = 15,
};

GByteArray *hello_encode(const Hello *hello, const Description *description)
{
    const ReplicaTerms *terms = &hello->terms;
    GByteArray *bytes = g_byte_array_new();
    uint32_t flags =
        (terms->on_loss == SPECULATION_ON_LOSS_WAIT ? HELLO_WAITS : 0) |
        (terms->confirm_restart ? HELLO_CONFIRMS_RESTART : 0) |
        (terms->is_async ? HELLO_IS_ASYNC : 0) |
        (qemu_uuid_is_null(&terms->arbiter) ? 0 : HELLO_HAS_ARBITER);

    g_byte_array_append(bytes, terms->session.data, sizeof(QemuUUID));
    bytes_append(bytes, hello->timeout_ms, 4);
    bytes_append(bytes, flags, 4);
    if (flags & HELLO_HAS_ARBITER) {
        g_byte_array_append(bytes, terms->arbiter.data, sizeof(QemuUUID));
    }
    description_encode(description, bytes);
    return bytes;
}

Description *hello_decode(const uint8_t *bytes, size_t length, Hello *hello,
                          Error **errp)
{
    ByteReader reader = { .at = bytes, .left = length };
    const uint8_t *session = bytes_take(&reader, sizeof(QemuUUID));
    uint32_t timeout_ms = bytes_get(&reader, 4);
    uint32_t flags = bytes_get(&reader, 4);
    const uint8_t *arbiter = flags & HELLO_HAS_ARBITER
                                 ? bytes_take(&reader, sizeof(QemuUUID))
                                 : NULL;

    if (reader.overrun || timeout_ms < HELLO_MIN_TIMEOUT_MS ||
        timeout_ms > HELLO_MAX_TIMEOUT_MS || flags & ~HELLO_FLAGS) {
        error_setg(errp, "the peer sent an invalid first frame");
        return NULL;
    }
    *hello = (Hello){
        .terms.on_loss = flags & HELLO_WAITS ? SPECULATION_ON_LOSS_WAIT
                                             : SPECULATION_ON_LOSS_CONTINUE,
        .terms.confirm_restart = flags & HELLO_CONFIRMS_RESTART,
        .terms.is_async = flags & HELLO_IS_ASYNC,
        .timeout_ms = timeout_ms,
    };
    memcpy(&hello->terms.session, session, sizeof(QemuUUID));
    if (arbiter) {
        memcpy(&hello->terms.arbiter, arbiter, sizeof(QemuUUID));
    }
    return description_decode(reader.at, reader.left);
}
