/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A viewer without a window, on the libraries of virt-viewer and of common VNC
 * clients: "viewer spice|vnc SOCKET".
 *
 * It takes commands on its standard input, and prints a line for each thing
 * that the server tells it.  It exits when either connection ends.
 */
#ifndef LAB_VIEWER_H
#define LAB_VIEWER_H

#include <glib.h>
#include <stdbool.h>
#include <stdint.h>

typedef struct Protocol {
    void (*connect)(const char *path);
    void (*key)(int scancode, bool down);
    void (*command)(const char *verb, const char *rest); /* may be NULL */
} Protocol;

extern const Protocol spice_protocol, vnc_protocol;

/* The library's frame buffer, of x8r8g8b8.  NULL while there is none. */
void screen_set(const void *pixels, int width, int height, int stride);

/* Reports the blue values in an area that the server has drawn. */
void screen_changed(int x, int y, int width, int height);

#endif
