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
#include "speculation/state/disk/stream.h"
#include "speculation/state/ram/blocks.h"

typedef struct PageRun {
    SpecRam *ram;
    size_t page;
    size_t count;
    size_t place; /* in the view */
} PageRun;

static GQueue closed;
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

void spec_epochs_note_output(const SpecChannel *channel, Marks marks,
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

void spec_epochs_take_pages(const unsigned long *(*changed)(SpecRam *ram),
                            void (*lend)(SpecRam *ram, size_t page,
                                         const void *copy))
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);
    SpecRam *ram;

    if (!open_view) {
        return;
    }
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

static View *epochs_swap_open(uint64_t id, View *view)
{
    g_autoptr(GMutexLocker) locked = g_mutex_locker_new(&lock);

    open_id = id;
    return qatomic_xchg(&open_view, view);
}

void spec_epochs_open(uint64_t id)
{
    ClosedEpoch epoch = { .id = open_id, .runs = g_steal_pointer(&taken_runs) };

    epoch.view = epochs_swap_open(id, g_steal_pointer(&next_view));
    if (epoch.view) {
        assert(epoch.runs);
        g_queue_push_tail(&closed, g_memdup2(&epoch, sizeof(epoch)));
    }
}

static void epoch_free(ClosedEpoch *epoch, bool has_passed)
{
    runs_foreach_page(epoch->runs, epoch->view, spec_ram()->take_back);
    g_array_unref(epoch->runs);
    view_free(epoch->view, has_passed);
    g_free(epoch);
}

void spec_epochs_undo(uint64_t id)
{
    View *view = epochs_swap_open(0, NULL);
    ClosedEpoch *epoch;

    if (view) {
        view_free(view, true);
    }
    while ((epoch = g_queue_peek_tail(&closed)) && epoch->id >= id) {
        epoch_free(g_queue_pop_tail(&closed), false);
    }
}

void spec_epochs_pass(uint64_t id)
{
    ClosedEpoch *epoch;

    while ((epoch = g_queue_peek_head(&closed)) && epoch->id <= id) {
        epoch_free(g_queue_pop_head(&closed), true);
    }
}

void spec_epochs_end(void)
{
    spec_epochs_undo(0);
    if (next_view) {
        view_free(g_steal_pointer(&next_view), false);
    }
    view_trim_spares();
    g_clear_pointer(&disk_names, g_ptr_array_unref);
}

uint64_t spec_epochs_oldest_id(void)
{
    ClosedEpoch *oldest = g_queue_peek_head(&closed);

    return oldest ? oldest->id : open_id;
}

uint64_t spec_epochs_open_id(void)
{
    return open_id;
}

GQueue *spec_epochs_closed(void)
{
    return &closed;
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

    for (GList *link = closed.head; link; link = link->next) {
        bytes += view_size(((ClosedEpoch *)link->data)->view);
    }
    return bytes;
}
