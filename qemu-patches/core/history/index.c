/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The frames of a store's index.  docs/history-internals.md has the format. */
#include "speculation/core/history/index.h"

#include <errno.h>
#include <gnutls/crypto.h>
#include <stdio.h>
#include <unistd.h>
#include <xxhash.h>

#include "speculation/core/bytes.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/core/journal/store/format.h"

#define VERSION 1
#define MAGIC "SPECVMH\n"
#define FRAME_MAGIC "SPECVMF\n"
#define MAGIC_BYTES 8
#define SUMMED_HEADER_BYTES (MAGIC_BYTES + 8 + 8 + CODEC_SALT_BYTES)
#define LENGTH_AT STORE_BLOCK
#define FRAMES_AT (2 * STORE_BLOCK)
#define FRAME_HEAD_BYTES 32

struct Index {
    char *path;
    JournalFile *file;
    Codec *codec;
    uint8_t salt[CODEC_SALT_BYTES];
    uint64_t end;
    bool needs_folder_sync;
};

static uint64_t padded(uint64_t length)
{
    return length + -length % STORE_BLOCK;
}

static uint64_t index_sum(const Index *index, const void *bytes, size_t length)
{
    return XXH3_64bits_withSeed(bytes, length, bytes_peek(index->salt, 8));
}

static int index_write_header(const Index *index, JournalFile *file)
{
    uint8_t header[FRAMES_AT] = MAGIC;
    uint8_t *at = bytes_put(header + MAGIC_BYTES, VERSION, 8);

    at = bytes_put(at, codec_key_check(index->codec), 8);
    memcpy(at, index->salt, CODEC_SALT_BYTES);
    bytes_put(header + SUMMED_HEADER_BYTES,
              index_sum(index, header, SUMMED_HEADER_BYTES), 8);
    return file->write(file, header, sizeof(header), 0);
}

static int index_write_length(Index *index, uint64_t length)
{
    uint8_t bytes[16];

    bytes_put(bytes, length, 8);
    bytes_put(bytes + 8, index_sum(index, bytes, 8), 8);
    return index->file->write(index->file, bytes, sizeof(bytes), LENGTH_AT);
}

/* Moves @end on only if the frame is durable. */
static int index_write_frame(const Index *index, JournalFile *file,
                             const GByteArray *frame, uint64_t *end)
{
    g_autofree uint8_t *bytes =
        g_malloc0(padded(FRAME_HEAD_BYTES + frame->len + CODEC_OVERHEAD));
    size_t length =
        FRAME_HEAD_BYTES + codec_encrypt(index->codec, frame->data ?: bytes,
                                         frame->len, bytes + FRAME_HEAD_BYTES);
    int result;

    memcpy(bytes, FRAME_MAGIC, MAGIC_BYTES);
    bytes_put(bytes_put(bytes + 16, *end, 8), length, 8);
    bytes_put(bytes + 8, index_sum(index, bytes + 16, length - 16), 8);
    result = file->write(file, bytes, padded(length), *end) ?: file->sync(file);
    *end += result < 0 ? 0 : padded(length);
    return result;
}

static int index_sync_folder(Index *index)
{
    int result =
        index->needs_folder_sync ? journal_sync_directory_of(index->path) : 0;

    index->needs_folder_sync = result < 0;
    return result;
}

int index_append(Index *index, const GByteArray *frame)
{
    if (!index->path) {
        return 0;
    }
    return index_sync_folder(index)
               ?: index_write_frame(index, index->file, frame, &index->end);
}

int index_replace_all(Index *index, const GByteArray *frame)
{
    g_autofree char *path = g_strconcat(index->path, ".new", NULL);
    uint64_t end = FRAMES_AT;
    JournalFile *file;
    int result;

    if (!index->path) {
        return 0;
    }
    unlink(path);
    file = journal_file_open(path, JOURNAL_ACCESS_CREATE, NULL);
    if (!file) {
        return -(errno ?: EIO);
    }
    result = index_write_header(index, file)
                 ?: index_write_frame(index, file, frame, &end)
                 ?: (rename(path, index->path) ? -errno : 0);
    if (result < 0) {
        unlink(path);
        journal_file_close(file);
        return result;
    }
    journal_file_close(index->file);
    index->file = file;
    index->end = end;
    index->needs_folder_sync = true;
    return index_sync_folder(index);
}

int index_empty(Index *index)
{
    JournalFile *file = index->file;
    int result;

    if (!index->path) {
        return 0;
    }
    result = file->resize(file, LENGTH_AT) ?: file->sync(file);
    index->end = result < 0 ? index->end : FRAMES_AT;
    return result;
}

Index *index_create(const char *path, GBytes *secret, GError **error)
{
    g_autoptr(GByteArray) nothing = g_byte_array_new();
    Index *index = g_new0(Index, 1);
    int result =
        gnutls_rnd(GNUTLS_RND_KEY, index->salt, CODEC_SALT_BYTES) ? -EIO : 0;

    index->path = g_strdup(path);
    index->codec = codec_new(index->salt, secret);
    result = result ?: index_replace_all(index, nothing);
    if (result < 0) {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_IO,
                    "cannot be created: %s", g_strerror(-result));
        g_clear_pointer(&index, index_free);
    }
    return index;
}

static bool index_fail_read(int result, GError **error)
{
    g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_IO, "cannot be read: %s",
                g_strerror(-result));
    return false;
}

static bool index_fail_damaged(uint64_t offset, GError **error)
{
    g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_DAMAGED,
                "is damaged at byte %" G_GUINT64_FORMAT, offset);
    return false;
}

