/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Read-only media are not copied: whoever changes a CD does it on both sides.
 * Each epoch names the primary's, so that no guest finds another.  BQL.
 */
#ifndef SPECULATION_FEATURES_REPLICA_CONTENTS_MEDIA_H
#define SPECULATION_FEATURES_REPLICA_CONTENTS_MEDIA_H

#include "speculation/core/bytes.h"

void media_encode(GByteArray *state);

/* After the devices' load: ejects each medium that the primary did not have. */
void media_eject_others(ByteReader *reader);

#endif
