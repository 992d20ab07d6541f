/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A virtio-gpu in checkpoints and epochs: where its resources are, and what
 * migration leaves out because it loads into an unused device.  The device's
 * own code saves and loads the rest afterwards.
 */
#include "qemu/osdep.h"
#include "migration/qemu-file-types.h"
#include "qemu/main-loop.h"
#include "system/dma.h"
#include "speculation/channels/viewer/gpu-pixels.h"
#include "speculation/channels/viewer/viewer.h"
#include "speculation/viewer-hooks.h"

/* These two are saved as they are in memory. */
typedef struct SavedResource {
    uint32_t id, width, height, format;
    uint32_t page, pieces;
} SavedResource;

typedef struct SavedOutput {
    uint32_t active;
    struct virtio_gpu_framebuffer fb;
    struct virtio_gpu_requested_state requested;
} SavedOutput;

static void gpu_put(QEMUFile *f, const void *data, size_t size)
{
    qemu_put_buffer(f, data, size);
}

static bool gpu_get(QEMUFile *f, void *data, size_t size)
{
    return qemu_get_buffer(f, data, size) == size;
}

static void gpu_save_resource(VirtIOGPU *g, GpuResource *res, QEMUFile *f)
{
    g_autofree uint32_t *lengths = g_new(uint32_t, res->iov_cnt);
    SavedResource saved = {
        .id = res->resource_id,
        .width = res->width,
        .height = res->height,
        .format = res->format,
        .page = gpu_pixels_page(g, res),
        .pieces = res->iov_cnt,
    };

    for (unsigned i = 0; i < res->iov_cnt; i++) {
        lengths[i] = res->iov[i].iov_len;
    }
    gpu_put(f, &saved, sizeof(saved));
    gpu_put(f, res->addrs, res->iov_cnt * sizeof(*res->addrs));
    gpu_put(f, lengths, res->iov_cnt * sizeof(*lengths));
}

void speculation_gpu_save(VirtIOGPU *g, QEMUFile *f)
{
    VirtIOGPUBase *base = VIRTIO_GPU_BASE(g);
    GpuResource *res;

    qemu_put_be32(f, base->enable);
    qemu_put_be32(f, base->virtio_config.events_read);
    qemu_put_be32(f, base->enabled_output_bitmask);
    for (int i = 0; i < base->conf.max_outputs; i++) {
        SavedOutput saved = { base->scanout[i].resource_id != 0,
                              base->scanout[i].fb, base->req_state[i] };

        gpu_put(f, &saved, sizeof(saved));
    }
    QTAILQ_FOREACH(res, &g->reslist, next) {
        qemu_put_byte(f, true);
        gpu_save_resource(g, res, f);
    }
    qemu_put_byte(f, false);
}

/* A rollback cannot be refused, so backing that is no longer RAM is lost. */
static void gpu_map_backing(VirtIOGPU *g, GpuResource *res,
                            const uint32_t *lengths, uint32_t pieces)
{
    while (res->iov_cnt < pieces) {
        uint32_t wanted = lengths[res->iov_cnt];
        hwaddr length = wanted;
        void *host = dma_memory_map(
            VIRTIO_DEVICE(g)->dma_as, res->addrs[res->iov_cnt], &length,
            DMA_DIRECTION_TO_DEVICE, MEMTXATTRS_UNSPECIFIED);

        if (host) {
            res->iov[res->iov_cnt++] = (struct iovec){ host, length };
        }
        if (!host || length != wanted) {
            virtio_gpu_cleanup_mapping(g, res);
            return;
        }
    }
}

static bool gpu_load_resource(VirtIOGPU *g, QEMUFile *f)
{
    g_autofree uint32_t *lengths = NULL;
    SavedResource saved;
    GpuResource *res;

    if (!gpu_get(f, &saved, sizeof(saved))) {
        return false;
    }
    res = g_new0(GpuResource, 1);
    res->resource_id = saved.id;
    res->width = saved.width;
    res->height = saved.height;
    res->format = saved.format;
    if (!gpu_pixels_claim(g, res, saved.page)) {
        g_free(res);
        return false;
    }
    QTAILQ_INSERT_TAIL(&g->reslist, res, next);
    g->hostmem += res->hostmem;
    if (!saved.pieces) {
        return true;
    }

    res->addrs = g_try_new(uint64_t, saved.pieces);
    res->iov = g_try_new(struct iovec, saved.pieces);
    lengths = g_try_new(uint32_t, saved.pieces);
    if (!res->addrs || !res->iov || !lengths ||
        !gpu_get(f, res->addrs, saved.pieces * sizeof(*res->addrs)) ||
        !gpu_get(f, lengths, saved.pieces * sizeof(*lengths))) {
        return false;
    }
    gpu_map_backing(g, res, lengths, saved.pieces);
    return true;
}

/* Returns whether the viewer has asked for another size since the save. */
static bool gpu_load_output(VirtIOGPUBase *base, int index,
                            const SavedOutput *saved, bool enabled)
{
    struct virtio_gpu_scanout *scanout = &base->scanout[index];

    /* An active one gets its surface later.  A disabled device is a VGA. */
    if (!saved->active && (scanout->ds || enabled) &&
        !spec_screen_is_blank(scanout->con)) {
        dpy_gfx_replace_surface(scanout->con, NULL);
    }
    scanout->ds = NULL;
    scanout->fb = saved->fb;

    g_clear_pointer(&scanout->current_cursor, cursor_unref);
    scanout->cursor.hdr.type = VIRTIO_GPU_CMD_UPDATE_CURSOR;
    scanout->cursor.pos.scanout_id = index;
    spec_screen_reset_cursor(scanout->con);

    if (!speculation_is_restoring()) {
        base->req_state[index] = saved->requested;
    }
    return memcmp(&base->req_state[index], &saved->requested,
                  sizeof(saved->requested));
}

static void gpu_tell_of_new_size(void *opaque)
{
    VirtIOGPUBase *base = opaque;

    base->virtio_config.events_read |= VIRTIO_GPU_EVENT_DISPLAY;
    virtio_notify_config(VIRTIO_DEVICE(base));
}

bool speculation_gpu_load(VirtIOGPU *g, QEMUFile *f)
{
    VirtIOGPUBase *base = VIRTIO_GPU_BASE(g);
    bool enabled = qemu_get_be32(f), resized = false;
    uint32_t outputs;
    GpuResource *res;

    base->virtio_config.events_read = qemu_get_be32(f);
    outputs = qemu_get_be32(f);
    if (!speculation_is_restoring()) {
        base->enabled_output_bitmask = outputs;
    }
    for (int i = 0; i < base->conf.max_outputs; i++) {
        SavedOutput saved;

        if (!gpu_get(f, &saved, sizeof(saved))) {
            return false;
        }
        resized |= gpu_load_output(base, i, &saved, enabled);
    }

    while ((res = QTAILQ_FIRST(&g->reslist))) {
        res->scanout_bitmask = 0;
        VIRTIO_GPU_GET_CLASS(g)->resource_destroy(g, res, NULL);
    }
    while (qemu_get_byte(f)) {
        if (!gpu_load_resource(g, f)) {
            return false;
        }
    }

    /* The guest may have kicked a queue just before the save. */
    qemu_bh_schedule(g->ctrl_bh);
    qemu_bh_schedule(g->cursor_bh);
    if (resized) {
        aio_bh_schedule_oneshot(iohandler_get_aio_context(),
                                gpu_tell_of_new_size, base);
    }
    return true;
}
