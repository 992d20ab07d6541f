/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Gathers the memfd of a RAM block into huge pages, as the guest fills it. */
#include "qemu/osdep.h"
#include "qemu/bitmap.h"
#include "qemu/thread.h"
#include "qemu/units.h"
#include "speculation/core/ram/page-pool.h"
#include "speculation/state/ram/dirty-log.h"
#include "speculation/state/ram/huge-pages.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define HUGE_SIZE (2 * MiB)
#define SMALL_PAGES (HUGE_SIZE / POOL_PAGE_SIZE)
/* A huge page fills the holes in its range, so it waits until there are few. */
#define MIN_RESIDENT (SMALL_PAGES * 3 / 4)
#define MIN_BLOCK_SIZE (64 * MiB)
#define SCAN_INTERVAL_MS 1000
/* It doubles up to this while the host refuses every huge page. */
#define MAX_SCAN_INTERVAL_MS 64000

struct HugePages {
    const RamMap *map;
    uint8_t *view; /* the guest's own mapping changes under this thread */
    unsigned long *gathered; /* atomic; a bit for each huge page */
    bool stopping;           /* atomic */
    QemuSemaphore wake;
    QemuThread thread;
};

typedef struct Scan {
    bool has_gathered;
    bool has_missed;
} Scan;

/* While KVM logs writes it maps no huge page, and would only lose mappings. */
static bool huge_may_work(HugePages *huge)
{
    return !qatomic_read(&huge->stopping) && !spec_dirty_log_is_wanted();
}

static bool huge_is_worth_it(uint8_t *start)
{
    unsigned char resident[SMALL_PAGES];
    size_t count = 0;

    if (mincore(start, HUGE_SIZE, resident)) {
        return false;
    }
    for (size_t i = 0; i < SMALL_PAGES; i++) {
        count += resident[i] & 1;
    }
    return count >= MIN_RESIDENT;
}

static Scan huge_scan(HugePages *huge)
{
    size_t count = huge->map->size / HUGE_SIZE;
    Scan scan = {};

    for (size_t i = 0;
         (i = find_next_zero_bit(huge->gathered, count, i)) < count; i++) {
        off_t data = lseek(huge->map->fd, i * HUGE_SIZE, SEEK_DATA);
        uint8_t *start;

        if (data < 0 || (i = data / HUGE_SIZE) >= count) {
            break;
        }
        if (!huge_may_work(huge)) {
            scan.has_missed = true;
            break;
        }
        start = huge->view + i * HUGE_SIZE;
        if (test_bit(i, huge->gathered) || !huge_is_worth_it(start)) {
            continue;
        }
        if (!madvise(start, HUGE_SIZE, MADV_COLLAPSE)) {
            scan.has_gathered = true;
            set_bit_atomic(i, huge->gathered);
            /* Or it would count twice in QEMU's RSS. */
            madvise(start, HUGE_SIZE, MADV_DONTNEED);
        } else {
            /* Most causes pass, such as a page that the guest is faulting on.
             */
            scan.has_missed = true;
            if (errno == ENOMEM) {
                break;
            }
        }
    }
    return scan;
}

static void *huge_thread(void *opaque)
{
    HugePages *huge = opaque;
    int interval_ms = SCAN_INTERVAL_MS;
    blkcnt_t scanned_blocks = 0;
    struct stat file;
    Scan last = {};

    while (qemu_sem_timedwait(&huge->wake, interval_ms)) {
        if (huge_may_work(huge) && !fstat(huge->map->fd, &file) &&
            (last.has_missed || file.st_blocks != scanned_blocks)) {
            scanned_blocks = file.st_blocks;
            last = huge_scan(huge);
            interval_ms = last.has_missed && !last.has_gathered
                              ? MIN(2 * interval_ms, MAX_SCAN_INTERVAL_MS)
                              : SCAN_INTERVAL_MS;
        }
    }
    return NULL;
}

HugePages *huge_pages_start(const RamMap *map)
{
    uint8_t *view = map->size >= MIN_BLOCK_SIZE ? ram_map_view(map) : NULL;
    HugePages *huge;

    if (!view) {
        return NULL;
    }
    huge = g_new0(HugePages, 1);
    huge->map = map;
    huge->view = view;
    huge->gathered = bitmap_new(DIV_ROUND_UP(map->size, HUGE_SIZE));
    qemu_sem_init(&huge->wake, 0);
    qemu_thread_create(&huge->thread, "spec-huge", huge_thread, huge,
                       QEMU_THREAD_JOINABLE);
    return huge;
}

void huge_pages_stop(HugePages *huge)
{
    qatomic_set(&huge->stopping, true);
    qemu_sem_post(&huge->wake);
    qemu_thread_join(&huge->thread);
    qemu_sem_destroy(&huge->wake);
    munmap(huge->view, huge->map->size);
    g_free(huge->gathered);
    g_free(huge);
}

bool huge_pages_cover(const HugePages *huge, size_t offset, size_t length)
{
    size_t end = DIV_ROUND_UP(offset + length, HUGE_SIZE);

    return huge &&
           find_next_zero_bit(huge->gathered, end, offset / HUGE_SIZE) >= end;
}

void huge_pages_note_split(HugePages *huge, size_t offset, size_t length)
{
    size_t first = offset / HUGE_SIZE;

    bitmap_test_and_clear_atomic(huge->gathered, first,
                                 DIV_ROUND_UP(offset + length, HUGE_SIZE) -
                                     first);
}
