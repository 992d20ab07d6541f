/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A stream cipher, because reads start and end at any byte.  It is safe since
 * each session has new keys, and puts only one content at a position.
 *
 * QEMU has no CTR mode with GnuTLS, so the stream is AES-256-XTS of zeroes.
 */
#include "qemu/osdep.h"

#include "block/block_int.h"
#include "block/qcow2.h"
#include "block/crypto.h"
#include "crypto/blockpriv.h"
#include "crypto/hmac.h"
#include "crypto/random.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/cutils.h"
#include "qemu/lockable.h"
#include "speculation/state/disk/image/cipher.h"

#define UNIT 4096
#define AES_BLOCK 16

struct DiskCipher {
    QemuMutex lock; /* for @aes, which has the tweak in it */
    QCryptoCipher *aes;
    uint64_t key_check;
};

/* The uppermost node that encrypts what is written to @bs, or NULL. */
static BlockDriverState *GRAPH_RDLOCK cipher_find_node(BlockDriverState *bs)
{
    BlockDriverState *found = bs->encrypted ? bs : NULL;
    BdrvChild *child;

    QLIST_FOREACH(child, &bs->children, next) {
        if (!found && (child->role & (BDRV_CHILD_DATA | BDRV_CHILD_FILTERED))) {
            found = cipher_find_node(child->bs);
        }
    }
    return found;
}

static QCryptoBlock *cipher_block_of(BlockDriverState *bs)
{
    if (bs->drv == &bdrv_qcow2) {
        return ((BDRVQcow2State *)bs->opaque)->crypto;
    }
    return bs->drv && !strcmp(bs->drv->format_name, "luks")
               ? block_crypto_get_block(bs)
               : NULL;
}

GBytes *cipher_master_key(BlockDriverState *bs, Error **errp)
{
    static uint8_t temporary_key[32];
    QCryptoBlock *block;

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    bs = cipher_find_node(bs);
    if (!bs) {
        return NULL;
    }
    block = cipher_block_of(bs);
    if (block && block->key) {
        return g_bytes_new_static(block->key, block->nkey);
    }
    if (bs->open_flags & BDRV_O_TEMPORARY) {
        if (buffer_is_zero(temporary_key, sizeof(temporary_key))) {
            qcrypto_random_bytes(temporary_key, sizeof(temporary_key),
                                 &error_abort);
        }
        return g_bytes_new_static(temporary_key, sizeof(temporary_key));
    }
    error_setg(errp,
               "the journal cannot use the key of '%s'. Encrypt it with LUKS",
               bs->filename);
    return NULL;
}

static bool cipher_derive(GBytes *master, const char *purpose,
                          const JournalHeader *header, uint32_t disk,
                          uint8_t *result, Error **errp)
{
    g_autoptr(QCryptoHmac) hmac = qcrypto_hmac_new(
        QCRYPTO_HASH_ALGO_SHA512, g_bytes_get_data(master, NULL),
        g_bytes_get_size(master), errp);
    uint32_t number = cpu_to_le32(disk);
    size_t length = QCRYPTO_HASH_DIGEST_LEN_SHA512;
    struct iovec parts[] = {
        { (void *)purpose, strlen(purpose) },
        { (void *)header->session, sizeof(header->session) },
        { &number, sizeof(number) },
    };

    return hmac && !qcrypto_hmac_bytesv(hmac, parts, ARRAY_SIZE(parts), &result,
                                        &length, errp);
}

DiskCipher *cipher_new(BlockDriverState *bs, const JournalHeader *header,
                       uint32_t disk, Error **errp)
{
    uint8_t key[QCRYPTO_HASH_DIGEST_LEN_SHA512], check[sizeof(key)];
    g_autoptr(GBytes) master = cipher_master_key(bs, errp);
    QCryptoCipher *aes = NULL;
    DiskCipher *cipher;

    if (!master) {
        return NULL;
    }
    if (cipher_derive(master, "specvm journal key", header, disk, key, errp) &&
        cipher_derive(master, "specvm key check", header, disk, check, errp)) {
        aes =
            qcrypto_cipher_new(QCRYPTO_CIPHER_ALGO_AES_256,
                               QCRYPTO_CIPHER_MODE_XTS, key, sizeof(key), errp);
    }
    explicit_bzero(key, sizeof(key));
    if (!aes) {
        return NULL;
    }

    cipher = g_new(DiskCipher, 1);
    qemu_mutex_init(&cipher->lock);
    cipher->aes = aes;
    cipher->key_check = ldq_le_p(check) | 1;
    return cipher;
}

void cipher_free(DiskCipher *cipher)
{
    qcrypto_cipher_free(cipher->aes);
    qemu_mutex_destroy(&cipher->lock);
    g_free(cipher);
}

uint64_t cipher_key_check(const DiskCipher *cipher)
{
    return cipher ? cipher->key_check : 0;
}

/* The first @length bytes of the stream in one unit of the ring. */
static void cipher_make_stream(DiskCipher *cipher, uint64_t unit,
                               uint8_t *stream, size_t length)
{
    static const uint8_t zeroes[UNIT];
    uint8_t tweak[AES_BLOCK] = { 0 };

    stq_le_p(tweak, unit);
    QEMU_LOCK_GUARD(&cipher->lock);
    qcrypto_cipher_setiv(cipher->aes, tweak, sizeof(tweak), &error_abort);
    qcrypto_cipher_encrypt(cipher->aes, zeroes, stream,
                           ROUND_UP(length, AES_BLOCK), &error_abort);
}

static void cipher_xor(uint8_t *data, const uint8_t *stream, size_t length)
{
    size_t at = 0;

    for (; at + sizeof(uint64_t) <= length; at += sizeof(uint64_t)) {
        stq_he_p(data + at, ldq_he_p(data + at) ^ ldq_he_p(stream + at));
    }
    for (; at < length; at++) {
        data[at] ^= stream[at];
    }
}

void cipher_apply(DiskCipher *cipher, uint8_t *data, size_t length,
                  uint64_t position)
{
    uint8_t stream[UNIT];

    while (length) {
        size_t skip = position % UNIT, part = MIN(length, UNIT - skip);

        cipher_make_stream(cipher, position / UNIT, stream, skip + part);
        cipher_xor(data, stream + skip, part);
        data += part;
        position += part;
        length -= part;
    }
}
