/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The RAM block that holds a virtio-gpu's resources. */
#ifndef SPECULATION_CHANNELS_VIEWER_GPU_PIXELS_H
#define SPECULATION_CHANNELS_VIEWER_GPU_PIXELS_H

#include "hw/virtio/virtio-gpu.h"

typedef struct virtio_gpu_simple_resource GpuResource;

/* The page at which the pixels of @res begin. */
size_t gpu_pixels_page(VirtIOGPU *g, GpuResource *res);

/*
 * Makes res->image of the pixels that are at @page.  Fails if the format is
 * unknown, or the pages are taken or outside the block.
 */
bool gpu_pixels_claim(VirtIOGPU *g, GpuResource *res, size_t page);

#endif
