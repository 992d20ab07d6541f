/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The file has two bitmaps, and then each block at its own place. */
#include "qemu/osdep.h"
#include "crypto/cipher.h"
#include "crypto/random.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "qemu/bswap.h"
#include "qemu/cutils.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/forks/layer.h"

#define KEY_BYTES 64
#define TWEAK_BYTES 16
#define LARGEST_READ (1 << 30)

struct DiskLayer {
    int fd;
    uint64_t blocks;
    size_t bitmap_bytes;
    unsigned long *present, *has_data; /* in one mapping */
    uint8_t key[KEY_BYTES];
    QCryptoCipher *cipher; /* NULL unless it is encrypted */
    GMutex cipher_lock;
};

static void layer_clear(void *opaque)
{
    DiskLayer *layer = opaque;

    if (layer->present != MAP_FAILED) {
        munmap(layer->present, 2 * layer->bitmap_bytes);
    }
    qcrypto_cipher_free(layer->cipher);
    g_mutex_clear(&layer->cipher_lock);
    explicit_bzero(layer->key, KEY_BYTES);
    close(layer->fd);
}

DiskLayer *layer_ref(DiskLayer *layer)
{
    return g_atomic_rc_box_acquire(layer);
}

void layer_unref(DiskLayer *layer)
{
    g_atomic_rc_box_release_full(layer, layer_clear);
}

GPtrArray *layers_array_new(void)
{
    return g_ptr_array_new_with_free_func((GDestroyNotify)layer_unref);
}

static off_t layer_offset(const DiskLayer *layer, uint64_t block)
{
    return 2 * layer->bitmap_bytes + block * STORE_BLOCK;
}

/* A short transfer on a regular file means that it is full. */
static int transfer_result(ssize_t done, size_t length, int short_error)
{
    return done == length ? 0 : done < 0 ? -errno : -short_error;
}

/* Holes take no memory. */
static int layer_read_bitmaps(DiskLayer *layer)
{
    off_t size = 2 * layer->bitmap_bytes, at = 0, end;
    int ret = 0;

    if (lseek(layer->fd, 0, SEEK_END) != layer_offset(layer, layer->blocks)) {
        return -EINVAL;
    }
    while (!ret && (at = lseek(layer->fd, at, SEEK_DATA)) >= 0 && at < size) {
        end = CLAMP(lseek(layer->fd, at, SEEK_HOLE), at + 1,
                    MIN(size, at + LARGEST_READ));
        ret = transfer_result(
            pread(layer->fd, (char *)layer->present + at, end - at, at),
            end - at, EIO);
        at = end;
    }
    return at < 0 && errno != ENXIO ? -errno : ret;
}

/* Takes @fd.  The bitmaps stay in memory, where no access can fail. */
static DiskLayer *layer_open(int fd, uint64_t blocks, bool is_new,
                             const uint8_t *key, Error **errp)
{
    g_autoptr(DiskLayer) layer = g_atomic_rc_box_new0(DiskLayer);
    size_t bytes = ROUND_UP(blocks / BITS_PER_BYTE + 1, STORE_BLOCK);
    int ret;

    layer->fd = fd;
    layer->blocks = blocks;
    layer->bitmap_bytes = bytes;
    g_mutex_init(&layer->cipher_lock);
    layer->present = mmap(NULL, 2 * bytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (layer->present == MAP_FAILED ||
        (is_new && ftruncate(fd, layer_offset(layer, blocks)))) {
        ret = -errno;
    } else {
        ret = is_new ? 0 : layer_read_bitmaps(layer);
    }
    if (ret < 0) {
        error_setg_errno(errp, -ret, "cannot make a fork's disk");
        return NULL;
    }
    layer->has_data = layer->present + bytes / sizeof(long);
    if (key) {
        memcpy(layer->key, key, KEY_BYTES);
        layer->cipher =
            qcrypto_cipher_new(QCRYPTO_CIPHER_ALGO_AES_256,
                               QCRYPTO_CIPHER_MODE_XTS, key, KEY_BYTES, errp);
    }
    return key && !layer->cipher ? NULL : g_steal_pointer(&layer);
}

DiskLayer *layer_new(uint64_t blocks, bool encrypted, Error **errp)
{
    uint8_t key[KEY_BYTES];
    int fd = encrypted && qcrypto_random_bytes(key, KEY_BYTES, errp)
                 ? -1
                 : archive_scratch_file(errp);

    return fd < 0 ? NULL
                  : layer_open(fd, blocks, true, encrypted ? key : NULL, errp);
}

DiskLayer *layer_receive(WireMessage *message, uint64_t blocks, Error **errp)
{
    size_t length = message->header.length;
    int fd = message->fd;

    if (fd < 0 || (length && length != KEY_BYTES)) {
        wire_fail(errp);
        return NULL;
    }
    message->fd = -1;
    return layer_open(fd, blocks, false, g_bytes_get_data(message->data, NULL),
                      errp);
}

bool layer_send(DiskLayer *layer, int socket, Error **errp)
{
    WireHeader header = { WIRE_LAYER, .length = layer->cipher ? KEY_BYTES : 0 };

    return wire_send(socket, header, layer->key, layer->fd, errp);
}

static uint64_t bitmap_run_end(const unsigned long *bits, uint64_t first,
                               uint64_t end)
{
    return test_bit(first, bits) ? find_next_zero_bit(bits, end, first)
                                 : find_next_bit(bits, end, first);
}

LayerKind layer_look(const DiskLayer *layer, uint64_t first, uint64_t *count)
{
    bool is_present = test_bit(first, layer->present);
    uint64_t end = bitmap_run_end(layer->present, first, first + *count);

    /* A writer sets the other bitmap first. */
    smp_rmb();
    if (is_present) {
        end = bitmap_run_end(layer->has_data, first, end);
    }
    *count = MAX(end - first, 1);
    return !is_present                        ? LAYER_ABSENT
           : test_bit(first, layer->has_data) ? LAYER_DATA
                                              : LAYER_ZERO;
}

static void layer_crypt(DiskLayer *layer, uint64_t first, size_t count,
                        const uint8_t *from, uint8_t *to, bool encrypt)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&layer->cipher_lock);
    uint8_t tweak[TWEAK_BYTES] = { 0 };

    for (size_t at = 0; at < count * STORE_BLOCK; at += STORE_BLOCK) {
        stq_le_p(tweak, first++);
        qcrypto_cipher_setiv(layer->cipher, tweak, TWEAK_BYTES, &error_abort);
        (encrypt ? qcrypto_cipher_encrypt : qcrypto_cipher_decrypt)(
            layer->cipher, from + at, to + at, STORE_BLOCK, &error_abort);
    }
}

