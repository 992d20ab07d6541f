/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A write that goes straight to the image can be torn, so two slots take turns.
 * Nothing of them is kept in memory: rollbacks, rewinds and a primary change
 * the image as they do any disk.
 */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/bswap.h"
#include "qemu/uuid.h"
#include "qobject/qdict.h"
#include "system/runstate.h"
#include "system/system.h"
#include "speculation/base/config.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/core/journal/store/marker.h"
#include "speculation/state/disk/session/session.h"
#include "speculation/state/tpm/image.h"
#include "speculation/state/tpm/swtpm.h"
#include "speculation/tpm-hooks.h"

#define MAGIC "SPECVMT\n"
#define VERSION 1
#define SLOTS 2
#define SLOT_SIZE (512 * KiB)
#define IMAGE_SIZE (SLOTS * SLOT_SIZE)
#define BLOCK 4096
#define SUM_BYTES 32

typedef struct QEMU_PACKED Head {
    char magic[8];
    uint32_t version;
    uint32_t length;
    uint64_t generation;
    uint8_t owner[sizeof(QemuUUID)];
    uint8_t sum[SUM_BYTES]; /* of the above, and of the state that follows */
} Head;

QEMU_BUILD_BUG_ON(sizeof(Head) + SWTPM_MAX_PART > SLOT_SIZE);

typedef struct Slot {
    int index;
    Head head;
    GBytes *state;
} Slot;

static bool tpm_image_create(const char *path, Error **errp)
{
    int fd = qemu_create(path, O_RDWR, 0600, errp), ret = 0;

    if (fd < 0) {
        return false;
    }
    if (lseek(fd, 0, SEEK_END) < IMAGE_SIZE) {
        ret = ftruncate(fd, IMAGE_SIZE) || fsync(fd)
                  ? -errno
                  : journal_sync_directory_of(path);
    }
    close(fd);
    /* In a folder that is closed to us, another made the file. */
    if (ret < 0 && ret != -EACCES) {
        error_setg_errno(errp, -ret, "cannot write '%s'", path);
        return false;
    }
    return true;
}

BlockBackend *tpm_image_open(const char *path, DeviceState *owner, Error **errp)
{
    bool is_incoming = runstate_check(RUN_STATE_INMIGRATE);
    g_autofree char *size = g_strdup_printf("%" PRId64, IMAGE_SIZE);
    BlockDriverState *bs;
    BlockBackend *blk;
    QDict *options;

    if (path && !tpm_image_create(path, errp)) {
        return NULL;
    }
    options = qdict_new();
    qdict_put_str(options, "driver", "raw");
    qdict_put_str(options, "node-name", SPEC_TPM_NODE);
    if (path) {
        qdict_put_str(options, "file.driver", "file");
        qdict_put_str(options, "file.filename", path);
    } else {
        qdict_put_str(options, "file.driver", "null-co");
        qdict_put_str(options, "file.size", size);
        qdict_put_str(options, "file.read-zeroes", "on");
    }
    bs = bdrv_open(NULL, NULL, options,
                   BDRV_O_RDWR | (is_incoming ? BDRV_O_INACTIVE : 0), errp);
    if (!bs) {
        return NULL;
    }
    blk = blk_new(qemu_get_aio_context(), 0, BLK_PERM_ALL);
    blk_attach_dev(blk, owner);
    blk_set_enable_write_cache(blk, true);
    blk_set_disable_request_queuing(blk, true);
    if (blk_insert_bs(blk, bs, errp) < 0) {
        blk_detach_dev(blk, owner);
        g_clear_pointer(&blk, blk_unref);
    }
    bdrv_unref(bs);
    return blk;
}

bool tpm_image_take(BlockBackend *blk, Error **errp)
{
    return blk_set_perm(blk, BLK_PERM_CONSISTENT_READ | BLK_PERM_WRITE,
                        BLK_PERM_CONSISTENT_READ | BLK_PERM_WRITE_UNCHANGED,
                        errp) >= 0;
}

static void tpm_image_sum(const Head *head, GBytes *state, uint8_t *sum)
{
    g_autoptr(GChecksum) checksum = g_checksum_new(G_CHECKSUM_SHA256);
    gsize length = SUM_BYTES;

    g_checksum_update(checksum, (const uint8_t *)head, offsetof(Head, sum));
    g_checksum_update(checksum, g_bytes_get_data(state, NULL),
                      g_bytes_get_size(state));
    g_checksum_get_digest(checksum, sum, &length);
}

