/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The intervals that have yet to pass, and their views.
 *
 * A checkpoint of the portable backend has to copy the changed pages anyway.
 * It copies them into the view, where neighbours stay together, and its layer
 * borrows them from there.
 */
#include "qemu/osdep.h"
#include "exec/ramblock.h"
#include "qemu/bitops.h"
#include "qemu/cutils.h"
#include "speculation/features/verify/intervals.h"
#include "speculation/gate/observers.h"
#include "speculation/state/disk/filter/observers.h"
#include "speculation/state/disk/stream.h"
#include "speculation/state/ram/blocks.h"

typedef struct PageRun {
    SpecRam *ram;
    size_t page;
    size_t count;
    size_t place; /* in the view */
} PageRun;

static int slot;
static unsigned closed_count;
static uint64_t open_id;
static View *next_view;
static GArray *taken_runs; /* between the two halves of a checkpoint */

/* Disks may write from iothreads. */
static GMutex lock;
static View *open_view; /* changes only while they are drained */
static GPtrArray *disk_names;

/* Any thread. */
static void intervals_note_write(const JournalRequest *write)
{
    if (qatomic_read(&open_view)) {
        g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

        if (open_view) {
            view_add(open_view, write->data ? VIEW_WRITE : VIEW_ERASURE,
                     write->disk < disk_names->len
                         ? disk_names->pdata[write->disk]
                         : "unplugged",
                     write->offset, write->data, write->length);
        }
    }
}

/* Leaves out what @marks let go at once, on an exempt channel. */
static void intervals_note_output(const SpecChannel *channel, Marks marks,
                                  const void *data, size_t length)
{
    SpeculationChannelKind kind = channel->kind;

    if (open_view && length && marks.of[MARK_EXPLICIT] &&
        kind != SPECULATION_CHANNEL_KIND_EVENT &&
        kind != SPECULATION_CHANNEL_KIND_DISPLAY &&
        kind != SPECULATION_CHANNEL_KIND_AUDIO) {
        g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

        view_add(open_view,
                 kind == SPECULATION_CHANNEL_KIND_NET ? VIEW_PACKET
                                                      : VIEW_BYTES,
                 channel->name, 0, data, length);
    }
}

static void intervals_copy_run(SpecRam *ram, size_t page, size_t end)
{
    size_t before = page ? INTERVAL_MARGIN : 0;
    size_t after = end < ram->pages ? INTERVAL_MARGIN : 0;
    size_t offset = page * POOL_PAGE_SIZE - before;
    PageRun run = { ram, page, end - page };

    run.place = before + view_add(open_view, VIEW_MEMORY, ram->block->idstr,
                                  offset, ram->host + offset,
                                  before + run.count * POOL_PAGE_SIZE + after);
    g_array_append_val(taken_runs, run);
}

static void runs_foreach_page(GArray *runs, View *view,
                              void (*visit)(SpecRam *, size_t, const void *))
{
    for (guint i = 0; visit && i < runs->len; i++) {
        PageRun *run = &g_array_index(runs, PageRun, i);

        for (size_t n = 0; n < run->count; n++) {
            visit(run->ram, run->page + n,
                  view_at(view, run->place + n * POOL_PAGE_SIZE));
        }
    }
}

static void intervals_take_pages(const unsigned long *(*changed)(SpecRam *ram),
                                 void (*lend)(SpecRam *ram, size_t page,
                                              const void *copy))
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);
    SpecRam *ram;

    taken_runs = g_array_new(false, false, sizeof(PageRun));
    QLIST_FOREACH(ram, &spec_rams, next) {
        const unsigned long *bits = changed(ram);
        size_t page, end = 0;

        while (bits &&
               (page = find_next_bit(bits, ram->pages, end)) < ram->pages) {
            end = find_next_zero_bit(bits, ram->pages, page);
            intervals_copy_run(ram, page, end);
        }
    }
    view_finish(open_view);
    runs_foreach_page(taken_runs, open_view, lend);
}

/* A virtio disk belongs to a child of the device that has the id. */
static char *intervals_name_disk(uint32_t disk)
{
    static const char parent[] = "/machine/peripheral/";
    g_autofree char *path = spec_disk_stream_name(disk);
    const char *id;

    return strstart(path, parent, &id) ? g_strndup(id, strcspn(id, "/"))
                                       : g_steal_pointer(&path);
}

