/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Verbs that draw, through the kernel's mode setting.
 *
 * A pixel's red and green are the low bytes of its x and y.  Its blue is a
 * shade that the test chooses, and so tells which drawing it is from.
 */

#include "agent.h"

#include <drm.h>
#include <fcntl.h>
#include <linux/input.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define CURSOR_SIZE 64
#define GLYPH_SIZE 16

typedef struct Buffer {
    struct drm_mode_create_dumb dumb;
    uint8_t *pixels;
    uint32_t fb;
} Buffer;

static int card = -1;
static uint32_t crtc, connector;
static Buffer screen;

static bool open_card(void)
{
    struct drm_mode_card_res resources = {
        .crtc_id_ptr = (uintptr_t)&crtc,
        .connector_id_ptr = (uintptr_t)&connector,
        .count_crtcs = 1,
        .count_connectors = 1,
    };

    if (card < 0) {
        card = open("/dev/dri/card0", O_RDWR | O_CLOEXEC);
    }
    return !ioctl(card, DRM_IOCTL_MODE_GETRESOURCES, &resources);
}

static bool buffer_create(Buffer *buffer, uint32_t width, uint32_t height)
{
    struct drm_mode_map_dumb map = {};

    *buffer = (Buffer){ .dumb = { height, width, .bpp = 32 } };
    if (ioctl(card, DRM_IOCTL_MODE_CREATE_DUMB, &buffer->dumb)) {
        return false;
    }
    map.handle = buffer->dumb.handle;
    if (ioctl(card, DRM_IOCTL_MODE_MAP_DUMB, &map)) {
        return false;
    }
    buffer->pixels = mmap(NULL, buffer->dumb.size, PROT_READ | PROT_WRITE,
                          MAP_SHARED, card, map.offset);
    return buffer->pixels != MAP_FAILED;
}

static void buffer_destroy(Buffer *buffer)
{
    struct drm_mode_destroy_dumb destroy = { buffer->dumb.handle };

    if (buffer->pixels) {
        munmap(buffer->pixels, buffer->dumb.size);
        ioctl(card, DRM_IOCTL_MODE_RMFB, &buffer->fb);
        ioctl(card, DRM_IOCTL_MODE_DESTROY_DUMB, &destroy);
    }
}

static void buffer_fill(Buffer *buffer, struct drm_clip_rect area, int shade)
{
    for (uint32_t y = area.y1; y < area.y2; y++) {
        uint32_t *row = (uint32_t *)(buffer->pixels + y * buffer->dumb.pitch);

        for (uint32_t x = area.x1; x < area.x2; x++) {
            row[x] = 0xff000000 | (x & 255) << 16 | (y & 255) << 8 | shade;
        }
    }
}

static struct drm_clip_rect all_of(const Buffer *buffer)
{
    return (struct drm_clip_rect){ 0, 0, buffer->dumb.width,
                                   buffer->dumb.height };
}

static void draw(struct drm_clip_rect area, int shade)
{
    struct drm_mode_fb_dirty_cmd dirty = {
        .fb_id = screen.fb,
        .num_clips = 1,
        .clips_ptr = (uintptr_t)&area,
    };

    buffer_fill(&screen, area, shade);
    /* Fails on a card that shows its memory as it is. */
    ioctl(card, DRM_IOCTL_MODE_DIRTYFB, &dirty);
}

/* mode WIDTH HEIGHT SHADE: shows a new buffer. */
static int screen_mode(char **args, FILE *out)
{
    uint16_t width = atoi(args[0]), height = atoi(args[1]);
    struct drm_mode_fb_cmd fb = { 0, width, height, .bpp = 32, .depth = 24 };
    struct drm_mode_crtc setting = {
        .set_connectors_ptr = (uintptr_t)&connector,
        .count_connectors = 1,
        .mode_valid = true,
        .mode = { 60000, width, width + 8, width + 16, width + 24, 0, height,
                  height + 1, height + 2, height + 3, .name = "lab" },
    };
    Buffer next;

    if (!open_card() || !buffer_create(&next, width, height)) {
        return complain(out, "a new buffer");
    }
    buffer_fill(&next, all_of(&next), atoi(args[2]));
    fb.pitch = next.dumb.pitch;
    fb.handle = next.dumb.handle;
    if (ioctl(card, DRM_IOCTL_MODE_ADDFB, &fb)) {
        return complain(out, "ADDFB");
    }
    setting.crtc_id = crtc;
    setting.fb_id = next.fb = fb.fb_id;
    if (ioctl(card, DRM_IOCTL_MODE_SETCRTC, &setting)) {
        return complain(out, "SETCRTC");
    }
    buffer_destroy(&screen);
    screen = next;
    return 0;
}
VERB("mode", 3, screen_mode)

