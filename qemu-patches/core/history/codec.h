/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Hashes, compresses and encrypts what a store holds.  Thread-safe. */
#ifndef SPECULATION_CORE_HISTORY_CODEC_H
#define SPECULATION_CORE_HISTORY_CODEC_H

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>

#define STORE_BLOCK 4096
#define CODEC_SALT_BYTES 32
#define CODEC_HASH_BYTES 16
/* What encryption adds: a nonce and a tag. */
#define CODEC_OVERHEAD 28
#define CODEC_MAX_PACKED (STORE_BLOCK + CODEC_OVERHEAD)

typedef struct Codec Codec;

/* Without a @secret it encrypts nothing. */
Codec *codec_new(const uint8_t salt[CODEC_SALT_BYTES], GBytes *secret);
void codec_free(Codec *codec);

bool codec_encrypts(const Codec *codec);

/* Tells secrets apart, and nothing else of them.  0 without one. */
uint64_t codec_key_check(const Codec *codec);

/* Keyed, so that a guest cannot make two blocks with one hash. */
void codec_hash(Codec *codec, const void *block,
                uint8_t hash[CODEC_HASH_BYTES]);

/* Returns the length of the result. */
size_t codec_pack(Codec *codec, const void *block,
                  uint8_t packed[CODEC_MAX_PACKED]);

/* @packed is untrusted.  Returns whether it gives a block with @hash. */
bool codec_unpack(Codec *codec, const uint8_t *packed, size_t length,
                  const uint8_t hash[CODEC_HASH_BYTES], void *block);

/* Each copies if there is no secret, and returns the length of the result. */
size_t codec_encrypt(Codec *codec, const void *plain, size_t length,
                     uint8_t *result);
/* -1 if it has been changed. */
ssize_t codec_decrypt(Codec *codec, const uint8_t *bytes, size_t length,
                      void *result);

#endif
