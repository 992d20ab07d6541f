/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The MAC addresses and VLANs from which the guest has lately sent, so that a
 * takeover can turn the switches round.  QEMU announces only the address of the
 * command line, which the guest may have changed, or bridged others behind.
 * BQL.
 */
#ifndef SPECULATION_FEATURES_REPLICA_CONTENTS_ADDRESSES_H
#define SPECULATION_FEATURES_REPLICA_CONTENTS_ADDRESSES_H

#include "speculation/core/bytes.h"

void addresses_init(void);

void addresses_encode(GByteArray *state);
void addresses_decode(ByteReader *reader);

/* Announces these and the NICs' own, several times. */
void addresses_announce(void);

#endif
