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
#include "qapi/qapi-types-common.h"
#include "qemu/bitmap.h"
#include "qemu/cutils.h"
#include "qemu/error-report.h"
#include "qemu/madvise.h"
#include "qemu/thread.h"
#include "qemu/units.h"
#include "system/kvm.h"
#include "speculation/core/ram/page-pool.h"
#include "speculation/state/ram/map.h"

#define READ_WRITE (PROT_READ | PROT_WRITE)
#define UNMAP_PIECE (16 * MiB)
/* A template is mapped in up to so many pieces. */
#define TEMPLATE_PIECES 1024

#define PAGEMAP_PRESENT BIT_ULL(63)
#define PAGEMAP_SWAPPED BIT_ULL(62)
#define PAGEMAP_FILE BIT_ULL(61)
#define PAGEMAP_BATCH 4096

typedef struct Mapping {
    uint8_t *start;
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

/* The next data of the file from @at on, or the block's size. */
static size_t map_seek(const RamMap *map, size_t at, int whence)
{
    off_t found = lseek(map->fd, map->offset + at, whence);

    if (found < 0) {
        return whence == SEEK_HOLE || errno == ENXIO ? map->size : at;
    }
    return MIN(found - map->offset, map->size);
}

/* Large holes stay anonymous, since a write would fill them in the file too. */
static bool map_template_at(const RamMap *map, uint8_t *start)
{
    const int flags = MAP_PRIVATE | MAP_NORESERVE | MAP_FIXED;
    size_t piece = pow2ceil(MAX(map->size / TEMPLATE_PIECES, 2 * MiB));

    if (mmap(start, map->size, READ_WRITE, flags | MAP_ANONYMOUS, -1, 0) ==
        MAP_FAILED) {
        return false;
    }
    for (size_t at = 0; map->fd >= 0 && at < map->size; at += piece) {
        size_t data = map_seek(map, at, SEEK_DATA);

        at = data < map->size ? ROUND_DOWN(data, piece) : map->size;
        if (at < map->size &&
            mmap(start + at, MIN(piece, map->size - at), READ_WRITE, flags,
                 map->fd, map->offset + at) == MAP_FAILED) {
            return false;
        }
    }
    qemu_madvise(start, map->size, QEMU_MADV_NOHUGEPAGE);
    if (machine_mem_merge(current_machine)) {
        qemu_madvise(start, map->size, QEMU_MADV_MERGEABLE);
    }
    return true;
}

static bool map_at(const RamMap *map, void *start, int flags)
{
    if (map->is_private ? !map_template_at(map, start)
                        : mmap(start, map->size, READ_WRITE, flags | MAP_FIXED,
                               map->fd, 0) == MAP_FAILED) {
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

/* Linux before 5.13 refuses, and may have unmapped the target by then. */
static bool map_can_move_aside(void)
{
    static OnOffAuto can;

    if (can == ON_OFF_AUTO_AUTO) {
        size_t size = qemu_real_host_page_size();
        void *from =
            mmap(NULL, size, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        void *to =
            mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);

        can = to == MAP_FAILED ? ON_OFF_AUTO_OFF : ON_OFF_AUTO_ON;
        munmap(from, size);
        munmap(to, size);
    }
    return can == ON_OFF_AUTO_ON;
}

/*
 * Moves the page tables of the guest's mapping to @to, which only makes the
 * next step faster.  The range stays mapped, so no other thread can take it.
 */
static void map_move_aside(const RamMap *map, uint8_t *to, RamRange range)
{
    if (map_can_move_aside()) {
        mremap(map->live + range.offset, range.length, range.length,
               MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP,
               to + range.offset);
    }
}

/* Leaves a gap in @from, which any thread may fill. */
static void map_make_live(const RamMap *map, uint8_t *from, RamRange range)
{
    if (mremap(from + range.offset, range.length, range.length,
               MREMAP_MAYMOVE | MREMAP_FIXED,
               map->live + range.offset) == MAP_FAILED) {
        error_report("speculation: cannot remap guest RAM: %s",
                     strerror(errno));
        abort();
    }
}

/* Unmaps what is left of *@mapping. */
static void map_unmap_from(const RamMap *map, uint8_t **mapping, size_t offset)
{
    if (*mapping && offset < map->size) {
        munmap(*mapping + offset, map->size - offset);
    }
    *mapping = NULL;
}

/* In pieces, since a pause that remaps would wait for each. */
static void *map_unmap_thread(void *opaque)
{
    g_autofree Mapping *mapping = opaque;

    for (size_t at = 0; at < mapping->size; at += UNMAP_PIECE) {
        munmap(mapping->start + at, MIN(UNMAP_PIECE, mapping->size - at));
    }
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

void ram_map_init_private(RamMap *map, void *live, size_t size, bool is_hugetlb)
{
    *map = (RamMap){ .live = live, .size = size, .fd = -1, .is_private = true };
    map->is_hugetlb = is_hugetlb;
}

bool ram_map_use_template(RamMap *map, int fd, off_t offset, Error **errp)
{
    assert(map->is_private && map->fd < 0 && !map->base);
    map->fd = qemu_dup(fd);
    map->offset = offset;
    map->is_hugetlb = false;
    if (map->fd < 0 || !map_at(map, map->live, 0)) {
        error_setg_errno(errp, errno, "Cannot map the parent's RAM");
        return false;
    }
    return true;
}

/* Where Linux does not tell, any page may be one. */
static void map_find_anonymous(const RamMap *map, size_t first, size_t end,
                               unsigned long *bits)
{
    int fd = qemu_open_old("/proc/self/pagemap", O_RDONLY);
    g_autofree uint64_t *entries = g_new(uint64_t, PAGEMAP_BATCH);
    size_t origin = (uintptr_t)map->live / POOL_PAGE_SIZE;

    for (size_t page = first; page < end; page += PAGEMAP_BATCH) {
        size_t count = MIN(end - page, PAGEMAP_BATCH);
        bool is_known = pread(fd, entries, count * sizeof(*entries),
                              (origin + page) * sizeof(*entries)) ==
                        count * sizeof(*entries);

        for (size_t i = 0; i < count; i++) {
            if (!is_known ||
                (entries[i] & (PAGEMAP_PRESENT | PAGEMAP_SWAPPED) &&
                 !(entries[i] & PAGEMAP_FILE))) {
                set_bit(page + i, bits);
            }
        }
    }
    if (fd >= 0) {
        close(fd);
    }
}

void ram_map_find_copies(const RamMap *map, size_t first, size_t end,
                         unsigned long *bits)
{
    if (!map->is_hugetlb) {
        map_find_anonymous(map, first, end, bits);
        return;
    }
    /* Linux has them all as a rule, and does not show one that it is moving. */
    for (size_t page = first; page < end; page++) {
        if (!buffer_is_zero(map->live + page * POOL_PAGE_SIZE,
                            POOL_PAGE_SIZE)) {
            set_bit(page, bits);
        }
    }
}

void ram_map_find_data(const RamMap *map, unsigned long *bits)
{
    size_t data, hole = 0;

    if (map->is_hugetlb) {
        bitmap_set(bits, 0, map->size / POOL_PAGE_SIZE);
        return;
    }
    while (map->fd >= 0 && hole < map->size &&
           (data = map_seek(map, hole, SEEK_DATA)) < map->size) {
        hole = map_seek(map, data, SEEK_HOLE);
        bitmap_set(bits, data / POOL_PAGE_SIZE, (hole - data) / POOL_PAGE_SIZE);
    }
    if (map->is_private) {
        ram_map_find_copies(map, 0, map->size / POOL_PAGE_SIZE, bits);
    }
}

void ram_map_drop_base(RamMap *map)
{
    map_unmap_later(g_steal_pointer(&map->base), map->size);
    map->private_end = 0;
}

void ram_map_destroy(RamMap *map)
{
    map_unmap_from(map, &map->base, map->private_start);
    map_unmap_from(map, &map->spare, map->private_end);
    map_unmap_from(map, &map->trash, 0);
    if (map->fd >= 0) {
        close(map->fd);
    }
}

void *ram_map_view(const RamMap *map)
{
    return map_elsewhere(map, MAP_SHARED);
}

bool ram_map_prepare_private(RamMap *map, Error **errp)
{
    if (!map->is_private) {
        map->spare = map_elsewhere(map, MAP_PRIVATE | MAP_NORESERVE);
    }
    map->base = map->spare || map->is_private ? ram_map_view(map) : NULL;
    if (!map->base) {
        error_setg_errno(errp, errno,
                         "Cannot make guest RAM copy-on-write. Raise QEMU's "
                         "address space limit, or let the host overcommit");
        map_unmap_from(map, &map->spare, 0);
        return false;
    }
    /* Or one write would cost KVM its mappings of the 511 pages around it. */
    if (kvm_enabled() && map->spare) {
        qemu_madvise(map->spare, map->size, QEMU_MADV_NOHUGEPAGE);
    }
    return true;
}

void ram_map_grow_private(RamMap *map, size_t slice)
{
    RamRange range = { map->private_end,
                       MIN(slice, map->size - map->private_end) };

    if (!map->is_private) {
        map_move_aside(map, map->base, range);
        map_make_live(map, map->spare, range);
    }
    map->private_end += range.length;
    if (map->private_end == map->size) {
        map->spare = NULL;
    }
}

void ram_map_shrink_private(RamMap *map, size_t slice)
{
    RamRange range = { map->private_start,
                       MIN(slice, map->private_end - map->private_start) };

    map_unmap_from(map, &map->spare, map->private_end);
    if (!range.offset && range.length > QEMU_VMALLOC_ALIGN) {
        map->trash = map_reserve(map->size);
    }
    if (map->trash) {
        map_move_aside(map, map->trash, range);
    }
    if (range.length) {
        map_make_live(map, map->base, range);
    }
    map->private_start += range.length;
    if (map->private_start < map->private_end) {
        return;
    }
    map_unmap_from(map, &map->base, map->private_end);
    map->private_start = map->private_end = 0;
    if (map->trash) {
        map_unmap_later(g_steal_pointer(&map->trash), map->size);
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
    size_t start = MAX(offset, map->private_start);
    size_t end = MIN(offset + length, map->private_end);

    if (map->is_private) {
        return madvise(map->live + offset, length, MADV_DONTNEED) ||
                       (map->base &&
                        madvise(map->base + offset, length, MADV_DONTNEED))
                   ? -errno
                   : 0;
    }
    if (fallocate(map->fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset,
                  length)) {
        return -errno;
    }
    if (start < end) {
        ram_map_drop_private(map, start, end - start);
    }
    return 0;
}
