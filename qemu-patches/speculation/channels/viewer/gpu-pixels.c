/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The RAM block that holds a virtio-gpu's resources.
 *
 * Checkpoints, rollbacks and epochs treat it as guest RAM, and so copy only
 * the pages that changed.  The guest cannot map it.  Migration does not know
 * of it, and carries the pixels in the device's state as ever.
 */
#include "qemu/osdep.h"
#include "hw/virtio/virtio-gpu-pixman.h"
#include "qapi/error.h"
#include "qemu/bitmap.h"
#include "speculation/base/config.h"
#include "speculation/channels/viewer/gpu-pixels.h"
#include "speculation/state/ram/blocks.h"
#include "speculation/viewer-hooks.h"

/* As in every format of virtio-gpu. */
#define PIXEL_BYTES 4

typedef struct GpuPixels {
    VirtIOGPU *gpu;
    MemoryRegion memory;
    uint8_t *host;
    size_t pages;
    unsigned long *taken;
} GpuPixels;

static GSList *blocks;

static GpuPixels *pixels_of(VirtIOGPU *g)
{
    for (GSList *link = blocks; link; link = link->next) {
        if (((GpuPixels *)link->data)->gpu == g) {
            return link->data;
        }
    }
    return NULL;
}

static uint64_t resource_pages(const GpuResource *res)
{
    return DIV_ROUND_UP((uint64_t)res->width * res->height,
                        POOL_PAGE_SIZE / PIXEL_BYTES);
}

size_t gpu_pixels_page(VirtIOGPU *g, GpuResource *res)
{
    uint8_t *data = (uint8_t *)pixman_image_get_data(res->image);

    return (data - pixels_of(g)->host) / POOL_PAGE_SIZE;
}

bool gpu_pixels_claim(VirtIOGPU *g, GpuResource *res, size_t page)
{
    pixman_format_code_t format = virtio_gpu_get_pixman_format(res->format);
    GpuPixels *pixels = pixels_of(g);
    uint64_t count = resource_pages(res);

    if (!format || !count || res->width > INT_MAX / PIXEL_BYTES ||
        page > pixels->pages || count > pixels->pages - page ||
        find_next_bit(pixels->taken, page + count, page) < page + count) {
        return false;
    }
    res->image = pixman_image_create_bits(
        format, res->width, res->height,
        (uint32_t *)(pixels->host + page * POOL_PAGE_SIZE),
        res->width * PIXEL_BYTES);
    if (!res->image) {
        return false;
    }
    res->share_handle = SHAREABLE_NONE;
    res->hostmem = (uint64_t)res->width * res->height * PIXEL_BYTES;
    bitmap_set(pixels->taken, page, count);
    return true;
}

bool speculation_gpu_alloc(VirtIOGPU *g, GpuResource *res)
{
    GpuPixels *pixels = pixels_of(g);
    size_t page;

    if (!pixels) {
        return false;
    }
    page = bitmap_find_next_zero_area(pixels->taken, pixels->pages, 0,
                                      resource_pages(res), 0);
    if (gpu_pixels_claim(g, res, page)) {
        spec_dirty_log_mark(pixels->memory.ram_block, page * POOL_PAGE_SIZE,
                            res->hostmem);
        memset(pixman_image_get_data(res->image), 0, res->hostmem);
    }
    return true;
}

void speculation_gpu_free(VirtIOGPU *g, GpuResource *res)
{
    GpuPixels *pixels = pixels_of(g);
    size_t page;

    if (!pixels) {
        return;
    }
    page = gpu_pixels_page(g, res);
    bitmap_clear(pixels->taken, page, resource_pages(res));
    /* In a rollback, the pages already belong to the checkpoint's resources. */
    if (!speculation_is_restoring()) {
        ram_block_discard_range(pixels->memory.ram_block, page * POOL_PAGE_SIZE,
                                resource_pages(res) * POOL_PAGE_SIZE);
    }
}

