/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The RAM backend that leaves copy-on-write to the host's specvm-cow module.
 *
 * Each block is a region of the module, which sees every write by itself.  So
 * QEMU's dirty log stays off, and there is nothing to do between checkpoints.
 */
#include "qemu/osdep.h"
#include <sys/ioctl.h>
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "qemu/error-report.h"
#include "speculation/specvm-cow.h"
#include "speculation/state/ram/blocks.h"

/* Views and speculations share the module's ids. */
#define FIRST_VIEW_ID (1ull << 63)
/* A slice of protecting ahead goes in steps, until it has found enough. */
#define STEP_PAGES 4096
#define SLICE_PAGES 2048

#define FOREACH_GUEST_RAM(ram)           \
    QLIST_FOREACH(ram, &spec_rams, next) \
        if (spec_ram_is_in_use(ram))

/* For calls that need no memory, and so fail only if we have made a mistake. */
static size_t module_call(SpecRam *ram, unsigned long request, void *argument)
{
    int ret = ioctl(ram->map.fd, request, argument);

    if (ret < 0) {
        error_report("speculation: %s refused call %lu: %s", SPECVM_COW_DEVICE,
                     _IOC_NR(request), strerror(errno));
        abort();
    }
    return ret;
}

/* A block that has come since a checkpoint lacks it. */
static size_t module_end_checkpoint(SpecRam *ram, unsigned long request,
                                    uint64_t id)
{
    int ret = ioctl(ram->map.fd, request, &id);

    assert(ret >= 0 || errno == ENOENT);
    return MAX(ret, 0);
}

static struct specvm_cow_status module_status(void)
{
    struct specvm_cow_status one, all = {};
    SpecRam *ram;

    FOREACH_GUEST_RAM(ram) {
        module_call(ram, SPECVM_COW_STATUS, &one);
        all.writable += one.writable;
        all.changed += one.changed;
        all.saved += one.saved;
        all.saved_newest += one.saved_newest;
        all.checkpoints = MAX(all.checkpoints, one.checkpoints);
    }
    return all;
}

static const char *module_advice(int error)
{
    switch (error) {
    case ENOENT:
    case ENODEV:
    case ENXIO:
        return "Install specvm-cow-dkms and run 'modprobe specvm-cow'";
    case EACCES:
        return "Add QEMU's user to the group kvm";
    case EPERM:
        return "Allow the device in QEMU's cgroup, as 'specvm enable' does";
    case EPROTO:
        return "Install the specvm-cow-dkms of this release";
    default:
        return "Give the VM less RAM, or QEMU more";
    }
}

static bool module_add(SpecRam *ram, Error **errp)
{
    struct specvm_cow_create create = {
        .version = SPECVM_COW_VERSION,
        .pages = ram->pages,
    };
    int fd = qemu_open_old(SPECVM_COW_DEVICE, O_RDWR);

    if (fd < 0 || ioctl(fd, SPECVM_COW_CREATE, &create)) {
        error_setg(errp,
                   "speculation: ram-backend=module cannot use %s: %s. %s, or "
                   "leave the property out",
                   SPECVM_COW_DEVICE, strerror(errno), module_advice(errno));
        if (fd >= 0) {
            close(fd);
        }
        return false;
    }
    if (!ram_map_init(&ram->map, fd, ram->host, ram->pages * POOL_PAGE_SIZE,
                      errp)) {
        return false;
    }
    ram->changed = bitmap_new(ram->pages);
    return true;
}

static void module_remove(SpecRam *ram)
{
    g_free(ram->changed);
    ram_map_destroy(&ram->map);
}

static int module_discard(SpecRam *ram, size_t page, size_t count)
{
    struct specvm_cow_range range = { page, count };

    if (ioctl(ram->map.fd, SPECVM_COW_DISCARD, &range) && errno != EBUSY) {
        return -errno;
    }
    return 0;
}

static size_t module_protect(SpecRam *ram, size_t page, size_t count)
{
    struct specvm_cow_range range = { page, MIN(count, ram->pages - page) };

    return module_call(ram, SPECVM_COW_PROTECT, &range);
}

/* @cursor counts through all blocks.  Returns false at their end. */
static bool module_protect_slice(size_t *cursor)
{
    size_t start = 0, protected = 0;
    SpecRam *ram;

    FOREACH_GUEST_RAM(ram) {
        size_t end = start + ram->pages;

        for (; *cursor < end; *cursor = MIN(end, *cursor + STEP_PAGES)) {
            if (protected >= SLICE_PAGES) {
                return true;
            }
            protected += module_protect(ram, *cursor - start, STEP_PAGES);
        }
        start = end;
    }
    return false;
}

static bool module_prepare(SpecPrecopy *precopy)
{
    if (precopy->rounds && module_protect_slice(&precopy->cursor)) {
        return true;
    }
    precopy->cursor = 0;
    return spec_precopy_next_round(precopy, module_status().writable);
}

static bool module_settle(Error **errp)
{
    size_t cursor = 0;

    while (module_protect_slice(&cursor)) {
    }
    return true;
}

