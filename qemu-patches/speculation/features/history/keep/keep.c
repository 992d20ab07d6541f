/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The main loop copies a chunk of the checkpoint's pages at a time, and the job
 * stores it.  Meanwhile write-back brings the images up to the checkpoint, and
 * makes the cut.  Points are written in the order of their checkpoints.
 */
#include "qemu/osdep.h"
#include "exec/ramblock.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "speculation/base/blockers.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/archive/chunk.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/disks/guard.h"
#include "speculation/features/history/disks/table.h"
#include "speculation/features/history/keep/head.h"
#include "speculation/features/history/keep/keep.h"
#include "speculation/features/history/keep/unkept.h"
#include "speculation/features/predict/predict.h"
#include "speculation/state/disk/put.h"
#include "speculation/timeline/explicit.h"
#include "speculation/trace.h"

#define FOREVER_MS (100LL * 366 * 24 * 3600 * 1000)
/* Below this, to look for holes would take longer than to read them. */
#define HOLE_SEARCH_PAGES 4096

typedef struct KeptRam {
    SpecRam *ram; /* for the main loop, while the keep has its checkpoint */
    size_t pages;
    uint32_t space;
    unsigned long *to_read, *holes;
} KeptRam;

struct Keep {
    Pin *pin;
    Point *point;
    GBytes *head;
    uint64_t disk_mark;
    GArray *rams; /* of KeptRam */

    /* The main loop's */
    Checkpoint *checkpoint; /* NULL once it has been given up, for @cause */
    char *cause;

    /* The job's, and its steps' */
    StoreBatch *batch;
    GArray *reverted;
    Chunk *chunk;
    guint ram;
    size_t page, pages_read;
    unsigned failures;
    bool step_is_done, is_written;
    Error *error;
};

/* Those that are not written yet.  The job takes only the first. */
static GQueue unwritten;

#define KEPT_RAM(keep, i) (&g_array_index((keep)->rams, KeptRam, i))

/* Beginning */

static void kept_ram_clear(void *opaque)
{
    KeptRam *kept = opaque;

    g_clear_pointer(&kept->to_read, g_free);
    g_clear_pointer(&kept->holes, g_free);
}

static GArray *keep_list_rams(Store *store)
{
    g_autoptr(GPtrArray) rams = spec_ram_list();
    GArray *list = g_array_new(false, false, sizeof(KeptRam));

    g_array_set_clear_func(list, kept_ram_clear);
    for (guint i = 0; i < rams->len; i++) {
        SpecRam *ram = rams->pdata[i];
        KeptRam kept = { ram, ram->pages,
                         store_space(store, ram->block->idstr, false, true) };

        g_array_append_val(list, kept);
    }
    return list;
}

/* A point must hold nothing that may yet be undone. */
static bool keep_check_oldest(const Speculation *wanted, Error **errp)
{
    Speculation *each;

    QTAILQ_FOREACH(each, &spec_open, next) {
        if (each == wanted) {
            break;
        }
        if (each->is_undecided &&
            (wanted || each->owner != SPECULATION_OWNER_PREDICTION)) {
            error_setg(errp,
                       "speculation %" PRIu64 " is open. Commit or fail it "
                       "first",
                       each->id);
            return false;
        }
    }
    return true;
}

Keep *keep_new(Speculation *speculation, const KeepLabel *label, Error **errp)
{
    Checkpoint *checkpoint = speculation->checkpoint;
    g_autoptr(Store) store = NULL;
    Point *point;
    Keep *keep;

    if (!keep_check_oldest(speculation, errp) ||
        !spec_disk_check_steady(errp) || !(store = table_prepare_keep(errp)) ||
        !(point = point_new(store, label->kind, label->name, label->note,
                            head_time_us(checkpoint), errp))) {
        return NULL;
    }
    keep = g_new(Keep, 1);
    *keep = (Keep){
        .pin = pin_new(store, point->id, false),
        .point = point,
        .head = head_encode(checkpoint),
        .disk_mark = checkpoint->disk_mark,
        .rams = keep_list_rams(store),
        .checkpoint = checkpoint_begin_reading(checkpoint),
    };
    /* Now, so that if this keep fails, no undo goes to an older point. */
    if (label->kind == SPECULATION_POINT_KIND_TRY ||
        label->kind == SPECULATION_POINT_KIND_REWIND) {
        points_set_undo(store, point->id);
    }
    guard_plan_cut(store, point->id, keep->disk_mark);
    g_queue_push_tail(&unwritten, keep);
    return keep;
}

