/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Opens and closes the store, and keeps it from filling its file system. */
#include "qemu/osdep.h"
#include <sys/statvfs.h>
#include "block/block_int.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "qemu/stats64.h"
#include "qemu/units.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/core/journal/store/format.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/state/disk/session/location.h"

/* For the guest's own images, which may be on the same file system. */
#define MAX_RESERVE (4 * GiB)
#define RESERVE_SHARE 20
#define GUEST_RESERVE_SHARE 4

static GMutex lock;
static Store *store;
static char *index_path; /* NULL if it is temporary */
static Stat64 limit, reserve;

Store *archive_get(void)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

    return store ? store_ref(store) : NULL;
}

char *archive_path(const char *journal)
{
    return g_strconcat(journal, ".history", NULL);
}

static uint64_t archive_reserve_of(const struct statvfs *status)
{
    return MIN((uint64_t)status->f_blocks * status->f_frsize / RESERVE_SHARE,
               MAX_RESERVE);
}

static void archive_use(Store *new, const char *path, bool temporary)
{
    g_autofree char *folder = g_path_get_dirname(path);
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);
    struct statvfs status;

    store = new;
    index_path = temporary ? NULL : g_strconcat(path, STORE_INDEX_SUFFIX, NULL);
    stat64_set(&reserve,
               statvfs(folder, &status) ? 0 : archive_reserve_of(&status));
}

bool archive_open(const char *journal, GPtrArray *secrets, GError **error)
{
    g_autofree char *path = archive_path(journal);
    g_autoptr(GError) cause = NULL;
    Store *opened = store_open(path, secrets, &cause);

    if (opened) {
        archive_use(opened, path, false);
    } else if (cause->code != JOURNAL_ERROR_MISSING) {
        g_set_error(error, JOURNAL_ERROR, cause->code,
                    "the file of the restore points, '%s', %s", path,
                    cause->message);
        return false;
    }
    return true;
}

static char *archive_scratch_name(int *fd, Error **errp)
{
    g_autofree char *path = NULL;

    if (location_path()) {
        path = g_strconcat(location_path(), ".scratch-XXXXXX", NULL);
        *fd = g_mkstemp_full(path, O_RDWR | O_CLOEXEC, 0600);
    } else if ((path = create_tmp_file(errp))) {
        *fd = qemu_open_old(path, O_RDWR);
    } else {
        return NULL;
    }
    if (*fd < 0) {
        error_setg_errno(errp, errno, "cannot create '%s'", path);
        return NULL;
    }
    return g_steal_pointer(&path);
}

int archive_scratch_file(Error **errp)
{
    int fd = -1;
    g_autofree char *path = archive_scratch_name(&fd, errp);

    if (path) {
        unlink(path);
    }
    return fd;
}

bool archive_create(const char *journal, GBytes *secret, Error **errp)
{
    int fd = -1;
    g_autofree char *path =
        journal ? archive_path(journal) : archive_scratch_name(&fd, errp);
    g_autoptr(GError) error = NULL;
    Store *created;

    if (!path) {
        return false;
    }
    if (fd >= 0) {
        close(fd);
    }
    archive_close();
    created = store_create(path, !journal, secret, &error);
    if (!created) {
        error_setg(errp,
                   "the file of the restore points, '%s', %s. Give the journal "
                   "a folder that QEMU may write, with room",
                   path, error->message);
        return false;
    }
    archive_use(created, path, !journal);
    return true;
}

void archive_close(void)
{
    g_autoptr(Store) old = NULL;

    g_mutex_lock(&lock);
    old = g_steal_pointer(&store);
    g_mutex_unlock(&lock);
    g_clear_pointer(&index_path, g_free);
    if (old) {
        store_close(old);
    }
}

bool archive_remove(const char *journal, Error **errp)
{
    g_autofree char *path = archive_path(journal);
    g_autofree char *index = g_strconcat(path, STORE_INDEX_SUFFIX, NULL);
    int ret;

    if (unlink(index) && errno != ENOENT) {
        error_setg_errno(errp, errno, "cannot remove '%s'", index);
        return false;
    }
    /* The points must be gone for good before the disks go unguarded. */
    ret = journal_sync_directory_of(index);
    if (ret < 0) {
        error_setg_errno(errp, -ret, "cannot flush the folder of '%s'", index);
        return false;
    }
    archive_close();
    unlink(path);
    return true;
}

bool archive_has_vanished(void)
{
    g_autofree char *path =
        index_path ? g_strndup(index_path,
                               strlen(index_path) - strlen(STORE_INDEX_SUFFIX))
                   : NULL;

    return path && (access(index_path, F_OK) || access(path, F_OK)) &&
           errno == ENOENT;
}

void archive_set_limit(uint64_t bytes)
{
    stat64_set(&limit, bytes);
}

BlockRoom archive_room(bool for_guest)
{
    return (BlockRoom){
        .limit = stat64_get(&limit) ?: UINT64_MAX,
        .reserve = stat64_get(&reserve) / (for_guest ? GUEST_RESERVE_SHARE : 1),
    };
}

bool archive_has_room(int fd)
{
    struct statvfs status;

    return fstatvfs(fd, &status) ||
           (uint64_t)status.f_bavail * status.f_frsize >=
               archive_reserve_of(&status);
}

bool archive_fail(int ret, Error **errp)
{
    g_autofree char *limit_text = size_to_str(stat64_get(&limit));
    g_autofree char *reserve_text = size_to_str(stat64_get(&reserve));

    switch (-ret) {
    case EFBIG:
        error_setg(errp,
                   "the restore points would take more than their %s. Forget "
                   "some, or raise history-limit",
                   limit_text);
        break;
    case ENOSPC:
    case EDQUOT:
        error_setg(errp,
                   "there is no space left beside the journal, apart from %s "
                   "for the guest. Make room there, or forget some points",
                   reserve_text);
        break;
    case EBADMSG:
        error_setg(errp, "it is damaged: a block does not match its checksum. "
                         "Use another point, and check the storage");
        break;
    case ENOENT:
    case ESHUTDOWN:
        error_setg(errp, "the point has gone meanwhile. See the history");
        break;
    default:
        error_setg(errp, "storage has failed: %s", strerror(-ret));
    }
    return false;
}

static GVariant *variant_little_endian(GVariant *value)
{
    return HOST_BIG_ENDIAN ? g_variant_byteswap(value) : g_variant_ref(value);
}

GBytes *variant_to_bytes(GVariant *value)
{
    g_autoptr(GVariant) owned = g_variant_ref_sink(value);
    g_autoptr(GVariant) stored = variant_little_endian(owned);

    return g_variant_get_data_as_bytes(stored);
}

GVariant *variant_from_bytes(GBytes *bytes, const char *type)
{
    g_autoptr(GVariant) stored = g_variant_ref_sink(
        g_variant_new_from_bytes(G_VARIANT_TYPE(type), bytes, false));

    return variant_little_endian(stored);
}

GVariant *note_get(Store *of, const char *key, const char *type)
{
    g_autoptr(GBytes) bytes = store_get_note(of, key);

    return bytes ? variant_from_bytes(bytes, type) : NULL;
}

void note_set(Store *of, const char *key, GVariant *value)
{
    g_autoptr(GBytes) bytes = value ? variant_to_bytes(value) : NULL;

    store_set_note(of, key, bytes);
}
