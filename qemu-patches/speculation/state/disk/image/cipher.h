/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Encrypts one disk's data in the journal, under the key of its image. */
#ifndef SPECULATION_STATE_DISK_IMAGE_CIPHER_H
#define SPECULATION_STATE_DISK_IMAGE_CIPHER_H

#include "speculation/core/journal/store/format.h"

typedef struct DiskCipher DiskCipher;

/*
 * The key of @bs, for as long as that is open.  NULL without an error if it is
 * not encrypted.  Main loop.
 */
GBytes *cipher_master_key(BlockDriverState *bs, Error **errp);

/*
 * For disk @disk of the session in @header, whose image is @bs.  NULL without
 * an error if that is not encrypted.  Main loop.
 */
DiskCipher *cipher_new(BlockDriverState *bs, const JournalHeader *header,
                       uint32_t disk, Error **errp);
void cipher_free(DiskCipher *cipher);

/* Tells keys apart, and nothing else of them.  0 for NULL. */
uint64_t cipher_key_check(const DiskCipher *cipher);

/* Encrypts or decrypts the bytes at a position of the ring.  Any thread. */
void cipher_apply(DiskCipher *cipher, uint8_t *data, size_t length,
                  uint64_t position);

#endif
