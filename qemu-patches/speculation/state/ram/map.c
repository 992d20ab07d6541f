/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The host mappings of one RAM block.
 *
 * Unmapping takes time for every page that was touched, whereas mremap()
 * moves whole page tables between equally aligned addresses.  So a mapping is
 * always moved out of the way before another takes its place.
 */
#include "qemu/osdep.h"
#include <sys/syscall.h>
#include "hw/boards.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "qemu/madvise.h"
#include "qemu/thread.h"
#include "speculation/state/ram/map.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)

typedef struct Mapping {
    void *start;
    size_t size;
} Mapping;

/* Returns inaccessible address space that is aligned as RAM blocks are. */
static void *map_reserve(size_t size)
{
    size_t align = QEMU_VMALLOC_ALIGN;
    uint8_t *area = mmap(NULL, size + align, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    uint8_t *start = QEMU_ALIGN_PTR_UP(area, align);

    if (area == MAP_FAILED) {
        return NULL;
    }
    if (start != area) {
        munmap(area, start - area);
    }
    munmap(start + size, area + align - start);
    return start;
}

static bool map_at(const RamMap *map, void *start, int flags)
{
    if (mmap(start, map->size, READ_WRITE, flags | MAP_FIXED, map->fd, 0) ==
        MAP_FAILED) {
        return false;
    }
    qemu_madvise(start, map->size, QEMU_MADV_DONTFORK);
    if (!machine_dump_guest_core(current_machine)) {
        qemu_madvise(start, map->size, QEMU_MADV_DONTDUMP);
    }
    return true;
}

static void *map_elsewhere(const RamMap *map, int flags)
{
    void *start = map_reserve(map->size);

    if (start && !map_at(map, start, flags)) {
        int saved_errno = errno;

        munmap(start, map->size);
        errno = saved_errno;
        return NULL;
    }
    return start;
}

/*
 * Moves the page tables of the guest's mapping to @to.  The range stays
 * mapped, so no other thread can take it.  Kernels before 5.13 refuse, which
 * only makes the next step slower.
 */
static void map_move_aside(const RamMap *map, void *to)
{
    mremap(map->live, map->size, map->size,
           MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, to);
}

static void map_make_live(const RamMap *map, void *from)
{
    if (mremap(from, map->size, map->size, MREMAP_MAYMOVE | MREMAP_FIXED,
               map->live) == MAP_FAILED) {
        error_report("speculation: cannot remap guest RAM: %s",
                     strerror(errno));
        abort();
    }
}

static void *map_unmap_thread(void *opaque)
{
    g_autofree Mapping *mapping = opaque;

    munmap(mapping->start, mapping->size);
    return NULL;
}

static void map_unmap_later(void *start, size_t size)
{
    Mapping *mapping = g_new(Mapping, 1);
    QemuThread thread;

    *mapping = (Mapping){ start, size };
    qemu_thread_create(&thread, "spec-unmap", map_unmap_thread, mapping,
                       QEMU_THREAD_DETACHED);
}

bool ram_map_init(RamMap *map, int fd, void *live, size_t size, Error **errp)
{
    *map = (RamMap){ .live = live, .size = size, .fd = fd };
    if (!map_at(map, live, MAP_SHARED)) {
        error_setg_errno(errp, errno, "speculation: cannot map guest RAM");
        close(map->fd);
        return false;
    }
    return true;
}

void ram_map_destroy(RamMap *map)
{
    if (map->base) {
        munmap(map->base, map->size);
    }
    close(map->fd);
}

bool ram_map_make_private(RamMap *map, Error **errp)
{
    void *private = map_elsewhere(map, MAP_PRIVATE | MAP_NORESERVE);
    void *base = private ? map_elsewhere(map, MAP_SHARED) : NULL;

    if (!base) {
        error_setg_errno(errp, errno,
                         "Cannot make guest RAM copy-on-write. Raise QEMU's "
                         "address space limit, or let the host overcommit");
        if (private) {
            munmap(private, map->size);
        }
        return false;
    }
    map_move_aside(map, base);
    map_make_live(map, private);
    map->base = base;
    return true;
}

void ram_map_make_shared(RamMap *map)
{
    void *private =
        map->size > QEMU_VMALLOC_ALIGN ? map_reserve(map->size) : NULL;

    if (private) {
        map_move_aside(map, private);
    }
    map_make_live(map, g_steal_pointer(&map->base));
    if (private) {
        map_unmap_later(private, map->size);
    }
}

void ram_map_drop_private(RamMap *map, size_t offset, size_t length)
{
    if (madvise(map->live + offset, length, MADV_DONTNEED)) {
        memcpy(map->live + offset, map->base + offset, length);
    }
}

/* Linux takes this advice in bulk from 6.13 on. */
static bool map_drop_at_once(RamMap *map, const RamRange *ranges, size_t count)
{
    static int self = -1;
    g_autofree struct iovec *iov = g_new(struct iovec, count);
    ssize_t bytes = 0;

    if (self < 0) {
        self = syscall(SYS_pidfd_open, getpid(), 0);
    }
    for (size_t i = 0; i < count; i++) {
        iov[i].iov_base = map->live + ranges[i].offset;
        iov[i].iov_len = ranges[i].length;
        bytes += ranges[i].length;
    }
    return syscall(SYS_process_madvise, self, iov, count, MADV_DONTNEED, 0) ==
           bytes;
}

void ram_map_drop_ranges(RamMap *map, const RamRange *ranges, size_t count)
{
    if (count > 1 && map_drop_at_once(map, ranges, count)) {
        return;
    }
    for (size_t i = 0; i < count; i++) {
        ram_map_drop_private(map, ranges[i].offset, ranges[i].length);
    }
}

int ram_map_zero(RamMap *map, size_t offset, size_t length)
{
    if (fallocate(map->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset,
                  length)) {
        return -errno;
    }
    if (map->base) {
        ram_map_drop_private(map, offset, length);
    }
    return 0;
}