/* Leaves the result in ram->changed, and tells the watchers of it. */
static void module_take_changed(SpecRam *ram)
{
    struct specvm_cow_bitmap bitmap = {
        .address = (uintptr_t)ram->changed,
        .words = BITS_TO_LONGS(ram->pages),
    };

    module_call(ram, SPECVM_COW_TAKE_CHANGED, &bitmap);
    for (size_t word = 0; spec_ram_is_watched(ram) && word < bitmap.words;
         word++) {
        if (ram->changed[word]) {
            spec_ram_note_written(ram, word, ram->changed[word]);
        }
    }
}

static void module_collect(void)
{
    SpecRam *ram;

    FOREACH_GUEST_RAM(ram) {
        module_protect(ram, 0, ram->pages);
        module_take_changed(ram);
    }
}

static size_t module_count_uncollected(void)
{
    return module_status().changed;
}

static void module_release(uint64_t id)
{
    SpecRam *ram;

    QLIST_FOREACH(ram, &spec_rams, next) {
        module_end_checkpoint(ram, SPECVM_COW_RELEASE, id);
    }
}

static ssize_t module_checkpoint_all(uint64_t id, Error **errp)
{
    size_t protected = 0;
    SpecRam *ram;

    FOREACH_GUEST_RAM(ram) {
        int ret = ioctl(ram->map.fd, SPECVM_COW_CHECKPOINT, &id);

        if (ret < 0) {
            error_setg(errp,
                       "Cannot take a checkpoint of RAM: %s. Commit or fail a "
                       "speculation first",
                       errno == ENOSPC
                           ? "specvm-cow has reached its max_saved_mb"
                           : strerror(errno));
            module_release(id);
            return -1;
        }
        protected += ret;
    }
    return protected;
}

static const unsigned long *module_changed_bits(SpecRam *ram)
{
    return spec_ram_is_in_use(ram) ? ram->changed : NULL;
}

static ssize_t module_checkpoint_and_take(uint64_t id, Error **errp)
{
    ssize_t protected = module_checkpoint_all(id, errp);
    SpecRam *ram;

    if (protected >= 0) {
        FOREACH_GUEST_RAM(ram) {
            module_take_changed(ram);
        }
    }
    return protected;
}

static ssize_t module_checkpoint(uint64_t id, Error **errp)
{
    ssize_t protected = module_checkpoint_and_take(id, errp);

    if (protected >= 0 && spec_page_observer) {
        spec_page_observer(module_changed_bits, NULL);
    }
    return protected;
}

static bool module_keep(uint64_t id, Error **errp)
{
    return module_checkpoint_and_take(id, errp) >= 0;
}

static uint64_t module_hold_view(void)
{
    static uint64_t next_id = FIRST_VIEW_ID;

    return module_checkpoint_all(next_id, NULL) < 0 ? 0 : next_id++;
}

static void module_drop_view(SpecRam *ram, uint64_t view)
{
    module_call(ram, SPECVM_COW_RELEASE, &view);
}

static size_t module_restore(uint64_t id)
{
    size_t restored = 0;
    SpecRam *ram;

    QLIST_FOREACH(ram, &spec_rams, next) {
        size_t pages = module_end_checkpoint(ram, SPECVM_COW_ROLLBACK, id);
        size_t start, end = 0;

        if (!pages) {
            continue;
        }
        restored += pages;
        module_take_changed(ram);
        while ((start = find_next_bit(ram->changed, ram->pages, end)) <
               ram->pages) {
            end = find_next_zero_bit(ram->changed, ram->pages, start);
            spec_dirty_log_invalidate(ram->block, start, end - start);
        }
    }
    return restored;
}

static const void *module_read(SpecRam *ram, uint64_t id, size_t page,
                               void *buffer, bool *changed)
{
    struct specvm_cow_read read = { id, { page, 1 }, (uintptr_t)buffer };

    *changed = module_call(ram, SPECVM_COW_READ, &read);
    return buffer;
}

static size_t module_pinned_pages(void)
{
    struct specvm_cow_status status = module_status();

    return status.saved - status.saved_newest;
}

static void module_query(SpeculationMemoryInfo *info)
{
    struct specvm_cow_status status = module_status();

    info->copy_on_write = status.checkpoints > 0;
    info->private_bytes = status.saved_newest * POOL_PAGE_SIZE;
    info->layer_bytes = (status.saved - status.saved_newest) * POOL_PAGE_SIZE;
}

const SpecRamBackend spec_ram_module = {
    .add = module_add,
    .remove = module_remove,
    .discard = module_discard,
    .prepare = module_prepare,
    .checkpoint = module_checkpoint,
    .restore = module_restore,
    .keep = module_keep,
    .release = module_release,
    .pinned_pages = module_pinned_pages,
    .settle = module_settle,
    .collect = module_collect,
    .count_uncollected = module_count_uncollected,
    .read = module_read,
    .hold_view = module_hold_view,
    .drop_view = module_drop_view,
    .query = module_query,
};