static bool index_find_key(Index *index, uint64_t key_check, GPtrArray *secrets,
                           GError **error)
{
    for (guint i = 0; i <= secrets->len; i++) {
        index->codec =
            codec_new(index->salt, i < secrets->len ? secrets->pdata[i] : NULL);
        if (codec_key_check(index->codec) == key_check) {
            return true;
        }
        g_clear_pointer(&index->codec, codec_free);
    }
    g_set_error(
        error, JOURNAL_ERROR, JOURNAL_ERROR_FOREIGN,
        "is encrypted with the key of a disk that the VM does not have");
    return false;
}

static bool index_read_header(Index *index, GPtrArray *secrets, GError **error)
{
    uint8_t header[SUMMED_HEADER_BYTES + 8] = { 0 };
    int64_t size = index->file->size(index->file);
    int result = size < 0
                     ? size
                     : index->file->read(index->file, header,
                                         MIN((size_t)size, sizeof(header)), 0);

    memcpy(index->salt, header + 24, CODEC_SALT_BYTES);
    if (result < 0) {
        return index_fail_read(result, error);
    }
    if (!memcmp(header, MAGIC, MAGIC_BYTES) &&
        bytes_peek(header + 8, 8) > VERSION) {
        g_set_error(error, JOURNAL_ERROR, JOURNAL_ERROR_NEWER,
                    "has format version %" G_GUINT64_FORMAT
                    ", and this specvm reads only %d",
                    bytes_peek(header + 8, 8), VERSION);
        return false;
    }
    if (bytes_peek(header + SUMMED_HEADER_BYTES, 8) !=
        index_sum(index, header, SUMMED_HEADER_BYTES)) {
        return index_fail_damaged(0, error);
    }
    return index_find_key(index, bytes_peek(header + 16, 8), secrets, error);
}

Index *index_open(const char *path, GPtrArray *secrets, GError **error)
{
    Index *index = g_new0(Index, 1);

    index->path = g_strdup(path);
    index->end = FRAMES_AT;
    index->file = journal_file_open(path, JOURNAL_ACCESS_WRITE, error);
    if (!index->file || !index_read_header(index, secrets, error)) {
        g_clear_pointer(&index, index_free);
    }
    return index;
}

/* Returns the length of the frame at @at with its head, 0 or -errno. */
static int64_t index_read_frame(Index *index, uint64_t at, uint64_t size,
                                uint8_t **bytes)
{
    JournalFile *file = index->file;
    uint8_t head[FRAME_HEAD_BYTES];
    uint64_t length;
    int result = file->read(file, head, sizeof(head), at);

    length = result < 0 ? 0 : bytes_peek(head + 24, 8);
    if (length < sizeof(head) || length > size - at ||
        memcmp(head, FRAME_MAGIC, MAGIC_BYTES) ||
        bytes_peek(head + 16, 8) != at) {
        return result;
    }
    *bytes = g_malloc(length);
    result = file->read(file, *bytes, length, at);
    if (result < 0 ||
        bytes_peek(head + 8, 8) != index_sum(index, *bytes + 16, length - 16)) {
        return result;
    }
    return length;
}

static bool index_give_frame(Index *index, const uint8_t *bytes, size_t length,
                             IndexReader *reader, void *opaque)
{
    g_autofree uint8_t *plain = g_malloc(length + 1);
    ssize_t size = codec_decrypt(index->codec, bytes, length, plain);

    return size >= 0 && reader(plain, size, opaque);
}

/* How long the file was when it was last closed, or 0. */
static uint64_t index_closed_length(Index *index)
{
    uint8_t bytes[16];

    if (index->file->read(index->file, bytes, sizeof(bytes), LENGTH_AT) < 0 ||
        bytes_peek(bytes + 8, 8) != index_sum(index, bytes, 8)) {
        return 0;
    }
    return bytes_peek(bytes, 8);
}

/* Only the last frame can be torn, so none that is whole may follow a bad one.
 */
bool index_read(Index *index, IndexReader *reader, void *opaque, GError **error)
{
    int64_t size = index->file->size(index->file);
    /* After a crash of QEMU alone, some of it may only be in the cache. */
    int64_t result = size < 0 ? size : index->file->sync(index->file);

    for (int64_t at = FRAMES_AT; result >= 0 && at + FRAME_HEAD_BYTES <= size;
         at += padded(MAX(result, 1))) {
        g_autofree uint8_t *bytes = NULL;

        result = index_read_frame(index, at, size, &bytes);
        if (result <= 0) {
            continue;
        }
        if ((uint64_t)at != index->end ||
            !index_give_frame(index, bytes + FRAME_HEAD_BYTES,
                              result - FRAME_HEAD_BYTES, reader, opaque)) {
            return index_fail_damaged(index->end, error);
        }
        index->end += padded(result);
    }
    if (result < 0) {
        return index_fail_read(result, error);
    }
    return index->end >= index_closed_length(index) ||
           index_fail_damaged(index->end, error);
}

void index_close(Index *index)
{
    if (index->file) {
        index_write_length(index, index->end);
    }
    g_clear_pointer(&index->file, journal_file_close);
}

void index_free(Index *index)
{
    journal_file_close(index->file);
    g_clear_pointer(&index->codec, codec_free);
    g_free(index->path);
    g_free(index);
}

Codec *index_codec(const Index *index)
{
    return index->codec;
}

uint64_t index_size(const Index *index)
{
    return index->end;
}
