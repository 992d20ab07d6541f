/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Copy before write.  A write to a block that the newest cut lacks goes into
 * the journal, so the guest does not wait, and write-back saves the old blocks
 * of a whole turn with one sync.  A replay does the same.  Only between
 * sessions does a guest's write have to wait for that.
 */
#include "qemu/osdep.h"
#include "block/block_int.h"
#include "block/thread-pool.h"
#include "qapi/error.h"
#include "qemu/co-shared-resource.h"
#include "qemu/memalign.h"
#include "system/block-backend.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/archive/chunk.h"
#include "speculation/features/history/disks/guard.h"
#include "speculation/features/history/disks/view.h"
#include "speculation/state/disk/filter/filter.h"
#include "speculation/state/disk/session/guard.h"

#define READS_AT_ONCE 32
/* Their reads need other threads of the same pool. */
#define LONE_THREADS 16
/* Bounds the memory of one save. */
#define BATCH_BLOCKS 262144

typedef struct Guard {
    JournalGuard journal;
    GPtrArray *disks; /* of PastDisk, by the journal's numbers; each may be NULL
                       */
} Guard;

typedef struct PlannedCut {
    Store *store;
    uint64_t id, mark;
} PlannedCut;

/* Taken after the journal's lock, and before the store's. */
static GMutex planned_lock;
static GQueue planned;

void guard_plan_cut(Store *store, uint64_t id, uint64_t mark)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&planned_lock);
    PlannedCut cut = { store, id, mark };

    g_queue_push_tail(&planned, g_memdup2(&cut, sizeof(cut)));
}

static uint64_t guard_pass(JournalGuard *guard, uint64_t mark)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&planned_lock);
    PlannedCut *cut;

    while ((cut = g_queue_peek_head(&planned)) && cut->mark <= mark) {
        store_cut(cut->store, cut->id);
        g_free(g_queue_pop_head(&planned));
    }
    return cut ? cut->mark : UINT64_MAX;
}

void guard_reach(uint64_t mark)
{
    guard_pass(NULL, mark);
}

void guard_abandon_cut(Store *store, uint64_t id)
{
    g_mutex_lock(&planned_lock);
    for (GList *link = planned.head; link; link = link->next) {
        PlannedCut *cut = link->data;

        if (cut->store == store && cut->id == id) {
            g_queue_delete_link(&planned, link);
            g_free(cut);
            break;
        }
    }
    g_mutex_unlock(&planned_lock);
    store_abandon(store, id);
}

/* Sets the keys that @write touches.  Returns false if no point needs any. */
static bool guard_keys(PastDisk *disk, const JournalRequest *write,
                       uint64_t *key, uint64_t *end)
{
    uint32_t space = disk ? qatomic_read(&disk->space) : 0;

    if (!space) {
        return false;
    }
    *key = key_make(space, write->offset / STORE_BLOCK);
    *end = key_make(space,
                    DIV_ROUND_UP(MIN(write->offset + write->length, disk->size),
                                 STORE_BLOCK));
    return *key < *end;
}

static bool guard_lacks(PastDisk *disk, const JournalRequest *write)
{
    g_autoptr(Store) store = NULL;
    uint64_t key, end;

    return guard_keys(disk, write, &key, &end) && (store = archive_get()) &&
           store_find_saved(store, key, end, false) < end;
}

static bool guard_covers(JournalGuard *journal, const JournalRequest *write)
{
    Guard *guard = container_of(journal, Guard, journal);

    return qatomic_read(&planned.length) ||
           guard_lacks(guard->disks->pdata[write->disk], write);
}

/* Saving */

typedef struct Saver {
    Store *store;
    JournalImages *images;
    StoreBatch *batch;
    GHashTable *taken; /* the keys of @batch and of @reads */
    JournalRequest reads[READS_AT_ONCE];
    size_t read_count, count;
    uint64_t keys[CHUNK_BLOCKS];
    uint8_t *data;
} Saver;

static int saver_commit(Saver *saver)
{
    g_autoptr(StoreBatch) batch = g_steal_pointer(&saver->batch);

    g_hash_table_remove_all(saver->taken);
    return batch ? store_save(batch) : 0;
}

static int saver_read(Saver *saver)
{
    size_t reads = saver->read_count, count = saver->count;
    int ret = 0;

    saver->read_count = saver->count = 0;
    if (!reads) {
        return 0;
    }
    saver->images->run(saver->images, saver->reads, reads);
    for (size_t i = 0; i < reads; i++) {
        ret = MIN(ret, saver->reads[i].result);
    }
    saver->batch = saver->batch ?: store_batch_new(saver->store);
    ret = ret
              ?: store_batch_add(saver->batch, saver->keys, count, saver->data,
                                 archive_room(true));
    return ret || store_batch_length(saver->batch) < BATCH_BLOCKS
               ? ret
               : saver_commit(saver);
}

