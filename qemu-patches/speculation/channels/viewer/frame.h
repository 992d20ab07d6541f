/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What has changed on a screen since the frame before. */
#ifndef SPECULATION_CHANNELS_VIEWER_FRAME_H
#define SPECULATION_CHANNELS_VIEWER_FRAME_H

#include "ui/console.h"

typedef struct CursorChange {
    QEMUCursor *shape; /* NULL: as before */
    bool placed;       /* the rest is set */
    bool visible;
    int x, y;
} CursorChange;

/* All zero changes nothing. */
typedef struct Frame {
    int width, height; /* of the screen, if there are patches */
    GArray *patches;
    size_t bytes;
    CursorChange cursor;
} Frame;

/* Takes the rows in which @surface is as @shown out of @damage. */
void frame_trim_damage(pixman_region32_t *damage, DisplaySurface *surface,
                       DisplaySurface *shown);

/* Copies @damage, which must be all of @surface if that has a new size. */
void frame_copy_pixels(Frame *frame, DisplaySurface *surface,
                       pixman_region32_t *damage);

/* Changes or replaces @shown, and tells the listeners of @con. */
void frame_show_pixels(const Frame *frame, QemuConsole *con,
                       DisplaySurface **shown);

void frame_clear(Frame *frame);

#endif