bool keep_check_decided(Error **errp)
{
    return keep_check_oldest(NULL, errp);
}

Speculation *keep_begin_speculation(Error **errp)
{
    if (!keep_check_decided(errp)) {
        return NULL;
    }
    spec_predict_withdraw();
    return spec_open_lookup(
        spec_explicit_begin(SPECULATION_OWNER_HISTORY, FOREVER_MS, errp));
}

typedef struct Present {
    const KeepLabel *label;
    SpecPrecopy precopy;
    bool is_prepared;
    Keep *keep;
} Present;

static bool keep_step_prepare(void *opaque, Error **errp)
{
    Present *present = opaque;

    present->is_prepared = !spec_explicit_can_begin(NULL) ||
                           !spec_ram()->prepare(&present->precopy);
    return true;
}

bool keep_prepare(Error **errp)
{
    Present present = {};

    while (!present.is_prepared) {
        if (!job_on_main(keep_step_prepare, &present, errp)) {
            return false;
        }
    }
    return true;
}

static bool keep_step_present(void *opaque, Error **errp)
{
    Present *present = opaque;
    Speculation *speculation = keep_begin_speculation(errp);

    if (speculation) {
        present->keep = keep_new(speculation, present->label, errp);
        spec_explicit_commit(speculation->id, &error_abort);
    }
    return present->keep;
}

Keep *keep_new_of_present(const KeepLabel *label, Error **errp)
{
    Present present = { .label = label };

    if (keep_prepare(errp)) {
        job_on_main(keep_step_present, &present, errp);
    }
    return present.keep;
}

/* Steps of the main loop */

static void keep_drop_checkpoint(Keep *keep)
{
    if (keep->checkpoint) {
        checkpoint_end_reading(g_steal_pointer(&keep->checkpoint));
        spec_explicit_notify_ram();
    }
}

/* Refuses nothing: what moves RAM or changes devices comes first. */
static bool keep_give_way(const char *what, Error **errp)
{
    for (GList *link = unwritten.head; link; link = link->next) {
        Keep *keep = link->data;

        keep->cause = keep->cause ?: g_strdup(what);
        keep_drop_checkpoint(keep);
    }
    unkept_stop();
    return true;
}

static bool keep_check_checkpoint(Keep *keep, Error **errp)
{
    if (keep->cause) {
        error_setg(errp, "somebody came to %s meanwhile. Try again",
                   keep->cause);
    } else if (!keep->checkpoint->has_ram) {
        error_setg(errp, "the VM has rolled back to before it. Try again");
    }
    return !keep->cause && keep->checkpoint->has_ram;
}

static bool keep_step_await_images(void *opaque, Error **errp)
{
    Keep *keep = opaque;

    keep->step_is_done = spec_disk_is_in_images(keep->disk_mark);
    if (keep->step_is_done) {
        guard_reach(keep->disk_mark);
    }
    return keep->step_is_done || spec_disk_check_steady(errp);
}

