/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What lets a sync send only the difference. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/features/replica/session/baseline.h"
#include "speculation/features/replica/session/pair-file.h"
#include "speculation/state/disk/copy/changes.h"
#include "speculation/state/disk/copy/stamps.h"
#include "speculation/state/disk/disks.h"
#include "speculation/state/disk/stream.h"

#define GROUP "baseline"

/* Each is null if there is none. */
static struct {
    QemuUUID id;
    QemuUUID earlier; /* the standby may not have heard of @id yet */
    QemuUUID doubted; /* until somebody vouches for the images */
} baseline;

static struct {
    char *path;
    GPtrArray *backends;
    ImageFiles *images;
} at_exit;

/* Changes that were not tracked all along void the baseline. */
static void baseline_track(void)
{
    g_autoptr(GPtrArray) backends = disks_list();

    if (!changes_are_tracked(backends)) {
        memset(&baseline, 0, sizeof(baseline));
        changes_start(backends);
    }
    if (spec_disk_receive_was_touched()) {
        changes_add_all();
    }
}

static bool baseline_has(GKeyFile *file, const char *key, char *value)
{
    g_autofree char *stored = g_key_file_get_string(file, GROUP, key, NULL);
    bool same = value && !g_strcmp0(stored, value);

    g_free(value);
    return same;
}

static void baseline_parse(GKeyFile *file)
{
    g_autoptr(GPtrArray) backends = disks_list();
    g_autoptr(ImageFiles) images = image_files_list(backends);
    g_autofree char *id = g_key_file_get_string(file, GROUP, "id", NULL);
    g_autofree char *text = g_key_file_get_string(file, GROUP, "changes", NULL);
    size_t length;
    g_autofree uint8_t *changes = g_base64_decode(text ?: "", &length);
    QemuUUID uuid;

    if (!id || qemu_uuid_parse(id, &uuid) ||
        !baseline_has(file, "images", image_files_identity(images))) {
        return;
    }
    baseline_track();
    if (!changes_decode(&(ByteReader){ changes, length })) {
        changes_stop();
    } else if (baseline_has(file, "stamp", image_files_stamp(images))) {
        baseline.id = uuid;
    } else {
        baseline.doubted = uuid;
    }
}

void baseline_load(void)
{
    g_autofree char *path = pair_file_path();
    g_autoptr(GKeyFile) file = g_key_file_new();

    if (path && g_key_file_load_from_file(file, path, 0, NULL) &&
        g_key_file_has_group(file, GROUP)) {
        baseline_parse(file);
        /* After a crash it would be out of date. */
        g_key_file_remove_group(file, GROUP, NULL);
        pair_file_save(file, path, &error_fatal);
    }
}

void baseline_vouch(void)
{
    if (!qemu_uuid_is_null(&baseline.doubted)) {
        baseline.id = baseline.doubted;
        baseline.doubted = (QemuUUID){};
    }
}

static void baseline_put(GKeyFile *file, const char *key, char *value)
{
    g_key_file_set_string(file, GROUP, key, value ?: "");
    g_free(value);
}

void baseline_store(void)
{
    g_autoptr(GKeyFile) file = g_key_file_new();
    g_autoptr(GByteArray) changes = g_byte_array_new();

    if (!at_exit.images || !changes_are_tracked(at_exit.backends) ||
        !g_key_file_load_from_file(file, at_exit.path, 0, NULL)) {
        return;
    }
    changes_encode(changes);
    baseline_put(file, "id", qemu_uuid_unparse_strdup(&baseline.id));
    baseline_put(file, "images", image_files_identity(at_exit.images));
    baseline_put(file, "stamp", image_files_stamp(at_exit.images));
    baseline_put(file, "changes", g_base64_encode(changes->data, changes->len));
    pair_file_save(file, at_exit.path, &error_warn);
}

void baseline_list_images(void)
{
    at_exit.path = pair_file_path();
    at_exit.backends = disks_list();
    if (at_exit.path && !qemu_uuid_is_null(&baseline.id)) {
        baseline_track();
        at_exit.images = image_files_list(at_exit.backends);
    }
}

void baseline_offer(GByteArray *offer)
{
    baseline_track();
    g_byte_array_append(offer, baseline.id.data, sizeof(QemuUUID));
    changes_encode(offer);
}

void baseline_adopt(const QemuUUID *id)
{
    memset(&baseline, 0, sizeof(baseline));
    baseline.id = id ? *id : (QemuUUID){};
}

void baseline_clear_changes(void)
{
    block_set_free(changes_take());
}

bool baseline_accept(ByteReader *offer, const QemuUUID *id)
{
    const QemuUUID *theirs = (void *)bytes_take(offer, sizeof(QemuUUID));
    bool shared;

    baseline_track();
    shared = theirs && !qemu_uuid_is_null(theirs) &&
             (qemu_uuid_is_equal(theirs, &baseline.id) ||
              qemu_uuid_is_equal(theirs, &baseline.earlier)) &&
             changes_decode(offer);
    baseline_adopt(id);
    if (shared) {
        baseline.earlier = *theirs;
    } else {
        changes_add_all();
    }
    return shared;
}

void baseline_confirm(void)
{
    baseline.earlier = (QemuUUID){};
}