/* A place in a resource's backing, which only moves forward. */
typedef struct Backing {
    const struct iovec *piece, *end;
    uint64_t piece_offset;
} Backing;

/* Copies what the backing has of that range.  Returns whether it differed. */
static bool backing_update(Backing *backing, uint64_t offset, uint8_t *to,
                           size_t length)
{
    bool changed = false;

    while (length && backing->piece < backing->end) {
        uint64_t skip = offset - backing->piece_offset;
        const uint8_t *from;
        size_t count;

        if (skip >= backing->piece->iov_len) {
            backing->piece_offset += backing->piece->iov_len;
            backing->piece++;
            continue;
        }
        from = (uint8_t *)backing->piece->iov_base + skip;
        count = MIN(length, backing->piece->iov_len - skip);
        if (memcmp(to, from, count)) {
            memcpy(to, from, count);
            changed = true;
        }
        offset += count;
        to += count;
        length -= count;
    }
    return changed;
}

static void resource_damage_row(VirtIOGPUBase *base, GpuResource *res, int x,
                                int y, int width)
{
    for (int i = 0; i < base->conf.max_outputs; i++) {
        struct virtio_gpu_scanout *scanout = &base->scanout[i];

        if (res->scanout_bitmask & 1 << i && y >= scanout->y) {
            dpy_gfx_update(scanout->con, x - scanout->x, y - scanout->y, width,
                           1);
        }
    }
}

bool speculation_gpu_transfer(VirtIOGPU *g, GpuResource *res,
                              struct virtio_gpu_transfer_to_host_2d *transfer)
{
    Backing backing = { res->iov, res->iov + res->iov_cnt };
    size_t stride = (size_t)res->width * PIXEL_BYTES;
    struct virtio_gpu_rect area = transfer->r;
    size_t length = area.width * PIXEL_BYTES;
    GpuPixels *pixels = pixels_of(g);

    for (uint32_t row = 0; pixels && row < area.height; row++) {
        size_t to = gpu_pixels_page(g, res) * POOL_PAGE_SIZE +
                    (area.y + row) * stride + area.x * PIXEL_BYTES;
        /* The device's own code cuts the offset so too. */
        uint64_t from = (uint32_t)transfer->offset + row * stride;

        if (backing_update(&backing, from, pixels->host + to, length)) {
            spec_dirty_log_mark(pixels->memory.ram_block, to, length);
            resource_damage_row(VIRTIO_GPU_BASE(g), res, area.x, area.y + row,
                                area.width);
        }
    }
    return pixels;
}

bool speculation_gpu_is_gated(VirtIOGPU *g)
{
    return pixels_of(g);
}

bool speculation_gpu_realize(VirtIOGPU *g, Error **errp)
{
    size_t pages = DIV_ROUND_UP(g->conf_max_hostmem, POOL_PAGE_SIZE) ?: 1;
    g_autofree GpuPixels *pixels = NULL;
    g_autofree char *name = NULL;

    if (!spec_config) {
        return true;
    }
    pixels = g_new0(GpuPixels, 1);
    name = g_strdup_printf("virtio-gpu%u.pixels", g_slist_length(blocks));
    if (!memory_region_init_ram_nomigrate(&pixels->memory, OBJECT(g), name,
                                          pages * POOL_PAGE_SIZE, errp)) {
        error_prepend(errp, "speculation: cannot reserve max_hostmem: ");
        return false;
    }
    qemu_ram_set_idstr(pixels->memory.ram_block, name, NULL);
    spec_ram_adopt(pixels->memory.ram_block);
    pixels->gpu = g;
    pixels->host = memory_region_get_ram_ptr(&pixels->memory);
    pixels->pages = pages;
    pixels->taken = bitmap_new(pages);
    blocks = g_slist_append(blocks, g_steal_pointer(&pixels));
    return true;
}