/* Leaves @slot without a state if it is blank or torn.  0 or -errno. */
static int coroutine_mixed_fn tpm_image_read_slot(BlockBackend *blk, Slot *slot)
{
    int64_t offset = slot->index * SLOT_SIZE;
    Head *head = &slot->head;
    int ret = blk_pread(blk, offset, sizeof(*head), head, 0);
    uint32_t length = le32_to_cpu(head->length);
    g_autoptr(GBytes) state = NULL;
    uint8_t sum[SUM_BYTES], *data;

    if (ret < 0 || memcmp(head->magic, MAGIC, sizeof(head->magic))) {
        return ret;
    }
    if (le32_to_cpu(head->version) > VERSION) {
        return -EPROTONOSUPPORT;
    }
    if (length > SWTPM_MAX_PART) {
        return 0;
    }
    data = g_malloc(length);
    state = g_bytes_new_take(data, length);
    ret = length ? blk_pread(blk, offset + sizeof(*head), length, data, 0) : 0;
    if (ret < 0) {
        return ret;
    }
    tpm_image_sum(head, state, sum);
    if (!memcmp(sum, head->sum, sizeof(sum))) {
        slot->state = g_steal_pointer(&state);
    }
    return 0;
}

/* A blank image has an empty state in its last slot. */
static bool coroutine_mixed_fn tpm_image_find(BlockBackend *blk, Slot *newest,
                                              Error **errp)
{
    *newest = (Slot){ .index = SLOTS - 1, .state = g_bytes_new(NULL, 0) };
    for (int i = 0; i < SLOTS; i++) {
        Slot slot = { .index = i };
        int ret = tpm_image_read_slot(blk, &slot);

        if (ret == -EPROTONOSUPPORT) {
            error_setg(errp, "the TPM's image has a newer format. Use the "
                             "specvm that wrote it");
        } else if (ret < 0) {
            error_setg_errno(errp, -ret, "cannot read the TPM's image");
        }
        if (ret < 0) {
            g_bytes_unref(newest->state);
            return false;
        }
        if (slot.state && le64_to_cpu(slot.head.generation) >
                              le64_to_cpu(newest->head.generation)) {
            g_bytes_unref(newest->state);
            *newest = slot;
        } else {
            g_bytes_unref(slot.state);
        }
    }
    return true;
}

/* A fork writes in its parent's name, since the parent may adopt its disks. */
static bool tpm_image_is_foreign(const Slot *slot)
{
    return g_bytes_get_size(slot->state) && !spec_config->fork &&
           memcmp(slot->head.owner, &qemu_uuid, sizeof(qemu_uuid));
}

GBytes *coroutine_mixed_fn tpm_image_read(BlockBackend *blk, bool *is_foreign,
                                          Error **errp)
{
    Slot newest;

    if (!tpm_image_find(blk, &newest, errp)) {
        return NULL;
    }
    *is_foreign = tpm_image_is_foreign(&newest);
    return newest.state;
}

bool coroutine_mixed_fn tpm_image_write(BlockBackend *blk, GBytes *state,
                                        Error **errp)
{
    g_autoptr(GBytes) new = state ? g_bytes_ref(state) : g_bytes_new(NULL, 0);
    size_t length = g_bytes_get_size(new);
    size_t size = ROUND_UP(sizeof(Head) + length, BLOCK);
    g_autoptr(GBytes) old = NULL;
    g_autofree Head *head = NULL;
    Slot newest;
    int ret;

    if (!tpm_image_find(blk, &newest, errp)) {
        return false;
    }
    old = newest.state;
    if (g_bytes_equal(old, new) && !tpm_image_is_foreign(&newest)) {
        return true;
    }
    head = g_malloc0(size);
    memcpy(head->magic, MAGIC, sizeof(head->magic));
    head->version = cpu_to_le32(VERSION);
    head->length = cpu_to_le32(length);
    head->generation = cpu_to_le64(le64_to_cpu(newest.head.generation) + 1);
    memcpy(head->owner, spec_config->fork ? newest.head.owner : qemu_uuid.data,
           sizeof(head->owner));
    tpm_image_sum(head, new, head->sum);
    if (length) {
        memcpy(head + 1, g_bytes_get_data(new, NULL), length);
    }
    /* The journal takes each write for durable, as it does those to flash. */
    ret = blk_pwrite(blk, (newest.index + 1) % SLOTS * SLOT_SIZE, size, head,
                     session_journal() ? 0 : BDRV_REQ_FUA);
    if (ret < 0) {
        error_setg_errno(errp, -ret, "cannot write the TPM's image");
    }
    return ret >= 0;
}
