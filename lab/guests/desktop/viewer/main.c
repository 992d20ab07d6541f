/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The commands and the screen, which both protocols share. */

#include "viewer.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const Protocol *protocol;
static const uint8_t *screen;
static int screen_width, screen_height, screen_stride;

void screen_set(const void *pixels, int width, int height, int stride)
{
    screen = pixels;
    screen_width = width;
    screen_height = height;
    screen_stride = stride;
    if (pixels) {
        printf("size %d %d\n", width, height);
    }
}

static const uint8_t *pixel_at(int x, int y)
{
    return screen + y * screen_stride + x * 4;
}

void screen_changed(int x, int y, int width, int height)
{
    bool seen[256] = {};

    for (int row = y; screen && row < MIN(y + height, screen_height); row++) {
        for (int column = x; column < MIN(x + width, screen_width); column++) {
            seen[*pixel_at(column, row)] = true;
        }
    }
    for (int shade = 0; shade < 256; shade++) {
        if (seen[shade]) {
            printf("shade %d\n", shade);
        }
    }
}

/* In the format of QEMU's screendump. */
static void dump(const char *path)
{
    g_autoptr(GString) ppm = g_string_new(NULL);

    g_string_printf(ppm, "P6\n%d %d\n255\n", screen_width, screen_height);
    for (int y = 0; screen && y < screen_height; y++) {
        for (int x = 0; x < screen_width; x++) {
            for (int colour = 2; colour >= 0; colour--) {
                g_string_append_c(ppm, pixel_at(x, y)[colour]);
            }
        }
    }
    if (!g_file_set_contents(path, ppm->str, ppm->len, NULL)) {
        g_error("cannot write %s", path);
    }
    printf("dumped\n");
}

static gboolean take_command(GIOChannel *input, GIOCondition unused, void *data)
{
    g_autofree char *verb = NULL;
    char *rest;

    if (g_io_channel_read_line(input, &verb, NULL, NULL, NULL) !=
            G_IO_STATUS_NORMAL ||
        !(rest = strchr(g_strchomp(verb), ' '))) {
        exit(0);
    }
    *rest++ = '\0';
    if (g_str_equal(verb, "dump")) {
        dump(rest);
    } else if (g_str_equal(verb, "down") || g_str_equal(verb, "up")) {
        protocol->key(atoi(rest), g_str_equal(verb, "down"));
    } else if (protocol->command) {
        protocol->command(verb, rest);
    }
    return G_SOURCE_CONTINUE;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: viewer spice|vnc SOCKET\n");
        return 2;
    }
    setlinebuf(stdout);
    protocol = g_str_equal(argv[1], "spice") ? &spice_protocol : &vnc_protocol;
    protocol->connect(argv[2]);
    g_io_add_watch(g_io_channel_unix_new(STDIN_FILENO), G_IO_IN | G_IO_HUP,
                   take_command, NULL);
    g_main_loop_run(g_main_loop_new(NULL, false));
    return 0;
}
