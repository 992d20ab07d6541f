/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Makes the portable backend's RAM copy-on-write, and shared again. */
#include "qemu/osdep.h"
#include "exec/memory.h"
#include "qemu/bitmap.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "system/kvm.h"
#include "speculation/state/pause.h"
#include "speculation/state/ram/huge-pages.h"
#include "speculation/state/ram/portable.h"
#include "speculation/state/ram/prefault.h"
#include "speculation/state/ram/remap.h"
#include "speculation/state/x86/x86.h"

/* A slice costs KVM 500 times as much in small pages as in huge ones. */
#define KVM_SLICE (4 * MiB)
#define KVM_STEP_NS (500 * SCALE_US)
/* Without KVM each slice costs the same, and is one step. */
#define PLAIN_SLICE (128 * MiB)
#define MAX_GAP_NS (2 * SCALE_MS)
#define STEP_TRIES 16

/* Does the slices of a step that began at @began_ns, or with 0 all of them. */
typedef bool RemapWork(int64_t began_ns, Error **errp);

static bool has_begun, is_sharing;
static int64_t next_step_ns;

bool spec_remap_has_begun(void)
{
    return has_begun;
}

bool spec_remap_is_sharing(void)
{
    return is_sharing;
}

static size_t remap_slice(void)
{
    return kvm_enabled() ? KVM_SLICE : PLAIN_SLICE;
}

/* The dearer it was to get as far as the slices, the fewer steps there are. */
static int64_t remap_deadline_ns(int64_t began_ns)
{
    int64_t now_ns = get_clock();

    if (!began_ns) {
        return INT64_MAX;
    }
    return kvm_enabled() ? now_ns + MAX(KVM_STEP_NS, now_ns - began_ns) : 0;
}

/* Towards copy-on-write */

static bool remap_is_growing(const SpecRam *ram)
{
    return ram->map.private_end < ram->map.size;
}

/* Blocks that no device uses are not logged, and nothing writes to them. */
static bool remap_is_all_private(void)
{
    SpecRam *ram;

    if (spec_ram_has_checkpoint()) {
        return true; /* no device can have come since */
    }
    QLIST_FOREACH(ram, &spec_rams, next) {
        if (ram->layers ? remap_is_growing(ram) : spec_ram_is_in_use(ram)) {
            return false;
        }
    }
    return has_begun && !is_sharing;
}

/* Needs no pause. */
static bool remap_set_up(Error **errp)
{
    bool has_added = false;
    SpecRam *ram;

    if (!has_begun && !spec_dirty_log_start(errp)) {
        return false;
    }
    has_begun = true;
    QLIST_FOREACH(ram, &spec_rams, next) {
        if (!ram->layers && spec_ram_is_in_use(ram)) {
            if (!spec_ram_start_layers(ram, errp)) {
                return false;
            }
            has_added = true;
        }
    }
    /* KVM's log starts with all pages, and clears only what it has told. */
    if (has_added) {
        spec_dirty_log_sync();
    }
    return true;
}

static void remap_grow(SpecRam *ram)
{
    size_t start = ram->map.private_end, first, end;

    ram_map_grow_private(&ram->map, remap_slice());
    first = start / POOL_PAGE_SIZE;
    end = ram->map.private_end / POOL_PAGE_SIZE;
    /* What the log says of the slice so far is in the base, or found next. */
    spec_ram_collect_range(ram, first, end, &(PageSet){});
    if (ram->map.is_private) {
        ram_map_find_copies(&ram->map, first, end, ram->dirty.bits);
        ram->dirty.count +=
            bitmap_count_one_with_offset(ram->dirty.bits, first, end - first);
    } else {
        spec_prefault_add(ram->host + start, ram->map.private_end - start);
    }
}

static bool remap_make_private(int64_t began_ns, Error **errp)
{
    int64_t until_ns = remap_deadline_ns(began_ns);
    SpecRam *ram;

    if (!spec_x86_check_remap(errp)) {
        return false;
    }
    FOREACH_LAYERED_RAM(ram) {
        while (remap_is_growing(ram)) {
            remap_grow(ram);
            if (remap_is_growing(ram) && get_clock() >= until_ns) {
                return true;
            }
        }
    }
    return true;
}

/* And back */

