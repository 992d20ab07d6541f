/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Makes templates, and finds what a point has that they have not. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "qemu/memfd.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/disks/view.h"
#include "speculation/features/history/forks/become.h"
#include "speculation/features/history/forks/template.h"

/* Each fork has its own copy of the pages that differ. */
#define MIN_OWN_PAGES 4096
#define OWN_SHARE 32
#define MAX_LAYERS 16

/* The point of which a template was made, and the VM that it then was. */
typedef struct Anchor {
    Pin *point;
    GBytes *description;
} Anchor;

static Anchor ram_anchor, disks_anchor;
static int ram_fd = -1;
static GPtrArray *disk_layers;

static void anchor_clear(Anchor *anchor)
{
    g_clear_pointer(&anchor->point, pin_free);
    g_clear_pointer(&anchor->description, g_bytes_unref);
}

static void anchor_set(Anchor *anchor, const Source *source)
{
    anchor_clear(anchor);
    anchor->point = pin_new(source->point->store, source->point->id, false);
    anchor->description = g_bytes_ref(source->description);
}

static GArray *anchor_changes(const Anchor *anchor, const Source *source)
{
    return anchor->point &&
                   g_bytes_equal(anchor->description, source->description)
               ? source_changes(source, anchor->point)
               : NULL;
}

static bool step_list_changes(void *keys, Error **errp)
{
    *(GArray **)keys = become_list_changes();
    return true;
}

/* A fork never gives a copy back, so these cover each of its points too. */
static GArray *inherited_changes(const Source *source)
{
    const Inheritance *inheritance = become_inheritance();
    GArray *keys = NULL;

    if (inheritance &&
        g_bytes_equal(inheritance->description, source->description)) {
        job_on_main(step_list_changes, &keys, NULL);
    }
    return keys;
}

/* Leaves the keys of RAM, or of the disk at @place. */
static void keys_filter(GArray *keys, bool is_disk, unsigned place)
{
    guint count = 0;

    for (guint i = 0; i < keys->len; i++) {
        uint64_t key = g_array_index(keys, uint64_t, i);

        if (key_is_disk(key) == is_disk &&
            (!is_disk || key_place(key) == place)) {
            g_array_index(keys, uint64_t, count++) = key;
        }
    }
    g_array_set_size(keys, count);
}

/* RAM */

typedef struct RamFile {
    const Source *source;
    int fd;
    GPtrArray *chunks;
    size_t differing, allowed;
} RamFile;

/* Of the page @key; or with the place after the last, the file's size. */
static uint64_t ram_offset(const Source *source, uint64_t key)
{
    uint64_t offset = key_number(key) * STORE_BLOCK;

    for (guint i = 0; i < key_place(key); i++) {
        offset +=
            template_room(g_array_index(source->rams, SourceRam, i).pages);
    }
    return offset;
}

/* The chunk's pages are in a row.  Zeroes stay holes. */
static bool ram_write_chunk(RamFile *file, Chunk *chunk, Error **errp)
{
    for (size_t start = 0, end; start < chunk->count; start = end + 1) {
        size_t length;

        for (end = start; end < chunk->count &&
                          !buffer_is_zero(chunk->data[end], STORE_BLOCK);
             end++) {
        }
        length = (end - start) * STORE_BLOCK;
        if (length &&
            pwrite(file->fd, chunk->data[start], length,
                   ram_offset(file->source, chunk->keys[start])) != length) {
            error_setg(errp, "the host has no memory for a copy of the VM's");
            return false;
        }
    }
    return true;
}

static bool ram_fill(RamFile *file, Error **errp)
{
    g_autofree Chunk *chunk = g_new(Chunk, 1);
    GArray *rams = file->source->rams;

    for (guint i = 0; i < rams->len; i++) {
        size_t pages = g_array_index(rams, SourceRam, i).pages;

        for (size_t page = 0; page < pages;) {
            for (chunk->count = 0;
                 chunk->count < CHUNK_BLOCKS && page < pages;) {
                chunk->keys[chunk->count++] = key_of_ram(i, page++);
            }
            if (!job_may_go_on(errp) ||
                !source_read(file->source, chunk, errp) ||
                !ram_write_chunk(file, chunk, errp)) {
                return false;
            }
        }
    }
    return true;
}

