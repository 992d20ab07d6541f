/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What has changed on a screen since the frame before. */
#include "qemu/osdep.h"
#include "speculation/channels/viewer/frame.h"
#include "speculation/viewer-hooks.h"

#define PIXEL_BYTES 4

typedef struct Patch {
    int x, y, width, height;
    pixman_image_t *image;
} Patch;

static void patch_free_pixels(pixman_image_t *image, void *pixels)
{
    g_free(pixels);
}

static void patch_clear(void *patch)
{
    pixman_image_unref(((Patch *)patch)->image);
}

static Patch patch_copy(DisplaySurface *surface, const pixman_box32_t *box)
{
    Patch patch = { box->x1, box->y1, box->x2 - box->x1, box->y2 - box->y1 };
    size_t stride = (size_t)patch.width * PIXEL_BYTES;
    uint8_t *pixels = g_malloc0_n(patch.height, stride);

    patch.image = pixman_image_create_bits(
        PIXMAN_x8r8g8b8, patch.width, patch.height, (void *)pixels, stride);
    pixman_image_set_destroy_function(patch.image, patch_free_pixels, pixels);
    pixman_image_composite32(PIXMAN_OP_SRC, surface->image, NULL, patch.image,
                             patch.x, patch.y, 0, 0, 0, 0, patch.width,
                             patch.height);
    return patch;
}

static bool surfaces_are_alike(DisplaySurface *a, DisplaySurface *b)
{
    return surface_width(a) == surface_width(b) &&
           surface_height(a) == surface_height(b) &&
           surface_format(a) == surface_format(b);
}

static const uint8_t *surface_pixel(DisplaySurface *surface, int x, int y)
{
    return (uint8_t *)surface_data(surface) +
           (ptrdiff_t)y * surface_stride(surface) + (size_t)x * PIXEL_BYTES;
}

void frame_trim_damage(pixman_region32_t *damage, DisplaySurface *surface,
                       DisplaySurface *shown)
{
    g_autoptr(GArray) changed = NULL;
    const pixman_box32_t *box;
    int count;

    if (!surfaces_are_alike(surface, shown)) {
        return;
    }
    changed = g_array_new(false, false, sizeof(pixman_box32_t));
    pixman_region32_intersect_rect(damage, damage, 0, 0, surface_width(shown),
                                   surface_height(shown));
    for (box = pixman_region32_rectangles(damage, &count); count--; box++) {
        for (int y = box->y1; y < box->y2; y++) {
            pixman_box32_t row = { box->x1, y, box->x2, y + 1 };

            if (memcmp(surface_pixel(surface, row.x1, y),
                       surface_pixel(shown, row.x1, y),
                       (size_t)(row.x2 - row.x1) * PIXEL_BYTES)) {
                g_array_append_val(changed, row);
            }
        }
    }
    pixman_region32_fini(damage);
    pixman_region32_init_rects(damage, (void *)changed->data, changed->len);
}

void frame_copy_pixels(Frame *frame, DisplaySurface *surface,
                       pixman_region32_t *damage)
{
    const pixman_box32_t *boxes;
    int count;

    frame->width = surface_width(surface);
    frame->height = surface_height(surface);
    pixman_region32_intersect_rect(damage, damage, 0, 0, frame->width,
                                   frame->height);
    boxes = pixman_region32_rectangles(damage, &count);
    frame->patches = g_array_sized_new(false, false, sizeof(Patch), count);
    g_array_set_clear_func(frame->patches, patch_clear);
    for (int i = 0; i < count; i++) {
        Patch patch = patch_copy(surface, &boxes[i]);

        g_array_append_val(frame->patches, patch);
        frame->bytes += (size_t)patch.width * patch.height * PIXEL_BYTES;
    }
}

static void patch_become_surface(const Patch *patch, QemuConsole *con,
                                 DisplaySurface **shown)
{
    DisplayChangeListener *dcl = NULL;
    DisplaySurface *old = *shown;

    *shown = qemu_create_displaysurface_pixman(patch->image);
    while ((dcl = qemu_console_next_listener(con, dcl))) {
        if (dcl->ops->dpy_gfx_switch) {
            dcl->ops->dpy_gfx_switch(dcl, *shown);
        }
    }
    qemu_free_displaysurface(old);
}

void frame_show_pixels(const Frame *frame, QemuConsole *con,
                       DisplaySurface **shown)
{
    for (guint i = 0; frame->patches && i < frame->patches->len; i++) {
        const Patch *patch = &g_array_index(frame->patches, Patch, i);
        DisplayChangeListener *dcl = NULL;

        if (patch->width == frame->width && patch->height == frame->height) {
            patch_become_surface(patch, con, shown);
        } else if (surface_width(*shown) != frame->width ||
                   surface_height(*shown) != frame->height) {
            return; /* the frame with the new size was discarded */
        } else {
            pixman_image_composite32(PIXMAN_OP_SRC, patch->image, NULL,
                                     (*shown)->image, 0, 0, 0, 0, patch->x,
                                     patch->y, patch->width, patch->height);
        }
        while ((dcl = qemu_console_next_listener(con, dcl))) {
            if (dcl->ops->dpy_gfx_update) {
                dcl->ops->dpy_gfx_update(dcl, patch->x, patch->y, patch->width,
                                         patch->height);
            }
        }
    }
}

void frame_clear(Frame *frame)
{
    g_clear_pointer(&frame->patches, g_array_unref);
    g_clear_pointer(&frame->cursor.shape, cursor_unref);
}