static bool kept_ram_choose(KeptRam *kept, GArray *reverted, Error **errp)
{
    kept_ram_clear(kept);
    kept->to_read = unkept_take(kept->ram, errp);
    if (!kept->to_read) {
        return false;
    }
    if (!reverted) {
        bitmap_set(kept->to_read, 0, kept->pages);
    }
    for (guint i = 0; reverted && i < reverted->len; i++) {
        uint64_t key = g_array_index(reverted, uint64_t, i);

        if (key_space(key) == kept->space && key_number(key) < kept->pages) {
            set_bit(key_number(key), kept->to_read);
        }
    }
    if (bitmap_count_one(kept->to_read, kept->pages) > HOLE_SEARCH_PAGES) {
        kept->holes =
            g_memdup2(kept->to_read, BITS_TO_LONGS(kept->pages) * sizeof(long));
        spec_ram_clear_holes(kept->ram, kept->to_read);
        bitmap_andnot(kept->holes, kept->holes, kept->to_read, kept->pages);
    }
    return true;
}

/* Verifiers may have yet to pass what came before the checkpoint. */
static bool keep_step_choose_pages(void *opaque, Error **errp)
{
    const Checkpoint *oldest = spec_open_oldest_checkpoint();
    Keep *keep = opaque;

    if (!keep_check_checkpoint(keep, errp)) {
        return false;
    }
    keep->step_is_done = !oldest || oldest->place >= keep->checkpoint->place;
    for (guint i = 0; keep->step_is_done && i < keep->rams->len; i++) {
        if (!kept_ram_choose(KEPT_RAM(keep, i), keep->reverted, errp)) {
            return false;
        }
    }
    spec_disk_is_in_images(keep->disk_mark);
    return true;
}

static void keep_copy_page(Keep *keep, KeptRam *kept)
{
    Chunk *chunk = keep->chunk;
    uint8_t *to = chunk->data[chunk->count];
    bool changed;
    const void *contents = spec_ram()->read(kept->ram, keep->checkpoint->place,
                                            keep->page, to, &changed);

    if (contents != to) {
        memcpy(to, contents, STORE_BLOCK);
    }
    if (changed) {
        set_bit(keep->page, kept->ram->unkept.bits);
    }
    chunk->keys[chunk->count++] = key_make(kept->space, keep->page++);
}

static bool keep_step_copy(void *opaque, Error **errp)
{
    Keep *keep = opaque;

    if (!keep_check_checkpoint(keep, errp)) {
        return false;
    }
    keep->chunk->count = 0;
    while (keep->ram < keep->rams->len && keep->chunk->count < CHUNK_BLOCKS) {
        KeptRam *kept = KEPT_RAM(keep, keep->ram);

        keep->page = find_next_bit(kept->to_read, kept->pages, keep->page);
        if (keep->page < kept->pages) {
            keep_copy_page(keep, kept);
        } else {
            keep->ram++;
            keep->page = 0;
        }
    }
    return true;
}

static bool keep_step_end(void *opaque, Error **errp)
{
    Keep *keep = opaque;

    g_queue_remove(&unwritten, keep);
    keep_drop_checkpoint(keep);
    if (keep->error) {
        unkept_stop();
    }
    unkept_linger();
    return true;
}

static bool keep_step_find_first(void *opaque, Error **errp)
{
    *(Keep **)opaque = g_queue_peek_head(&unwritten);
    return true;
}

/* The job */

static bool keep_store(Keep *keep, const uint64_t *keys, size_t count,
                       const void *data, Error **errp)
{
    int ret;

    do {
        ret = store_batch_add(keep->batch, keys, count, data,
                              archive_room(false));
    } while (ret < 0 &&
             points_make_room(keep->pin->store, ret, false, &keep->failures));
    return ret >= 0 || archive_fail(ret, errp);
}

static bool keep_store_holes(Keep *keep, KeptRam *kept, Error **errp)
{
    uint64_t *keys = keep->chunk->keys;
    size_t count = 0;

    for (size_t page = 0;
         kept->holes &&
         (page = find_next_bit(kept->holes, kept->pages, page)) < kept->pages;
         page++) {
        keys[count++] = key_make(kept->space, page);
        if (count == CHUNK_BLOCKS) {
            if (!keep_store(keep, keys, count, NULL, errp)) {
                return false;
            }
            count = 0;
        }
    }
    return keep_store(keep, keys, count, NULL, errp);
}