bool intervals_prepare(Error **errp)
{
    if (!disk_names) {
        disk_names = g_ptr_array_new_with_free_func(g_free);
        for (uint32_t disk = 0; disk < spec_disk_stream_count(); disk++) {
            g_ptr_array_add(disk_names, intervals_name_disk(disk));
        }
    }
    next_view = next_view ?: view_new(errp);
    return next_view;
}

static void intervals_set_open(uint64_t id, View *view)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

    open_id = id;
    qatomic_set(&open_view, view);
    spec_page_observer = view ? intervals_take_pages : NULL;
}

static Interval *interval_from(Speculation *speculation)
{
    while (speculation && !speculation->slots[slot]) {
        speculation = QTAILQ_NEXT(speculation, next);
    }
    return speculation ? speculation->slots[slot] : NULL;
}

static Interval *interval_if_closed(Interval *interval)
{
    return interval && interval->runs ? interval : NULL;
}

Interval *intervals_first_closed(void)
{
    return interval_if_closed(interval_from(QTAILQ_FIRST(&spec_open)));
}

Interval *intervals_next_closed(Interval *interval)
{
    return interval_if_closed(
        interval_from(QTAILQ_NEXT(interval->speculation, next)));
}

void intervals_open(uint64_t id)
{
    Interval *interval = g_new(Interval, 1);

    if (open_id) {
        Interval *before = spec_open_lookup(open_id)->slots[slot];

        assert(taken_runs);
        before->runs = g_steal_pointer(&taken_runs);
        closed_count++;
    }
    *interval = (Interval){
        .id = id,
        .speculation = spec_open_lookup(id),
        .view = g_steal_pointer(&next_view),
    };
    interval->speculation->slots[slot] = interval;
    intervals_set_open(id, interval->view);
}

static void interval_free(void *opaque)
{
    Interval *interval = opaque;

    if (interval->runs) {
        runs_foreach_page(interval->runs, interval->view,
                          spec_ram()->take_back);
        g_array_unref(interval->runs);
        closed_count--;
    } else {
        intervals_set_open(0, NULL);
    }
    /* The controller may still be reading one that is closed and undone. */
    view_free(interval->view, !interval->runs || interval->has_passed);
    g_free(interval);
}

static void intervals_forget_up_to(uint64_t id)
{
    Interval *interval;

    while ((interval = interval_from(QTAILQ_FIRST(&spec_open))) &&
           interval->id <= id) {
        g_clear_pointer(&interval->speculation->slots[slot], interval_free);
    }
}

void intervals_pass(uint64_t id)
{
    FOREACH_CLOSED_INTERVAL(interval) {
        interval->has_passed = interval->id <= id;
    }
    /* First: a page that no checkpoint needs any more is cheap to take back. */
    spec_explicit_pass(id);
    intervals_forget_up_to(id);
}

void intervals_end(void)
{
    intervals_forget_up_to(UINT64_MAX);
    if (next_view) {
        view_free(g_steal_pointer(&next_view), false);
    }
    view_trim_spares();
    g_clear_pointer(&disk_names, g_ptr_array_unref);
}

uint64_t intervals_oldest_id(void)
{
    Interval *oldest = intervals_first_closed();

    return oldest ? oldest->id : open_id;
}

unsigned intervals_closed_count(void)
{
    return closed_count;
}

uint64_t intervals_open_id(void)
{
    return open_id;
}

bool intervals_open_is_empty(void)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

    return !open_view || view_is_empty(open_view);
}

size_t intervals_open_bytes(void)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

    return open_view ? view_size(open_view) : 0;
}

size_t intervals_bytes(void)
{
    size_t bytes = intervals_open_bytes();

    FOREACH_CLOSED_INTERVAL(interval) {
        bytes += view_size(interval->view);
    }
    return bytes;
}

void intervals_init(void)
{
    static SpecGateObserver observer = { .output = intervals_note_output };

    spec_gate_observe(&observer);
    slot = spec_open_add_slot(interval_free);
    spec_disk_observe_writes(intervals_note_write);
}
