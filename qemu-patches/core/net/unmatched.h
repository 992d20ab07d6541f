/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What the guest has tried to reach without a rule, for those who write one. */
#ifndef SPECULATION_CORE_NET_UNMATCHED_H
#define SPECULATION_CORE_NET_UNMATCHED_H

#include "speculation/core/net/hosts.h"

/* The oldest makes room for more. */
#define UNMATCHED_MAX 16

/* All zero is none. */
typedef struct Unmatched {
    GPtrArray *peers; /* of strings, oldest first */
} Unmatched;

/* Does nothing unless @packet begins something. */
void unmatched_note(Unmatched *unmatched, const Packet *packet);

void unmatched_clear(Unmatched *unmatched);

#endif
