/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Checks the disks against their seals, and keeps those up to date. */
#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/thread-pool.h"
#include "hw/boards.h"
#include "migration/misc.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "system/block-backend.h"
#include "system/runstate.h"
#include "speculation/base/config.h"
#include "speculation/disk-hooks.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/archive/points.h"
#include "speculation/features/history/disks/table.h"
#include "speculation/state/disk/disks.h"
#include "speculation/state/disk/image/cipher.h"
#include "speculation/state/disk/session/location.h"

static PastDisk *disks; /* atomic */
static bool has_opened;
/* It is never tried again, since the guest goes on without a guard. */
static char *open_error;
static QEMUTimer renew_timer;

#define FOREACH_DISK(disk)                                \
    for (PastDisk *disk = disks; disk; disk = disk->next) \
        if (disk->blk)

PastDisk *table_find(BlockBackend *blk)
{
    PastDisk *disk = qatomic_load_acquire(&disks);

    while (disk && qatomic_read(&disk->blk) != blk) {
        disk = disk->next;
    }
    return disk;
}

GPtrArray *table_list(void)
{
    g_autoptr(GPtrArray) backends = disks_list();
    GPtrArray *list = g_ptr_array_new();

    for (guint i = 0; i < backends->len; i++) {
        g_ptr_array_add(list, table_find(backends->pdata[i]));
    }
    return list;
}

const char *table_journal(void)
{
    return spec_config->fork ? NULL : location_path();
}

GPtrArray *table_secrets(BlockDriverState **nodes, unsigned count)
{
    GPtrArray *secrets =
        g_ptr_array_new_with_free_func((GDestroyNotify)g_bytes_unref);

    for (unsigned i = 0; i < count; i++) {
        GBytes *key = nodes[i] ? cipher_master_key(nodes[i], NULL) : NULL;

        if (key) {
            g_ptr_array_add(secrets, key);
        }
    }
    return secrets;
}

static GPtrArray *table_secrets_of(GPtrArray *backends)
{
    g_autofree BlockDriverState **nodes =
        g_new(BlockDriverState *, backends->len);

    for (guint i = 0; i < backends->len; i++) {
        nodes[i] = blk_bs(backends->pdata[i]);
    }
    return table_secrets(nodes, backends->len);
}

static bool table_has_points(Store *store)
{
    g_autoptr(GArray) points = store_list(store);

    return points->len;
}

/* Seals */

static void table_store_seals(Store *store, bool is_closed)
{
    FOREACH_DISK(disk)
    {
        if (disk->space) {
            seal_store(&disk->seal, store, disk->name, is_closed);
        }
    }
}

static int table_flush(void *opaque)
{
    g_autoptr(Store) store = opaque;

    return store_flush(store);
}

static void table_flushed(void *opaque, int ret)
{
}

static void table_follow_image(PastDisk *disk)
{
    g_autoptr(Image) image = image_new(spec_disk_image_of(blk_bs(disk->blk)));
    g_autofree char *before = g_strdup(disk->seal.location);

    seal_set_image(&disk->seal, image, table_journal());
    if (disk->space && (disk->seal.size != disk->size ||
                        (blk_dev_has_removable_media(disk->blk) &&
                         !g_str_equal(before, disk->seal.location)))) {
        g_autofree char *path = g_utf8_make_valid(image->path, -1);

        disk->misfit = g_strdup_printf(
            "image '%s' has been %s", path,
            disk->seal.size != disk->size ? "resized" : "exchanged");
        qatomic_set(&disk->space, 0);
    }
}

static void table_renew(void *opaque)
{
    g_autoptr(Store) store = archive_get();

    if (store && table_has_points(store)) {
        table_store_seals(store, false);
        thread_pool_submit_aio(table_flush, g_steal_pointer(&store),
                               table_flushed, NULL);
    }
    timer_mod(&renew_timer,
              qemu_clock_get_ms(QEMU_CLOCK_REALTIME) + SEAL_RENEW_MS);
}

/* Opening */

