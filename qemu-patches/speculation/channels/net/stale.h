/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Watches the connections of a rewound guest; see stale-flows.h.  BQL. */
#ifndef SPECULATION_CHANNELS_NET_STALE_H
#define SPECULATION_CHANNELS_NET_STALE_H

#include "speculation/core/net/stale-flows.h"

/* In a pause.  All connections that the guest has are in doubt. */
void spec_stale_begin(void);

/* For nic.c.  The frame begins @offset bytes into @iov. */

bool stale_is_watching(void);

/* @probe is set for STALE_PROBE. */
StaleVerdict stale_outgoing(uint64_t nic, const struct iovec *iov, int iovcnt,
                            size_t offset, Segment *probe);
void stale_incoming(uint64_t nic, const struct iovec *iov, int iovcnt,
                    size_t offset);

#endif
