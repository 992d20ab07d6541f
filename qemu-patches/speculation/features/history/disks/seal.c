/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Tells by its size, its mtime and some blocks whether an image has changed. */
#include "qemu/osdep.h"
#include <xxhash.h>
#include "block/block-io.h"
#include "block/block_int.h"
#include "block/dirty-bitmap.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/disks/seal.h"

#define PREFIX "seal:"
/* Size, the two times, location, hash and witnesses. */
#define FORMAT "(txxstat)"
#define LEASE_NS (3LL * SEAL_RENEW_MS * SCALE_MS)
/* A power cut can take an mtime back. */
#define SLACK_NS (600 * NANOSECONDS_PER_SECOND)
/* The partition table, and the superblocks of a disk without one. */
#define HEAD_BLOCKS 17

static int64_t started_ns;

static void __attribute__((constructor)) seal_note_start(void)
{
    started_ns = g_get_real_time() * SCALE_US;
}

static int64_t seal_mtime(const Seal *seal)
{
    struct stat status;

    return seal->path && !stat(seal->path, &status) ? image_mtime(&status) : 0;
}

void seal_clear(Seal *seal)
{
    g_clear_pointer(&seal->path, g_free);
    g_clear_pointer(&seal->location, g_free);
}

void seal_set_image(Seal *seal, const Image *image, const char *journal)
{
    int64_t from;

    seal_clear(seal);
    seal->size = image->bs->total_sectors * BDRV_SECTOR_SIZE;
    seal->path =
        image->kind == JOURNAL_DISK_FILE ? g_strdup(image->path) : NULL;
    seal->location = image->unmarked || !journal
                         ? g_strdup(image->path)
                         : image_location(image, journal);
    from = seal_mtime(seal) - SLACK_NS;
    seal->written_from = MIN(seal->written_from ?: from, from);
}

/* 0 if one cannot be read. */
static uint64_t seal_hash(const Seal *seal, BdrvChild *child)
{
    uint8_t block[STORE_BLOCK];
    uint64_t hash = 0;

    for (unsigned i = 0; i < HEAD_BLOCKS + seal->witness_count; i++) {
        uint64_t offset =
            (i < HEAD_BLOCKS ? i : seal->witnesses[i - HEAD_BLOCKS]) *
            STORE_BLOCK;
        size_t length = MIN(seal->size - MIN(offset, seal->size), STORE_BLOCK);

        if (length && bdrv_pread(child, offset, length, block, 0) < 0) {
            return 0;
        }
        hash = XXH3_64bits_withSeed(block, length, hash);
    }
    return hash | 1;
}

static bool seal_load(Seal *seal, Store *store, const char *key)
{
    g_autoptr(GVariant) value = note_get(store, key, FORMAT);
    g_autoptr(GVariantIter) witnesses = NULL;
    g_autofree char *escaped = NULL;

    if (!value) {
        return false;
    }
    g_variant_get(value, FORMAT, &seal->size, &seal->written_from,
                  &seal->written_until, &escaped, &seal->witness_hash,
                  &witnesses);
    seal->location = g_strcompress(escaped);
    while (seal->witness_count < SEAL_WITNESSES &&
           g_variant_iter_next(witnesses, "t",
                               &seal->witnesses[seal->witness_count])) {
        seal->witness_count++;
    }
    return true;
}

static bool seal_time_fits(const Seal *seal, const Seal *stored,
                           const Image *image)
{
    int64_t mtime = seal_mtime(seal);

    /* To open an image that has dirty bitmaps is to write to it. */
    return !seal->path ||
           (mtime >= stored->written_from && mtime <= stored->written_until) ||
           (mtime >= started_ns && bdrv_has_named_bitmaps(image->bs));
}

char *seal_check(Seal *seal, Store *store, const char *name, const Image *image,
                 BdrvChild *child)
{
    g_autofree char *key = g_strconcat(PREFIX, name, NULL);
    g_autofree char *path = g_utf8_make_valid(image->path, -1);
    const char *change = NULL;
    Seal stored = {};

    if (!seal_load(&stored, store, key)) {
        return NULL;
    }
    if (image->kind == JOURNAL_DISK_TEMPORARY) {
        change = "is temporary, and has lost what the VM wrote";
    } else if (stored.size != seal->size) {
        change = "has been resized";
    } else if (!seal_time_fits(seal, &stored, image) ||
               (child && stored.witness_hash &&
                stored.witness_hash != seal_hash(&stored, child))) {
        change = "has been changed or replaced by another program";
    }
    memcpy(seal->witnesses, stored.witnesses, sizeof(stored.witnesses));
    seal->witness_count = stored.witness_count;
    seal_clear(&stored);
    return change ? g_strdup_printf("image '%s' %s", path, change) : NULL;
}

char *seal_find_disk(Store *store, const char *location)
{
    g_auto(GStrv) keys = store_note_keys(store, PREFIX);
    int64_t newest = INT64_MIN;
    const char *found = NULL;

    /* The image may have been another device's before. */
    for (char **key = keys; *key; key++) {
        Seal stored = {};

        if (seal_load(&stored, store, *key) &&
            g_str_equal(stored.location, location) &&
            stored.written_until > newest) {
            newest = stored.written_until;
            found = *key + strlen(PREFIX);
        }
        seal_clear(&stored);
    }
    return g_strdup(found);
}

void seal_add_witness(Seal *seal, uint64_t block)
{
    static GMutex lock;
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);
    unsigned count = seal->witness_count;

    for (unsigned i = 0; i < count; i++) {
        if (seal->witnesses[i] == block) {
            return;
        }
    }
    if (count < SEAL_WITNESSES) {
        seal->witnesses[count] = block;
        qatomic_store_release(&seal->witness_count, count + 1);
    }
}

void seal_read_witnesses(Seal *seal, BdrvChild *child)
{
    seal->witness_hash = seal_hash(seal, child);
}

void seal_store(Seal *seal, Store *store, const char *name, bool is_closed)
{
    g_autofree char *key = g_strconcat(PREFIX, name, NULL);
    g_autofree char *escaped = g_strescape(seal->location, NULL);
    int64_t mtime = seal_mtime(seal), now = g_get_real_time() * SCALE_US;
    GVariant *witnesses = g_variant_new_fixed_array(
        G_VARIANT_TYPE_UINT64, seal->witnesses,
        qatomic_load_acquire(&seal->witness_count), sizeof(uint64_t));

    note_set(store, key,
             g_variant_new("(txxst@at)", seal->size,
                           is_closed ? mtime : seal->written_from,
                           is_closed ? mtime : MAX(mtime, now) + LEASE_NS,
                           escaped, seal->witness_hash, witnesses));
}