/* blank: switches the screen off, until the next mode. */
static int screen_blank(char **args, FILE *out)
{
    struct drm_mode_crtc setting = { .crtc_id = crtc };

    (void)args;
    return ioctl(card, DRM_IOCTL_MODE_SETCRTC, &setting)
               ? complain(out, "SETCRTC")
               : 0;
}
VERB("blank", 0, screen_blank)

/* paint SHADE [LEFT TOP RIGHT BOTTOM] */
static int screen_paint(char **args, FILE *out)
{
    struct drm_clip_rect area = all_of(&screen);

    (void)out;
    if (args[1]) {
        area = (struct drm_clip_rect){ atoi(args[1]), atoi(args[2]),
                                       atoi(args[3]), atoi(args[4]) };
    }
    draw(area, atoi(args[0]));
    return 0;
}
VERB("paint", 1, screen_paint)

/* cursor SHADE X Y: shade 0 hides it. */
static int screen_cursor(char **args, FILE *out)
{
    static Buffer shown;
    struct drm_mode_cursor cursor = {
        .flags = DRM_MODE_CURSOR_BO | DRM_MODE_CURSOR_MOVE,
        .crtc_id = crtc,
        .x = atoi(args[1]),
        .y = atoi(args[2]),
        .width = CURSOR_SIZE,
        .height = CURSOR_SIZE,
    };
    Buffer next = {};

    if (atoi(args[0])) {
        if (!buffer_create(&next, CURSOR_SIZE, CURSOR_SIZE)) {
            return complain(out, "a new buffer");
        }
        buffer_fill(&next, all_of(&next), atoi(args[0]));
        cursor.handle = next.dumb.handle;
    }
    if (ioctl(card, DRM_IOCTL_MODE_CURSOR, &cursor)) {
        return complain(out, "CURSOR");
    }
    buffer_destroy(&shown);
    shown = next;
    return 0;
}
VERB("cursor", 3, screen_cursor)

static int keyboard = -1, disk = -1;

static void *echo_keys(void *opaque)
{
    struct input_event event;

    while (read(keyboard, &event, sizeof(event)) == sizeof(event)) {
        if (event.type != EV_KEY || event.value != 1) {
            continue;
        }
        if (disk >= 0 &&
            (pwrite(disk, &event, sizeof(event), 0) < 0 || fdatasync(disk))) {
            exit(complain(stderr, "saving a key"));
        }
        draw((struct drm_clip_rect){ 0, 0, GLYPH_SIZE, GLYPH_SIZE },
             event.code);
    }
    return opaque;
}

/*
 * echo-keys DEVICE [DISK]: paints the top left corner with the code of each
 * key that is pressed, after saving it on the disk.
 */
static int screen_echo_keys(char **args, FILE *out)
{
    keyboard = open(args[0], O_RDWR | O_CLOEXEC);
    if (keyboard < 0 ||
        (args[1] && (disk = open(args[1], O_WRONLY | O_CLOEXEC)) < 0)) {
        return complain(out, "open");
    }
    spawn(echo_keys, NULL);
    return 0;
}
VERB("echo-keys", 1, screen_echo_keys)

/* is-down CODE: prints 1 if that key is down.  After echo-keys. */
static int screen_is_down(char **args, FILE *out)
{
    uint8_t keys[KEY_CNT / 8];
    int code = atoi(args[0]);

    if (ioctl(keyboard, EVIOCGKEY(sizeof(keys)), keys) < 0) {
        return complain(out, "EVIOCGKEY");
    }
    fprintf(out, "%d\n", keys[code / 8] >> code % 8 & 1);
    return 0;
}
VERB("is-down", 1, screen_is_down)

/* scroll-lock 0|1: sets that light.  After echo-keys. */
static int screen_scroll_lock(char **args, FILE *out)
{
    struct input_event event = {
        .type = EV_LED,
        .code = LED_SCROLLL,
        .value = atoi(args[0]),
    };

    return write_all(keyboard, &event, sizeof(event)) ? 0
                                                      : complain(out, "write");
}
VERB("scroll-lock", 1, screen_scroll_lock)
