/* SPDX-License-Identifier: GPL-2.0-or-later */
/* zstd, AES-256-GCM, and GMAC as a hash that is as fast as a copy. */
#include "speculation/core/history/codec.h"

#include <gnutls/crypto.h>
#include <string.h>
#include <zstd.h>

#include "speculation/core/bytes.h"

#define KEY_BYTES 32
#define NONCE_BYTES 12
#define TAG_BYTES 16
/* Without entropy coding, which would halve the speed. */
#define ZSTD_LEVEL (-1)

struct Codec {
    uint8_t hash_key[KEY_BYTES];
    uint8_t cipher_key[KEY_BYTES];
    uint64_t key_check;
    GAsyncQueue *idle; /* of Contexts */
};

/* For one thread at a time. */
typedef struct Contexts {
    gnutls_aead_cipher_hd_t hash, cipher;
    ZSTD_CCtx *compress;
    ZSTD_DCtx *decompress;
} Contexts;

static void require(int result)
{
    if (result < 0) {
        g_error("speculation: GnuTLS: %s", gnutls_strerror(result));
    }
}

static void derive(GBytes *secret, const uint8_t *salt, uint8_t purpose,
                   uint8_t key[KEY_BYTES])
{
    uint8_t text[CODEC_SALT_BYTES + 1] = { purpose };
    size_t length = 0;
    const void *bytes = secret ? g_bytes_get_data(secret, &length) : "";

    memcpy(text + 1, salt, CODEC_SALT_BYTES);
    require(gnutls_hmac_fast(GNUTLS_MAC_SHA256, bytes, length, text,
                             sizeof(text), key));
}

static gnutls_aead_cipher_hd_t aead_new(uint8_t *key)
{
    gnutls_aead_cipher_hd_t aead;

    require(gnutls_aead_cipher_init(&aead, GNUTLS_CIPHER_AES_256_GCM,
                                    &(gnutls_datum_t){ key, KEY_BYTES }));
    return aead;
}

static Contexts *contexts_take(Codec *codec)
{
    Contexts *contexts = g_async_queue_try_pop(codec->idle);

    if (!contexts) {
        contexts = g_new(Contexts, 1);
        *contexts =
            (Contexts){ aead_new(codec->hash_key), aead_new(codec->cipher_key),
                        ZSTD_createCCtx(), ZSTD_createDCtx() };
    }
    return contexts;
}

static void contexts_free(void *opaque)
{
    g_autofree Contexts *contexts = opaque;

    gnutls_aead_cipher_deinit(contexts->hash);
    gnutls_aead_cipher_deinit(contexts->cipher);
    ZSTD_freeCCtx(contexts->compress);
    ZSTD_freeDCtx(contexts->decompress);
}

Codec *codec_new(const uint8_t salt[CODEC_SALT_BYTES], GBytes *secret)
{
    Codec *codec = g_new(Codec, 1);
    uint8_t check[KEY_BYTES];

    derive(secret, salt, 'h', codec->hash_key);
    derive(secret, salt, 'c', codec->cipher_key);
    derive(secret, salt, 'k', check);
    codec->key_check = secret ? bytes_peek(check, 8) | 1 : 0;
    codec->idle = g_async_queue_new_full(contexts_free);
    return codec;
}

void codec_free(Codec *codec)
{
    g_async_queue_unref(codec->idle);
    explicit_bzero(codec, sizeof(*codec));
    g_free(codec);
}

bool codec_encrypts(const Codec *codec)
{
    return codec->key_check;
}

uint64_t codec_key_check(const Codec *codec)
{
    return codec->key_check;
}

/* One nonce for all is safe, since no guest ever sees a hash. */
void codec_hash(Codec *codec, const void *block, uint8_t hash[CODEC_HASH_BYTES])
{
    static const uint8_t nonce[NONCE_BYTES];
    Contexts *contexts = contexts_take(codec);
    size_t length = CODEC_HASH_BYTES;

    require(gnutls_aead_cipher_encrypt(contexts->hash, nonce, NONCE_BYTES,
                                       block, STORE_BLOCK, TAG_BYTES, "", 0,
                                       hash, &length));
    g_async_queue_push(codec->idle, contexts);
}

size_t codec_encrypt(Codec *codec, const void *plain, size_t length,
                     uint8_t *result)
{
    size_t room = length + TAG_BYTES;
    Contexts *contexts;

    if (!codec_encrypts(codec)) {
        memcpy(result, plain, length);
        return length;
    }
    contexts = contexts_take(codec);
    require(gnutls_rnd(GNUTLS_RND_NONCE, result, NONCE_BYTES));
    require(gnutls_aead_cipher_encrypt(contexts->cipher, result, NONCE_BYTES,
                                       NULL, 0, TAG_BYTES, plain, length,
                                       result + NONCE_BYTES, &room));
    g_async_queue_push(codec->idle, contexts);
    return length + CODEC_OVERHEAD;
}

ssize_t codec_decrypt(Codec *codec, const uint8_t *bytes, size_t length,
                      void *result)
{
    size_t room = length - CODEC_OVERHEAD;
    Contexts *contexts;
    int status;

    if (!codec_encrypts(codec)) {
        memcpy(result, bytes, length);
        return length;
    }
    if (length < CODEC_OVERHEAD) {
        return -1;
    }
    contexts = contexts_take(codec);
    status = gnutls_aead_cipher_decrypt(contexts->cipher, bytes, NONCE_BYTES,
                                        NULL, 0, TAG_BYTES, bytes + NONCE_BYTES,
                                        length - NONCE_BYTES, result, &room);
    g_async_queue_push(codec->idle, contexts);
    return status < 0 ? -1 : (ssize_t)room;
}

/* A block that would not shrink stays as it is, which its length tells. */
size_t codec_pack(Codec *codec, const void *block,
                  uint8_t packed[CODEC_MAX_PACKED])
{
    uint8_t small[STORE_BLOCK - 1];
    Contexts *contexts = contexts_take(codec);
    size_t length = ZSTD_compressCCtx(contexts->compress, small, sizeof(small),
                                      block, STORE_BLOCK, ZSTD_LEVEL);

    g_async_queue_push(codec->idle, contexts);
    return ZSTD_isError(length)
               ? codec_encrypt(codec, block, STORE_BLOCK, packed)
               : codec_encrypt(codec, small, length, packed);
}

bool codec_unpack(Codec *codec, const uint8_t *packed, size_t length,
                  const uint8_t hash[CODEC_HASH_BYTES], void *block)
{
    uint8_t plain[CODEC_MAX_PACKED], found[CODEC_HASH_BYTES];
    size_t size = length;

    if (length > CODEC_MAX_PACKED) {
        return false;
    }
    if (codec_encrypts(codec)) {
        size = codec_decrypt(codec, packed, length, plain);
        packed = plain;
    }
    if (size == STORE_BLOCK) {
        memcpy(block, packed, size);
    } else if (size < STORE_BLOCK) {
        Contexts *contexts = contexts_take(codec);

        size = ZSTD_decompressDCtx(contexts->decompress, block, STORE_BLOCK,
                                   packed, size);
        g_async_queue_push(codec->idle, contexts);
    }
    if (size != STORE_BLOCK) {
        return false;
    }
    codec_hash(codec, block, found);
    return !memcmp(found, hash, sizeof(found));
}