static bool ram_make(const Source *source, Error **errp)
{
    RamFile file = {
        .source = source,
        .fd = qemu_memfd_create(
            "speculation-template",
            ram_offset(source, key_of_ram(source->rams->len, 0)), false, 0,
            F_SEAL_GROW | F_SEAL_SHRINK, errp),
    };

    if (file.fd < 0) {
        return false;
    }
    if (!ram_fill(&file, errp)) {
        close(file.fd);
        return false;
    }
    /* So that no fork can change another's RAM, whatever breaks into it. */
    fcntl(file.fd, F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_SEAL);
    if (ram_fd >= 0) {
        close(ram_fd);
    }
    ram_fd = file.fd;
    anchor_set(&ram_anchor, source);
    return true;
}

static bool ram_take_differing(Chunk *chunk, void *opaque, Error **errp)
{
    RamFile *file = opaque;
    uint8_t page[STORE_BLOCK];
    Chunk *last =
        file->chunks->len ? file->chunks->pdata[file->chunks->len - 1] : NULL;

    for (size_t i = 0; i < chunk->count; i++) {
        if (pread(file->fd, page, STORE_BLOCK,
                  ram_offset(file->source, chunk->keys[i])) == STORE_BLOCK &&
            !memcmp(page, chunk->data[i], STORE_BLOCK)) {
            continue;
        }
        if (!last || last->count == CHUNK_BLOCKS) {
            g_ptr_array_add(file->chunks, last = g_new(Chunk, 1));
            last->count = 0;
        }
        last->keys[last->count] = chunk->keys[i];
        memcpy(last->data[last->count++], chunk->data[i], STORE_BLOCK);
        file->differing++;
    }
    return file->differing <= file->allowed;
}

/* Takes @keys, which may be NULL.  Returns whether @fd will do. */
static bool ram_try(const Source *source, int fd, GArray *keys,
                    GPtrArray *chunks)
{
    RamFile file = { source, fd, chunks };
    g_autoptr(GArray) owned = keys;
    struct stat status;

    if (!keys || fstat(fd, &status)) {
        return false;
    }
    file.allowed =
        MAX(MIN_OWN_PAGES, status.st_blocks / (STORE_BLOCK / 512) / OWN_SHARE);
    keys_filter(keys, false, 0);
    if (source_read_all(source, (uint64_t *)keys->data, keys->len,
                        ram_take_differing, &file, NULL)) {
        return true;
    }
    g_ptr_array_set_size(chunks, 0);
    return false;
}

int template_get_ram(const Source *source, GPtrArray *chunks, Error **errp)
{
    const Inheritance *inheritance = become_inheritance();
    int fd;

    if (ram_try(source, ram_fd, anchor_changes(&ram_anchor, source), chunks)) {
        fd = ram_fd;
    } else if (inheritance && ram_try(source, inheritance->template,
                                      inherited_changes(source), chunks)) {
        fd = inheritance->template;
    } else if (ram_make(source, errp)) {
        fd = ram_fd;
    } else {
        return -1;
    }
    fd = qemu_dup(fd);
    if (fd < 0) {
        error_setg_errno(errp, errno, "cannot share the VM's RAM");
    }
    return fd;
}

/* Disks */

static bool disk_write_chunk(Chunk *chunk, void *layer, Error **errp)
{
    int ret = layer_has_room(layer) ? 0 : -ENOSPC;

    for (size_t start = 0, end; !ret && start < chunk->count; start = end) {
        for (end = start + 1;
             end < chunk->count && chunk->keys[end] == chunk->keys[end - 1] + 1;
             end++) {
        }
        ret = layer_write(layer, key_number(chunk->keys[start]), end - start,
                          chunk->data[start]);
    }
    return !ret || archive_fail(ret, errp);
}

