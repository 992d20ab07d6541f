/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The primary's first frame: the session, and all that both VMs must share. */
#ifndef SPECULATION_FEATURES_REPLICA_SESSION_HELLO_H
#define SPECULATION_FEATURES_REPLICA_SESSION_HELLO_H

#include "speculation/state/identity/description.h"
#include "speculation/features/replica/session/status.h"

#define HELLO_MIN_TIMEOUT_MS 100
#define HELLO_MAX_TIMEOUT_MS 3600000

/* The first byte of an accept.  The link's id and a baseline's offer follow. */
enum {
    ACCEPT_NO_ROLLBACK = 1,
    ACCEPT_HAS_RAM = 2, /* of that baseline */
    ACCEPT_SYNCED = 4,  /* it can take over, and stays so through a resync */
};

/* The payload of a goodbye, unless it is the first. */
typedef enum Goodbye {
    GOODBYE_GOES_ON,
    GOODBYE_WILL_ASK, /* it quits and keeps its past */
    GOODBYE_QUITS,
} Goodbye;

typedef struct Hello {
    ReplicaTerms terms;
    int timeout_ms;
} Hello;

GByteArray *hello_encode(const Hello *hello, const Description *description);

/* Returns the primary's VM. */
Description *hello_decode(const uint8_t *bytes, size_t length, Hello *hello,
                          Error **errp);

#endif
