/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The epochs that have yet to pass, and their views.
 *
 * A checkpoint of the portable backend has to copy the changed pages anyway.
 * It copies them into the view, where neighbours stay together, and its layer
 * borrows them from there.
 */
#include "qemu/osdep.h"
#include "exec/ramblock.h"
#include "qemu/bitops.h"
#include "qemu/cutils.h"
#include "speculation/features/verify/epochs.h"
#include "speculation/gate/observers.h"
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

void spec_epochs_note_write(const JournalRequest *write)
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
static void epochs_note_output(const SpecChannel *channel, Marks marks,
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

static void epochs_copy_run(SpecRam *ram, size_t page, size_t end)
{
    size_t before = page ? EPOCH_MARGIN : 0;
    size_t after = end < ram->pages ? EPOCH_MARGIN : 0;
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

static void epochs_take_pages(const unsigned long *(*changed)(SpecRam *ram),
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
            epochs_copy_run(ram, page, end);
        }
    }
    view_finish(open_view);
    runs_foreach_page(taken_runs, open_view, lend);
}

/* A virtio disk belongs to a child of the device that has the id. */
static char *epochs_name_disk(uint32_t disk)
{
    static const char parent[] = "/machine/peripheral/";
    g_autofree char *path = spec_disk_stream_name(disk);
    const char *id;

    return strstart(path, parent, &id) ? g_strndup(id, strcspn(id, "/"))
                                       : g_steal_pointer(&path);
}

bool spec_epochs_prepare(Error **errp)
{
    if (!disk_names) {
        disk_names = g_ptr_array_new_with_free_func(g_free);
        for (uint32_t disk = 0; disk < spec_disk_stream_count(); disk++) {
            g_ptr_array_add(disk_names, epochs_name_disk(disk));
        }
    }
    next_view = next_view ?: view_new(errp);
    return next_view;
}

static void epochs_set_open(uint64_t id, View *view)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

    open_id = id;
    qatomic_set(&open_view, view);
    spec_page_observer = view ? epochs_take_pages : NULL;
}

static Epoch *epoch_from(Speculation *speculation)
{
    while (speculation && !speculation->slots[slot]) {
        speculation = QTAILQ_NEXT(speculation, next);
    }
    return speculation ? speculation->slots[slot] : NULL;
}

static Epoch *epoch_if_closed(Epoch *epoch)
{
    return epoch && epoch->runs ? epoch : NULL;
}

Epoch *spec_epochs_first_closed(void)
{
    return epoch_if_closed(epoch_from(QTAILQ_FIRST(&spec_open)));
}

Epoch *spec_epochs_next_closed(Epoch *epoch)
{
    return epoch_if_closed(epoch_from(QTAILQ_NEXT(epoch->speculation, next)));
}

void spec_epochs_open(uint64_t id)
{
    Epoch *epoch = g_new(Epoch, 1);

    if (open_id) {
        Epoch *before = spec_open_lookup(open_id)->slots[slot];

        assert(taken_runs);
        before->runs = g_steal_pointer(&taken_runs);
        closed_count++;
    }
    *epoch = (Epoch){
        .id = id,
        .speculation = spec_open_lookup(id),
        .view = g_steal_pointer(&next_view),
    };
    epoch->speculation->slots[slot] = epoch;
    epochs_set_open(id, epoch->view);
}

static void epoch_free(void *opaque)
{
    Epoch *epoch = opaque;

    if (epoch->runs) {
        runs_foreach_page(epoch->runs, epoch->view, spec_ram()->take_back);
        g_array_unref(epoch->runs);
        closed_count--;
    } else {
        epochs_set_open(0, NULL);
    }
    /* The controller may still be reading one that is closed and undone. */
    view_free(epoch->view, !epoch->runs || epoch->has_passed);
    g_free(epoch);
}

static void epochs_forget_up_to(uint64_t id)
{
    Epoch *epoch;

    while ((epoch = epoch_from(QTAILQ_FIRST(&spec_open))) && epoch->id <= id) {
        g_clear_pointer(&epoch->speculation->slots[slot], epoch_free);
    }
}

void spec_epochs_pass(uint64_t id)
{
    FOREACH_CLOSED_EPOCH(epoch) {
        epoch->has_passed = epoch->id <= id;
    }
    /* First: a page that no checkpoint needs any more is cheap to take back. */
    spec_explicit_pass(id);
    epochs_forget_up_to(id);
}

void spec_epochs_end(void)
{
    epochs_forget_up_to(UINT64_MAX);
    if (next_view) {
        view_free(g_steal_pointer(&next_view), false);
    }
    view_trim_spares();
    g_clear_pointer(&disk_names, g_ptr_array_unref);
}

uint64_t spec_epochs_oldest_id(void)
{
    Epoch *oldest = spec_epochs_first_closed();

    return oldest ? oldest->id : open_id;
}

unsigned spec_epochs_closed_count(void)
{
    return closed_count;
}

uint64_t spec_epochs_open_id(void)
{
    return open_id;
}

bool spec_epochs_open_is_empty(void)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

    return !open_view || view_is_empty(open_view);
}

size_t spec_epochs_open_bytes(void)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

    return open_view ? view_size(open_view) : 0;
}

size_t spec_epochs_bytes(void)
{
    size_t bytes = spec_epochs_open_bytes();

    FOREACH_CLOSED_EPOCH(epoch) {
        bytes += view_size(epoch->view);
    }
    return bytes;
}

void spec_epochs_init(void)
{
    static SpecGateObserver observer = { .output = epochs_note_output };

    spec_gate_observe(&observer);
    slot = spec_open_add_slot(epoch_free);
}