static void table_add(BlockBackend *blk, Store *store)
{
    g_autoptr(Image) image = image_new(spec_disk_image_of(blk_bs(blk)));
    g_autoptr(GBytes) key = cipher_master_key(image->bs, NULL);
    PastDisk *disk = g_new(PastDisk, 1);

    *disk = (PastDisk){
        .name = blk_get_attached_dev_id(blk),
        .blk = blk,
        .is_encrypted = key,
        .next = disks,
    };
    seal_set_image(&disk->seal, image, table_journal());
    disk->size = disk->seal.size;
    if (store && table_has_points(store)) {
        disk->misfit = seal_check(&disk->seal, store, disk->name, image,
                                  (BdrvChild *)blk_root(blk));
        disk->space =
            disk->misfit ? 0 : store_space(store, disk->name, true, false);
    }
    if (disk->misfit) {
        warn_report("speculation: the restore points no longer fit: %s",
                    disk->misfit);
    }
    qatomic_store_release(&disks, disk);
}

static void table_open_store(GPtrArray *backends)
{
    g_autoptr(GPtrArray) secrets = table_secrets_of(backends);
    g_autoptr(GError) error = NULL;
    g_autoptr(Store) store = NULL;

    has_opened = true;
    if (table_journal() && !archive_open(table_journal(), secrets, &error)) {
        open_error = g_strdup(error->message);
        warn_report("speculation: %s", open_error);
    }
    if ((store = archive_get())) {
        points_retire(store);
    }
}

/* Returns whether any point needs a disk's old blocks. */
static bool table_sync(GPtrArray *backends)
{
    uint64_t limit = 2 * current_machine->ram_size;
    g_autoptr(Store) store = NULL;
    bool is_guarding = false;

    if (!has_opened) {
        table_open_store(backends);
    }
    store = archive_get();
    for (guint i = 0; i < backends->len; i++) {
        PastDisk *disk = table_find(backends->pdata[i]);

        if (disk) {
            table_follow_image(disk);
        } else {
            table_add(backends->pdata[i], store);
            disk = disks;
        }
        limit += disk->seal.size;
        is_guarding |= disk->space;
    }
    archive_set_limit(spec_config->history_limit ?: limit);
    return is_guarding;
}

void table_update(GPtrArray *backends)
{
    bool is_guarding = table_sync(backends);
    g_autoptr(Store) store = archive_get();

    /* If this fails, a crash only makes the points look unfit. */
    if (is_guarding && table_has_points(store)) {
        table_store_seals(store, false);
        store_flush(store);
    }
}

static bool table_knows(GPtrArray *backends)
{
    for (guint i = 0; i < backends->len; i++) {
        if (!table_find(backends->pdata[i])) {
            return false;
        }
    }
    return has_opened;
}

bool table_open(Store **store, Error **errp)
{
    g_autoptr(GPtrArray) backends = disks_list();

    if (!has_opened && (runstate_check(RUN_STATE_INMIGRATE) ||
                        runstate_check(RUN_STATE_FINISH_MIGRATE) ||
                        runstate_check(RUN_STATE_POSTMIGRATE))) {
        error_setg(errp, "the VM has not arrived here, or has left");
        return false;
    }
    if (!table_knows(backends)) {
        table_update(backends);
    }
    if (open_error) {
        error_setg(errp,
                   "%s. Mend that and start the VM again, or give up all "
                   "points with 'specvm forget --all'",
                   open_error);
        return false;
    }
    *store = archive_get();
    return true;
}

const char *table_misfit(void)
{
    FOREACH_DISK(disk)
    {
        if (disk->misfit) {
            return disk->misfit;
        }
    }
    return NULL;
}

static void table_unguard(void)
{
    FOREACH_DISK(disk)
    {
        qatomic_set(&disk->space, 0);
        g_clear_pointer(&disk->misfit, g_free);
    }
}