static bool remap_has_private(void)
{
    SpecRam *ram;

    FOREACH_LAYERED_RAM(ram) {
        if (ram->map.private_end) {
            return true;
        }
    }
    return false;
}

static void remap_shrink(SpecRam *ram)
{
    size_t start = ram->map.private_start;
    size_t length = MIN(remap_slice(), ram->map.private_end - start);

    if (ram->map.is_private) {
        ram_map_drop_base(&ram->map);
        return;
    }
    spec_ram_update_base(ram, start / POOL_PAGE_SIZE,
                         (start + length) / POOL_PAGE_SIZE);
    ram_map_shrink_private(&ram->map, remap_slice());
    /* Huge pages wait for the log's end, and a watcher would get all again. */
    if (!huge_pages_cover(ram->huge_pages, start, length) &&
        !spec_ram_is_watched(ram)) {
        spec_prefault_add(ram->host + start, length);
    }
}

static bool remap_make_shared(int64_t began_ns, Error **errp)
{
    int64_t until_ns;
    SpecRam *ram;

    if (remap_has_private() && !spec_x86_check_remap(errp)) {
        return false;
    }
    assert(!spec_ram_has_checkpoint());
    is_sharing = true;
    spec_dirty_log_sync();
    until_ns = remap_deadline_ns(began_ns);
    FOREACH_LAYERED_RAM(ram) {
        while (ram->map.base) {
            remap_shrink(ram);
            if (ram->map.base && get_clock() >= until_ns) {
                return true;
            }
        }
        spec_ram_free_layers(ram);
    }
    is_sharing = false;
    return true;
}

/* Needs no pause. */
static void remap_end(void)
{
    SpecRam *ram;

    has_begun = false;
    spec_ram_free_buffers();
    spec_dirty_log_stop();
    /* Only now does KVM map huge pages. */
    spec_prefault_cancel();
    QLIST_FOREACH(ram, &spec_rams, next) {
        spec_prefault_add(ram->host, ram->map.size);
    }
}

/* Steps */

/* The guest gets as much time as the last step has taken. */
static int64_t remap_begin_step(void)
{
    int64_t gap_ns = next_step_ns - get_clock();

    if (gap_ns > 0) {
        bql_unlock();
        g_usleep(gap_ns / SCALE_US);
        bql_lock();
    }
    return get_clock();
}

static void remap_end_step(int64_t began_ns)
{
    int64_t now_ns = get_clock();

    next_step_ns = now_ns + MIN(now_ns - began_ns, MAX_GAP_NS);
}

static bool remap_step(RemapWork *work, Error **errp)
{
    int64_t began_ns = remap_begin_step();
    bool ok;

    spec_pause_begin();
    spec_pause_drain();
    ok = work(began_ns, errp);
    spec_pause_end();
    remap_end_step(began_ns);
    return ok;
}

/* A guest's own VM may refuse a step, and there are thousands of them. */
static bool remap_try_step(RemapWork *work, Error **errp)
{
    for (int i = 1; i < STEP_TRIES; i++) {
        if (remap_step(work, NULL)) {
            return true;
        }
    }
    return remap_step(work, errp);
}

bool spec_remap_step_prefault(void)
{
    int64_t began_ns;

    /* KVM would map shared pages as writable, and so log them all. */
    if (!has_begun && global_dirty_tracking) {
        spec_prefault_cancel();
    }
    if (!spec_prefault_is_pending()) {
        return false;
    }
    began_ns = remap_begin_step();
    spec_prefault_some(KVM_STEP_NS);
    remap_end_step(began_ns);
    return true;
}

bool spec_remap_step_shared(Error **errp)
{
    if (!remap_try_step(remap_make_shared, errp)) {
        return false;
    }
    if (!is_sharing) {
        remap_end();
    }
    return true;
}

bool spec_remap_step_private(void)
{
    if (is_sharing) {
        return spec_remap_step_shared(NULL);
    }
    if (!has_begun) {
        spec_prefault_cancel();
    }
    return spec_remap_step_prefault() ||
           (!remap_is_all_private() && remap_set_up(NULL) &&
            remap_try_step(remap_make_private, NULL));
}

bool spec_remap_finish_private(Error **errp)
{
    return remap_is_all_private() ||
           ((!is_sharing || remap_make_shared(0, errp)) && remap_set_up(errp) &&
            remap_make_private(0, errp));
}