int layer_read(DiskLayer *layer, uint64_t first, size_t count, uint8_t *data)
{
    size_t length = count * STORE_BLOCK;
    int ret = transfer_result(
        pread(layer->fd, data, length, layer_offset(layer, first)), length,
        EIO);

    if (layer->cipher) {
        layer_crypt(layer, first, count, data, data, false);
    }
    return ret;
}

static int layer_write_run(DiskLayer *layer, uint64_t first, uint64_t count,
                           const uint8_t *data)
{
    g_autofree uint8_t *encrypted = NULL;
    size_t length = count * STORE_BLOCK;
    off_t offset = layer_offset(layer, first);

    if (data && layer->cipher) {
        encrypted = g_malloc(length);
        layer_crypt(layer, first, count, data, encrypted, true);
    }
    if (data) {
        int ret = transfer_result(
            pwrite(layer->fd, encrypted ?: data, length, offset), length,
            ENOSPC);

        if (ret < 0) {
            return ret;
        }
        bitmap_set_atomic(layer->has_data, first, count);
    } else if (bitmap_test_and_clear_atomic(layer->has_data, first, count)) {
        fallocate(layer->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset,
                  length);
    }
    bitmap_set_atomic(layer->present, first, count);
    return 0;
}

int layer_write(DiskLayer *layer, uint64_t first, uint64_t count,
                const uint8_t *data)
{
    int ret = data ? 0 : layer_write_run(layer, first, count, NULL);

    for (size_t start = 0, end; data && !ret && start < count; start = end) {
        const uint8_t *run = data + start * STORE_BLOCK;
        bool is_zero = buffer_is_zero(run, STORE_BLOCK);

        for (end = start + 1;
             end < count &&
             buffer_is_zero(data + end * STORE_BLOCK, STORE_BLOCK) == is_zero;
             end++) {
        }
        ret = layer_write_run(layer, first + start, end - start,
                              is_zero ? NULL : run);
    }
    return ret;
}

int layer_finish(DiskLayer *layer)
{
    const uint8_t *bitmaps = (const uint8_t *)layer->present;
    int ret = 0;

    for (size_t at = 0; !ret && at < 2 * layer->bitmap_bytes;
         at += STORE_BLOCK) {
        if (!buffer_is_zero(bitmaps + at, STORE_BLOCK)) {
            ret = transfer_result(
                pwrite(layer->fd, bitmaps + at, STORE_BLOCK, at), STORE_BLOCK,
                ENOSPC);
        }
    }
    return ret;
}

bool layer_has_room(const DiskLayer *layer)
{
    return archive_has_room(layer->fd);
}

void layer_list(const DiskLayer *layer, unsigned place, GArray *keys)
{
    for (uint64_t block = 0;
         (block = find_next_bit(layer->present, layer->blocks, block)) <
         layer->blocks;
         block++) {
        uint64_t key = key_of_disk(place, block);

        g_array_append_val(keys, key);
    }
}