static int saver_add(Saver *saver, PastDisk *disk, uint32_t index, uint64_t key)
{
    JournalRequest *last = &saver->reads[MAX(saver->read_count, 1) - 1];
    uint64_t offset = key_number(key) * STORE_BLOCK;
    size_t length = MIN(disk->size - offset, STORE_BLOCK);
    uint8_t *data;

    if (!g_hash_table_add(saver->taken, GSIZE_TO_POINTER(key))) {
        return 0;
    }
    saver->data =
        saver->data ?: qemu_memalign(STORE_BLOCK, CHUNK_BLOCKS * STORE_BLOCK);
    data = saver->data + saver->count * STORE_BLOCK;
    memset(data + length, 0, STORE_BLOCK - length);
    if (saver->count && saver->keys[saver->count - 1] == key - 1) {
        last->length += length;
    } else {
        saver->reads[saver->read_count++] =
            (JournalRequest){ JOURNAL_READ, index, offset, length, data };
        seal_add_witness(&disk->seal, key_number(key));
    }
    saver->keys[saver->count++] = key;
    return saver->count < CHUNK_BLOCKS && saver->read_count < READS_AT_ONCE
               ? 0
               : saver_read(saver);
}

/* Zeroes over zeroes change nothing, and a trim may cover terabytes of them. */
static int saver_skip_zeroes(Saver *saver, PastDisk *disk, uint32_t index,
                             uint64_t *key, uint64_t *stop)
{
    uint64_t offset = key_number(*key) * STORE_BLOCK;
    JournalRequest probe = { JOURNAL_PROBE, index, offset,
                             MIN((*stop - *key) * STORE_BLOCK,
                                 disk->size - offset) };

    saver->images->run(saver->images, &probe, 1);
    if (probe.result > 0 && probe.length >= STORE_BLOCK) {
        *key = *stop = *key + probe.length / STORE_BLOCK;
    } else {
        *stop = *key + DIV_ROUND_UP(probe.length, STORE_BLOCK);
    }
    return MIN(probe.result, 0);
}

static int saver_add_write(Saver *saver, PastDisk *disk,
                           const JournalRequest *write)
{
    uint64_t key, end;
    int ret = 0;

    if (!guard_keys(disk, write, &key, &end)) {
        return 0;
    }
    while (!ret &&
           (key = store_find_saved(saver->store, key, end, false)) < end) {
        uint64_t stop = end;

        if (write->action != JOURNAL_WRITE) {
            ret = saver_skip_zeroes(saver, disk, write->disk, &key, &stop);
        }
        stop = store_find_saved(saver->store, key,
                                MIN(stop, key + CHUNK_BLOCKS), true);
        for (; !ret && key < stop; key++) {
            ret = saver_add(saver, disk, write->disk, key);
        }
    }
    return ret;
}

static int guard_try_save(Guard *guard, Store *store, JournalImages *images,
                          const JournalRequest *writes, size_t count)
{
    g_autoptr(GHashTable) taken = g_hash_table_new(NULL, NULL);
    g_autofree Saver *saver = g_new(Saver, 1);
    int ret = 0;

    *saver = (Saver){ .store = store, .images = images, .taken = taken };
    for (size_t i = 0; !ret && i < count; i++) {
        ret = saver_add_write(saver, guard->disks->pdata[writes[i].disk],
                              &writes[i]);
    }
    ret = ret ?: saver_read(saver) ?: saver_commit(saver);
    g_clear_pointer(&saver->batch, store_batch_free);
    qemu_vfree(saver->data);
    return ret;
}

/* The guest comes first: points go until there is room, if need be all. */
static int guard_save(JournalGuard *journal, JournalImages *images,
                      const JournalRequest *writes, size_t count)
{
    g_autoptr(Store) store = archive_get();
    unsigned failures = 0;
    int ret;

    if (!store) {
        return 0;
    }
    do {
        ret = guard_try_save(container_of(journal, Guard, journal), store,
                             images, writes, count);
    } while (ret < 0 && points_make_room(store, ret, true, &failures));
    return ret == -ESHUTDOWN ? 0 : ret;
}

static Guard guard_make(GPtrArray *disks)
{
    return (Guard){ { guard_covers, guard_pass, guard_save }, disks };
}

/* Between sessions */

static SharedResource *lone_threads;

typedef struct LoneWrite {
    PastDisk *disk;
    const JournalRequest *write;
} LoneWrite;

