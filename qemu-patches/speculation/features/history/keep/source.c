/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Opens a point, and reads it for a rewind, a fork or an export. */
#include "qemu/osdep.h"
#include "exec/ramblock.h"
#include "qapi/error.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/disks/view.h"
#include "speculation/features/history/keep/head.h"
#include "speculation/features/history/keep/source.h"
#include "speculation/state/ram/blocks.h"

void source_free(Source *source)
{
    g_clear_pointer(&source->point, pin_free);
    g_clear_pointer(&source->head, g_bytes_unref);
    g_clear_pointer(&source->description, g_bytes_unref);
    g_clear_pointer(&source->rams, g_array_unref);
    g_clear_pointer(&source->disks, g_ptr_array_unref);
    g_free(source->name);
    g_free(source);
}

static bool source_step_fit(void *opaque, Error **errp)
{
    g_autoptr(GPtrArray) rams = spec_ram_list();
    Source *source = opaque;

    if (!head_check(source->head, SUCCESSOR_ITSELF, errp)) {
        return false;
    }
    source->description = g_bytes_ref(head_own_description());
    source->disks = table_list();
    source->rams = g_array_new(false, false, sizeof(SourceRam));
    for (guint i = 0; i < rams->len; i++) {
        SpecRam *ram = rams->pdata[i];
        SourceRam each = { store_space(source->point->store, ram->block->idstr,
                                       false, true),
                           ram->pages };

        g_array_append_val(source->rams, each);
    }
    return true;
}

Source *source_new(Pin *point, char *name, Error **errp)
{
    g_autoptr(Source) source = g_new(Source, 1);

    *source = (Source){ point, name, head_read(point, errp) };
    return source->head && job_on_main(source_step_fit, source, errp)
               ? g_steal_pointer(&source)
               : NULL;
}

typedef struct Search {
    const char *wanted;
    Pin *point;
    char *name;
} Search;

static bool source_step_find(void *opaque, Error **errp)
{
    Search *search = opaque;
    g_autoptr(Store) store = NULL;
    g_autoptr(Point) point = NULL;

    if (!table_open(&store, errp) ||
        !(point = points_find(store, search->wanted, errp))) {
        return false;
    }
    if (point->info.problem) {
        error_setg(errp, "it is lost: %s. Forget it", point->info.problem);
    } else if (table_misfit()) {
        error_setg(errp,
                   "it no longer fits: %s. Start the VM with the image as it "
                   "left it, or forget the point",
                   table_misfit());
    } else {
        search->point = pin_new(store, point->id, true);
        search->name = g_strdup(point->info.name);
    }
    return search->point;
}

Source *source_find(const char *name, Error **errp)
{
    Search search = { name };

    return job_on_main(source_step_find, &search, errp)
               ? source_new(search.point, search.name, errp)
               : NULL;
}

/* Returns false for a key of the head, or of what the VM no longer has. */
static bool source_place_key(const Source *source, uint64_t *key)
{
    uint64_t number = key_number(*key);

    for (guint i = 0; i < source->rams->len; i++) {
        SourceRam *ram = &g_array_index(source->rams, SourceRam, i);

        if (ram->space == key_space(*key)) {
            *key = key_of_ram(i, number);
            return number < ram->pages;
        }
    }
    for (guint i = 0; i < source->disks->len; i++) {
        PastDisk *disk = source->disks->pdata[i];

        if (qatomic_read(&disk->space) == key_space(*key)) {
            *key = key_of_disk(i, number);
            return number * STORE_BLOCK < disk->size;
        }
    }
    return false;
}

GArray *source_changes(const Source *source, const Pin *other)
{
    const Pin *point = source->point;
    GArray *keys = other->store == point->store
                       ? store_changes(point->store, point->id, other->id)
                       : NULL;
    guint count = 0;

    for (guint i = 0; keys && i < keys->len; i++) {
        uint64_t key = g_array_index(keys, uint64_t, i);

        if (source_place_key(source, &key)) {
            g_array_index(keys, uint64_t, count++) = key;
        }
    }
    return keys ? g_array_set_size(keys, count) : NULL;
}

/* Returns how many keys from @first on it has read, or a negative errno. */
static ssize_t source_read_some(const Source *source, Chunk *chunk,
                                size_t first)
{
    uint64_t key = chunk->keys[first], stored[CHUNK_BLOCKS];
    const Pin *point = source->point;
    size_t count = 0;

    if (key_is_disk(key)) {
        while (first + count < chunk->count &&
               chunk->keys[first + count] == key + count) {
            count++;
        }
        return view_read(point, source->disks->pdata[key_place(key)],
                         key_number(key), count, chunk->data[first])
                   ?: count;
    }
    for (; first + count < chunk->count &&
           !key_is_disk(key = chunk->keys[first + count]);
         count++) {
        stored[count] = key_make(
            g_array_index(source->rams, SourceRam, key_place(key)).space,
            key_number(key));
    }
    return store_read(point->store, point->id, stored, count, NULL,
                      chunk->data[first])
               ?: count;
}

bool source_read(const Source *source, Chunk *chunk, Error **errp)
{
    for (size_t first = 0; first < chunk->count;) {
        ssize_t done = source_read_some(source, chunk, first);

        if (done < 0) {
            return archive_fail(done, errp);
        }
        first += done;
    }
    return true;
}

bool source_read_all(const Source *source, const uint64_t *keys, size_t count,
                     ChunkUser *use, void *opaque, Error **errp)
{
    g_autofree Chunk *chunk = g_new(Chunk, 1);

    for (size_t at = 0; at < count; at += chunk->count) {
        chunk->count = MIN(count - at, CHUNK_BLOCKS);
        memcpy(chunk->keys, keys + at, chunk->count * sizeof(*keys));
        if (!job_may_go_on(errp) || !source_read(source, chunk, errp) ||
            !use(chunk, opaque, errp)) {
            return false;
        }
    }
    return true;
}