static bool keep_store_head(Keep *keep, Error **errp)
{
    size_t count = g_bytes_get_size(keep->head) / STORE_BLOCK;
    g_autofree uint64_t *keys = g_new(uint64_t, count);
    uint32_t space = head_space(keep->pin->store);

    for (size_t i = 0; i < count; i++) {
        keys[i] = key_make(space, i);
    }
    return keep_store(keep, keys, count, g_bytes_get_data(keep->head, NULL),
                      errp);
}

static bool keep_store_ram(Keep *keep, Error **errp)
{
    Chunk *chunk = keep->chunk;

    g_clear_pointer(&keep->batch, store_batch_free);
    g_clear_pointer(&keep->reverted, g_array_unref);
    keep->batch = store_batch_new(keep->pin->store);
    keep->reverted = store_batch_begin_ram(keep->batch);
    keep->ram = keep->page = 0;
    if (!job_repeat_on_main(keep_step_choose_pages, keep, &keep->step_is_done,
                            errp)) {
        return false;
    }
    while (keep->ram < keep->rams->len) {
        if (!job_on_main(keep_step_copy, keep, errp) ||
            !keep_store(keep, chunk->keys, chunk->count, chunk->data, errp)) {
            return false;
        }
        keep->pages_read += chunk->count;
    }
    for (guint i = 0; i < keep->rams->len; i++) {
        if (!keep_store_holes(keep, KEPT_RAM(keep, i), errp)) {
            return false;
        }
    }
    return keep_store_head(keep, errp);
}

static bool keep_step_forget_pages(void *opaque, Error **errp)
{
    unkept_stop();
    return true;
}

static bool keep_publish(Keep *keep, Error **errp)
{
    g_autoptr(GBytes) label = point_label(keep->point);
    int ret;

    do {
        if (!keep_store_ram(keep, errp) ||
            !job_repeat_on_main(keep_step_await_images, keep,
                                &keep->step_is_done, errp)) {
            return false;
        }
        ret = store_publish(keep->batch, keep->pin->id, label);
    } while (ret == -EAGAIN && job_on_main(keep_step_forget_pages, NULL, NULL));
    return ret >= 0 || archive_fail(ret, errp);
}

static void keep_write(Keep *keep)
{
    /* Only the job's thread comes here, and fresh memory would fault. */
    static Chunk *chunk;
    int64_t began_us = g_get_monotonic_time();

    keep->chunk = chunk = chunk ?: g_new(Chunk, 1);
    keep_publish(keep, &keep->error);
    g_clear_pointer(&keep->batch, store_batch_free);
    g_clear_pointer(&keep->reverted, g_array_unref);
    if (keep->error) {
        guard_abandon_cut(keep->pin->store, keep->pin->id);
    }
    job_on_main(keep_step_end, keep, NULL);
    keep->is_written = true;
    trace_speculation_keep(keep->point->info.name, keep->pages_read,
                           g_get_monotonic_time() - began_us);
}

Pin *keep_finish(Keep *keep, char **name, Error **errp)
{
    Pin *pin = keep->pin;

    while (!keep->is_written) {
        Keep *first = keep;

        job_on_main(keep_step_find_first, &first, NULL);
        keep_write(first);
    }
    if (keep->error) {
        error_propagate(errp, keep->error);
        g_clear_pointer(&pin, pin_free);
    } else if (name) {
        *name = g_strdup(keep->point->info.name);
    }
    point_free(keep->point);
    g_bytes_unref(keep->head);
    g_array_unref(keep->rams);
    g_free(keep->cause);
    g_free(keep);
    return pin;
}

void keep_init(void)
{
    spec_blocker_add(SPEC_ACTION_RESHAPE, keep_give_way);
}
