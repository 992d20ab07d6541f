/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The framing of the replication stream, version 1.  Each direction is a
 * greeting and then frames.  docs/replication.md describes the bytes.
 */
#ifndef SPECULATION_CORE_STREAM_STREAM_H
#define SPECULATION_CORE_STREAM_STREAM_H

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>

#define STREAM_VERSION 1
#define STREAM_GREETING_BYTES 12
#define STREAM_HEAD_BYTES 24
#define STREAM_MAX_PAYLOAD (4 * 1024 * 1024)

/* Has one code, 0.  Each message goes on from "the peer ". */
#define STREAM_ERROR stream_error_quark()
GQuark stream_error_quark(void);

typedef enum StreamFrameType {
    STREAM_HELLO = 1,  /* primary: the session, and what the VM is */
    STREAM_ACCEPT,     /* standby */
    STREAM_REFUSE,     /* standby: why, as text */
    STREAM_EPOCH_PART, /* primary: compressed records */
    STREAM_EPOCH_END,  /* primary: the same, and the last of its epoch */
    STREAM_ACK,        /* standby: an epoch's number */
    STREAM_PING,       /* both */
    STREAM_BYE,        /* primary, and the standby in reply */
    STREAM_TAKEOVER,   /* standby */
    STREAM_BEGIN,      /* primary: what the sync builds on */
    STREAM_COMPARE,    /* primary: asks for the hashes of some blocks */
    STREAM_RESIZE,     /* primary: asks for another size of a disk */
    STREAM_ANSWER,     /* standby: to the oldest of those two */
} StreamFrameType;

typedef struct StreamHead {
    uint32_t type;
    uint32_t length;
    uint64_t checksum;
} StreamHead;

void stream_greeting_encode(uint8_t *bytes);
bool stream_greeting_check(const uint8_t *bytes, GError **error);

/*
 * @index counts the frames of one direction from 0.  It is part of the head's
 * checksum, so a frame that is repeated, missing or out of order is damage.
 */
void stream_head_encode(uint8_t *bytes, uint64_t index, StreamFrameType type,
                        const void *payload, size_t length);
bool stream_head_decode(const uint8_t *bytes, uint64_t index, StreamHead *head,
                        GError **error);
bool stream_payload_check(const StreamHead *head, const void *payload,
                          GError **error);

#endif
