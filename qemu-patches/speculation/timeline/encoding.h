/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A checkpoint but for its RAM and disks, as bytes for another QEMU.  BQL. */
#ifndef SPECULATION_TIMELINE_ENCODING_H
#define SPECULATION_TIMELINE_ENCODING_H

#include "speculation/core/bytes.h"
#include "speculation/timeline/checkpoint.h"

/* The caller may append more. */
GByteArray *checkpoint_encode(const Checkpoint *checkpoint);

/*
 * @reader is at the start of such bytes, which are untrusted.  Resizes the RAM
 * blocks, and changes nothing else of the VM.
 */
Checkpoint *checkpoint_decode(ByteReader *reader, Error **errp);

/* Appends zeroes. */
void encoding_pad(GByteArray *bytes, size_t multiple);

#endif
