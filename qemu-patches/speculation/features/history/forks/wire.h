/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Messages between a VM and its forks, on a Unix socket.  Both ends are on one
 * host, so they have its byte order.  Each call blocks.
 *
 * A parent sends HEAD, TEMPLATE, each DISK with its LAYERs, CHUNKs and END.  It
 * then answers each READ and PROBE with a REPLY.  The winner of a race sends
 * HEAD, CHUNKs and END.
 */
#ifndef SPECULATION_FEATURES_HISTORY_FORKS_WIRE_H
#define SPECULATION_FEATURES_HISTORY_FORKS_WIRE_H

#include "speculation/features/history/archive/chunk.h"

typedef enum WireType {
    WIRE_HEAD = 1, /* @first names the checkpoint of a race; the head */
    WIRE_TEMPLATE, /* its file */
    WIRE_DISK,     /* @first bytes, @second if encrypted; the device's name */
    WIRE_LAYER,    /* of the last disk, the newest first; its file and key */
    WIRE_CHUNK,
    WIRE_END,   /* @first if the disks are to be read from the parent */
    WIRE_READ,  /* @second blocks from the key @first on */
    WIRE_PROBE, /* the same */
    WIRE_REPLY, /* @first is the result, and @second the blocks; the data */
} WireType;

typedef struct WireHeader {
    uint32_t type, version;
    uint64_t first, second;
    uint64_t length; /* of the data that follows */
} WireHeader;

typedef struct WireMessage {
    WireHeader header;
    GBytes *data;
    int fd; /* or -1 */
} WireMessage;

void wire_message_free(WireMessage *message);
G_DEFINE_AUTOPTR_CLEANUP_FUNC(WireMessage, wire_message_free)

/* A peer that is silent for so long has failed. */
void wire_set_timeout(int socket, unsigned seconds);

/* Fills in the version.  @fd may be -1. */
bool wire_send(int socket, WireHeader header, const void *data, int fd,
               Error **errp);
bool wire_send_bytes(int socket, WireHeader header, GBytes *bytes,
                     Error **errp);
bool wire_send_chunk(int socket, const Chunk *chunk, Error **errp);

/* The message is untrusted. */
WireMessage *wire_receive(int socket, Error **errp);

/* NULL unless @message is a whole chunk. */
const Chunk *wire_chunk(const WireMessage *message, Error **errp);

/* Sets @errp for a message that is out of place.  Returns false. */
bool wire_fail(Error **errp);

#endif