static bool table_ensure_store(Store **store, Error **errp)
{
    g_autoptr(GPtrArray) backends = disks_list();
    g_autoptr(GPtrArray) secrets = table_secrets_of(backends);
    g_autoptr(SpeculationSchedule) schedule = NULL;
    bool is_open = *store && secrets->len && !store_is_encrypted(*store);

    if (is_open && table_has_points(*store)) {
        error_setg(errp, "the VM now has an encrypted disk, and its points are "
                         "not encrypted. Run 'specvm forget --all' first");
        return false;
    }
    if (*store && !is_open && !archive_has_vanished()) {
        return true;
    }
    schedule = *store ? points_get_schedule(*store) : NULL;
    g_clear_pointer(store, store_unref);
    table_unguard();
    if (!archive_create(table_journal(),
                        secrets->len ? secrets->pdata[0] : NULL, errp)) {
        return false;
    }
    *store = archive_get();
    if (schedule) {
        points_set_schedule(*store, schedule);
    }
    return true;
}

Store *table_prepare_keep(Error **errp)
{
    g_autoptr(Store) store = NULL;
    int ret;

    if (!table_open(&store, errp) || !table_ensure_store(&store, errp)) {
        return NULL;
    }
    /* Until now, putting the right image back would have mended them. */
    if (table_misfit()) {
        ret = points_lose_all(store, table_misfit());
        if (ret < 0) {
            archive_fail(ret, errp);
            return NULL;
        }
        table_unguard();
    }
    FOREACH_DISK(disk)
    {
        disk->size = disk->seal.size;
        qatomic_set(&disk->space, store_space(store, disk->name, true, true));
    }
    table_store_seals(store, false);
    return g_steal_pointer(&store);
}

bool table_remove_store(Error **errp)
{
    if (table_journal() && !archive_remove(table_journal(), errp)) {
        return false;
    }
    archive_close();
    table_unguard();
    g_clear_pointer(&open_error, g_free);
    return true;
}

void table_overwrite(void)
{
    g_autoptr(Store) store = NULL;

    if (table_open(&store, NULL) && store &&
        points_lose_all(store, "a snapshot has been loaded since") < 0) {
        table_remove_store(&error_warn);
    }
}

/* Closing */

static void table_stop_disk(PastDisk *disk, Store *store)
{
    if (store && disk->space && blk_bs(disk->blk)) {
        table_follow_image(disk);
        seal_read_witnesses(&disk->seal, (BdrvChild *)blk_root(disk->blk));
    }
    if (store && disk->space) {
        seal_store(&disk->seal, store, disk->name, false);
    }
}

void table_detach(BlockBackend *blk)
{
    g_autoptr(Store) store = archive_get();
    PastDisk *disk = table_find(blk);

    if (!disk) {
        return;
    }
    blk_drain(blk);
    table_stop_disk(disk, store);
    qatomic_set(&disk->blk, NULL);
    if (store && disk->space) {
        store_flush(store);
    }
}

/* The destination may share the store. */
static int table_follow_migration(NotifierWithReturn *notifier, void *data,
                                  Error **errp)
{
    if (((PrecopyNotifyData *)data)->reason == PRECOPY_NOTIFY_COMPLETE &&
        runstate_check(RUN_STATE_FINISH_MIGRATE) && table_journal() &&
        !open_error) {
        FOREACH_DISK(disk)
        {
            table_detach(disk->blk);
        }
        archive_close();
        has_opened = false;
    }
    return 0;
}

/* No session may begin yet, as while a block job runs. */
static void table_follow_run_state(void *opaque, bool running, RunState state)
{
    g_autoptr(Store) store = NULL;

    if (running && !has_opened && !qemu_in_coroutine()) {
        table_open(&store, NULL);
    }
}

/* Closing an image may write to it. */
static void table_at_exit(void)
{
    g_autoptr(Store) store = archive_get();

    if (table_has_points(store)) {
        table_store_seals(store, true);
    }
    store_flush(store);
    archive_close();
}

void table_shutdown(void)
{
    g_autoptr(Store) store = archive_get();

    if (store && table_journal()) {
        FOREACH_DISK(disk)
        {
            table_stop_disk(disk, store);
        }
        atexit(table_at_exit);
    }
}

void table_init(void)
{
    static NotifierWithReturn migration = { table_follow_migration };

    timer_init_ms(&renew_timer, QEMU_CLOCK_REALTIME, table_renew, NULL);
    table_renew(NULL);
    precopy_add_notifier(&migration);
    qemu_add_vm_change_state_handler(table_follow_run_state, NULL);
}