static bool disk_copy_all(const Source *source, unsigned place,
                          DiskLayer *layer, Error **errp)
{
    PastDisk *disk = source->disks->pdata[place];
    uint64_t blocks = DIV_ROUND_UP(disk->size, STORE_BLOCK), count;
    g_autoptr(GArray) keys = g_array_new(false, false, sizeof(uint64_t));

    for (uint64_t first = 0; first < blocks; first += count) {
        int ret;

        count = blocks - first;
        ret = view_probe(source->point, disk, first, &count);
        if (ret < 0) {
            return archive_fail(ret, errp);
        }
        g_array_set_size(keys, ret ? 0 : count);
        for (guint i = 0; i < keys->len; i++) {
            g_array_index(keys, uint64_t, i) = key_of_disk(place, first + i);
        }
        if (!source_read_all(source, (uint64_t *)keys->data, keys->len,
                             disk_write_chunk, layer, errp)) {
            return false;
        }
    }
    return true;
}

/* @below lacks only the @changes.  Both are NULL to copy all. */
static GPtrArray *disk_make_layers(const Source *source, unsigned place,
                                   GPtrArray *below, GArray *changes,
                                   Error **errp)
{
    PastDisk *disk = source->disks->pdata[place];
    g_autoptr(GArray) keys = changes ? g_array_copy(changes) : NULL;
    g_autoptr(GPtrArray) layers = layers_array_new();
    DiskLayer *layer;
    int ret;

    if (keys) {
        keys_filter(keys, true, place);
    }
    if (below && keys->len && below->len >= MAX_LAYERS) {
        below = NULL;
    }
    for (guint i = 0; below && i < below->len; i++) {
        g_ptr_array_add(layers, layer_ref(below->pdata[i]));
    }
    if (below && !keys->len) {
        return g_steal_pointer(&layers);
    }

    layer = layer_new(DIV_ROUND_UP(disk->size, STORE_BLOCK), disk->is_encrypted,
                      errp);
    if (!layer) {
        return NULL;
    }
    g_ptr_array_insert(layers, 0, layer);
    if (below ? !source_read_all(source, (uint64_t *)keys->data, keys->len,
                                 disk_write_chunk, layer, errp)
              : !disk_copy_all(source, place, layer, errp)) {
        return NULL;
    }
    ret = layer_finish(layer);
    return ret >= 0 || archive_fail(ret, errp) ? g_steal_pointer(&layers)
                                               : NULL;
}

/* The layers of a racer lack what its parent has. */
static GPtrArray *disk_inherited(unsigned place)
{
    SharedDisk *disk = become_inheritance()->disks->pdata[place];

    return disk->parent < 0 ? disk->layers : NULL;
}

GPtrArray *template_get_disks(const Source *source, Error **errp)
{
    g_autoptr(GPtrArray) disks =
        g_ptr_array_new_with_free_func((GDestroyNotify)g_ptr_array_unref);
    g_autoptr(GArray) own = anchor_changes(&disks_anchor, source);
    g_autoptr(GArray) inherited = own ? NULL : inherited_changes(source);

    for (guint i = 0; i < source->disks->len; i++) {
        GPtrArray *below = own         ? disk_layers->pdata[i]
                           : inherited ? disk_inherited(i)
                                       : NULL;
        GPtrArray *layers =
            disk_make_layers(source, i, below, own ?: inherited, errp);

        if (!layers) {
            return NULL;
        }
        g_ptr_array_add(disks, layers);
    }
    g_clear_pointer(&disk_layers, g_ptr_array_unref);
    disk_layers = g_ptr_array_ref(disks);
    anchor_set(&disks_anchor, source);
    return g_steal_pointer(&disks);
}

void template_drop(void)
{
    anchor_clear(&ram_anchor);
    anchor_clear(&disks_anchor);
    g_clear_pointer(&disk_layers, g_ptr_array_unref);
    if (ram_fd >= 0) {
        close(ram_fd);
        ram_fd = -1;
    }
}
