/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The primary's first frame: the session, and all that both VMs must share. */
#ifndef SPECULATION_REPLICA_HELLO_H
#define SPECULATION_REPLICA_HELLO_H

#include "status.h"

#define HELLO_MIN_TIMEOUT_MS 100
#define HELLO_MAX_TIMEOUT_MS 3600000

/* The payload of a goodbye from a primary that quits and keeps its past. */
#define GOODBYE_WILL_ASK 1

typedef struct Hello {
    ReplicaTerms terms;
    int timeout_ms;
} Hello;

/* Before any device exists. */
void hello_init(void);

/* Lines of "what<TAB>value".  Needs the BQL; the others need none. */
char *hello_describe_vm(void);

GByteArray *hello_encode(const Hello *hello, const char *description);

/* Fails, and names the differences, unless the primary's VM is like @ours. */
bool hello_decode(const uint8_t *bytes, size_t length, const char *ours,
                  Hello *hello, Error **errp);

#endif