static int guard_save_lone(void *opaque)
{
    LoneWrite *lone = opaque;
    ViewImages view = view_images(lone->disk, true);
    g_autoptr(GPtrArray) disks = g_ptr_array_new();
    Guard guard = guard_make(disks);

    g_ptr_array_add(disks, lone->disk);
    return guard_save(&guard.journal, &view.images, lone->write, 1);
}

static bool coroutine_fn guard_co_has_filter(BlockBackend *blk)
{
    BdrvChild *root;

    GRAPH_RDLOCK_GUARD();
    root = (BdrvChild *)blk_root(blk);
    return !root || filter_skip(root) != root;
}

static int coroutine_fn guard_co_write(BlockBackend *blk,
                                       const JournalRequest *write)
{
    LoneWrite lone = { table_find(blk), write };
    int ret;

    if (!lone.disk || !qatomic_read(&lone.disk->space) ||
        guard_co_has_filter(blk) || !guard_lacks(lone.disk, write)) {
        return 0;
    }
    co_get_from_shres(lone_threads, 1);
    ret = thread_pool_submit_co(guard_save_lone, &lone);
    co_put_to_shres(lone_threads, 1);
    return ret;
}

/* Sessions and replays */

static JournalGuard *guard_begin_session(GPtrArray *backends)
{
    static Guard guard;

    table_update(backends);
    g_clear_pointer(&guard.disks, g_ptr_array_unref);
    guard = guard_make(table_list());
    return &guard.journal;
}

static void replayed_disk_free(void *opaque)
{
    g_autofree PastDisk *disk = opaque;

    if (disk) {
        seal_clear(&disk->seal);
        g_free(disk->name);
    }
}

/* NULL if no point needs it, or fits it. */
static PastDisk *replayed_disk_new(Store *store, const char *journal,
                                   const JournalDisk *known,
                                   BlockDriverState *bs)
{
    g_autoptr(Image) image = image_new(bs);
    PastDisk *disk = g_new0(PastDisk, 1);
    g_autofree char *misfit = NULL;

    disk->name = seal_find_disk(store, known->location);
    seal_set_image(&disk->seal, image, journal);
    if (!disk->name ||
        (misfit = seal_check(&disk->seal, store, disk->name, image, NULL))) {
        replayed_disk_free(disk);
        return NULL;
    }
    /* A replay that is repeated goes by the same header. */
    g_free(disk->seal.location);
    disk->seal.location = g_strdup(known->location);
    disk->size = disk->seal.size;
    disk->space = store_space(store, disk->name, true, false);
    return disk;
}

static void guard_renew_seals(Guard *guard)
{
    g_autoptr(Store) store = archive_get();

    for (guint i = 0; i < guard->disks->len; i++) {
        PastDisk *disk = guard->disks->pdata[i];

        if (disk) {
            seal_store(&disk->seal, store, disk->name, false);
        }
    }
    store_flush(store);
}

static bool guard_begin_replay(const char *path, const JournalHeader *header,
                               BlockDriverState **nodes, JournalGuard **result,
                               Error **errp)
{
    g_autoptr(GPtrArray) secrets = table_secrets(nodes, header->disks->len);
    g_autoptr(Store) store = archive_get();
    g_autoptr(GError) error = NULL;
    Guard *guard;

    /* A hotplug looks for a crash's leavings, and finds our own session. */
    if (store) {
        return true;
    }
    /* One that can never be opened has nothing to lose. */
    if (!archive_open(path, secrets, &error) &&
        error->code == JOURNAL_ERROR_IO) {
        error_setg(errp, "%s. Mend that, or remove it", error->message);
        return false;
    }
    store = archive_get();
    if (!store) {
        return true;
    }
    guard = g_new(Guard, 1);
    *guard = guard_make(g_ptr_array_new_with_free_func(replayed_disk_free));
    for (guint i = 0; i < header->disks->len; i++) {
        g_ptr_array_add(guard->disks,
                        nodes[i] ? replayed_disk_new(store, path,
                                                     journal_disk(header, i),
                                                     nodes[i])
                                 : NULL);
    }
    guard_renew_seals(guard);
    *result = &guard->journal;
    return true;
}

static void guard_end_replay(JournalGuard *journal)
{
    g_autofree Guard *guard = container_of(journal, Guard, journal);

    guard_renew_seals(guard);
    g_ptr_array_unref(guard->disks);
    archive_close();
}

static void __attribute__((constructor)) guard_register(void)
{
    static const SpecDiskGuard guard = {
        .begin_session = guard_begin_session,
        .begin_replay = guard_begin_replay,
        .end_replay = guard_end_replay,
        .co_write = guard_co_write,
        .detach = table_detach,
        .overwrite = table_overwrite,
    };

    spec_disk_guard = &guard;
    lone_threads = shres_create(LONE_THREADS);
}
