/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The gate of each graphic console.
 *
 * The device draws on its own surface, and viewers see another.  At each of
 * their refreshes, what has changed is copied into a frame, which passes the
 * gate like any output.
 *
 * A screen is a state and not a stream, so a frame may be left out: its damage
 * goes into a later one.  That is how a screen never makes the VM wait.  Inside
 * an explicit speculation only checkpoints take frames, since no others could
 * be seen before the last.  An empty frame stands for the rest.
 */
#include "qemu/osdep.h"
#include "qemu/coroutine.h"
#include "qemu/main-loop.h"
#include "qemu/timer.h"
#include "ui/console-priv.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/base/participants.h"
#include "speculation/channels/viewer/frame.h"
#include "speculation/channels/viewer/viewer.h"
#include "speculation/gate/output.h"
#include "speculation/hooks.h"
#include "speculation/timeline/explicit.h"
#include "speculation/viewer-hooks.h"

#define MAX_HELD_FRAMES 64
/* Pixels that may be held, in units of the whole screen. */
#define MAX_HELD_SCREENS 4
/* More damage than this is merged into one rectangle. */
#define MAX_DAMAGE_BOXES 32
#define DUMP_PATIENCE_MS 1000

typedef struct HeldFrame {
    Frame frame;
    SpecScreen *screen;
    uint64_t number; /* 0 for an empty frame */
    bool blank;
    bool sent;
} HeldFrame;

struct SpecScreen {
    SpecChannel channel;
    QemuConsole *con;
    DisplaySurface *shown;
    bool shown_is_blank;
    bool blank;    /* the device's surface */
    bool stale;    /* that surface is from before the last rollback */
    bool restored; /* the rollback in progress has replaced it */
    bool drawing;
    GSList *retired; /* surfaces that the device may be drawing on still */

    /* Changes that are in no frame yet */
    pixman_region32_t damage;
    CursorChange cursor;
    bool left_out; /* a frame of them is due as soon as it can be taken */

    uint64_t last_number;
    size_t held_bytes;
    bool updating;    /* the caller's viewer will look next */
    bool passing;     /* the hooks are called for released output */
    QEMUBH *catch_up; /* viewers need not wait for their next refresh */
    QLIST_ENTRY(SpecScreen) next;
};

static QLIST_HEAD(, SpecScreen) screens;

static SpecScreen *screen_of(SpecChannel *channel)
{
    return container_of(channel, SpecScreen, channel);
}

static HeldFrame *frame_of(GateItem *item)
{
    return (HeldFrame *)container_of(item, SpecItem, gate)->data;
}

static void screen_show_cursor(SpecScreen *screen, const CursorChange *cursor)
{
    screen->passing = true;
    if (cursor->shape) {
        dpy_cursor_define(screen->con, cursor->shape);
    }
    if (cursor->placed) {
        dpy_mouse_set(screen->con, cursor->x, cursor->y, cursor->visible);
    }
    screen->passing = false;
}

static bool screen_send(SpecChannel *channel, SpecItem *item)
{
    SpecScreen *screen = screen_of(channel);
    Frame *frame = &frame_of(&item->gate)->frame;

    frame_of(&item->gate)->sent = true;
    frame_show_pixels(frame, screen->con, &screen->shown);
    screen_show_cursor(screen, &frame->cursor);
    if (frame->patches) {
        screen->shown_is_blank = frame_of(&item->gate)->blank;
    }
    if (!screen->updating) {
        qemu_bh_schedule(screen->catch_up);
    }
    return true;
}

static void screen_damage_all(SpecScreen *screen)
{
    DisplaySurface *surface = screen->con->surface;
    pixman_box32_t all = { 0, 0, surface_width(surface),
                           surface_height(surface) };

    pixman_region32_reset(&screen->damage, &all);
}

static void screen_clear(SpecItem *item)
{
    HeldFrame *held = frame_of(&item->gate);

    if (held->frame.patches && !held->sent) {
        screen_damage_all(held->screen);
    }
    held->screen->held_bytes -= held->frame.bytes;
    frame_clear(&held->frame);
}

static bool screen_is_speculative(SpecScreen *screen)
{
    return spec_open_count() && !spec_channel_bypasses(&screen->channel);
}

static bool screen_has_room(SpecScreen *screen)
{
    DisplaySurface *surface = screen->con->surface;
    size_t pixels = (size_t)surface_width(surface) * surface_height(surface);

    return screen->channel.output.items.length < MAX_HELD_FRAMES &&
           screen->held_bytes < MAX_HELD_SCREENS * pixels * sizeof(uint32_t);
}

/* Whether viewers have a blank screen once all held frames are released. */
static bool screen_ends_blank(SpecScreen *screen)
{
    for (GList *link = screen->channel.output.items.tail; link;
         link = link->prev) {
        if (frame_of(link->data)->frame.patches) {
            return frame_of(link->data)->blank;
        }
    }
    return screen->shown_is_blank;
}

/* Has the device draw.  Returns whether there is anything for a frame. */
static bool screen_draw(SpecScreen *screen)
{
    QemuConsole *con = screen->con;

    if (con->hw_ops->gfx_update) {
        screen->drawing = true;
        con->hw_ops->gfx_update(con->hw);
        screen->drawing = false;
        g_clear_slist(&screen->retired,
                      (GDestroyNotify)qemu_free_displaysurface);
    }
    /* A blank surface has the size of the last, which may be speculative. */
    if (screen->blank && screen_ends_blank(screen)) {
        pixman_region32_clear(&screen->damage);
    }
    /* A page flip or a rollback damages all, and often changes little. */
    if (!screen->held_bytes && !screen->stale) {
        frame_trim_damage(&screen->damage, con->surface, screen->shown);
        if (!pixman_region32_not_empty(&screen->damage)) {
            screen->shown_is_blank |= screen->blank;
        }
    }
    return pixman_region32_not_empty(&screen->damage) || screen->cursor.shape ||
           screen->cursor.placed;
}

static SpecItem *screen_new_item(SpecScreen *screen)
{
    SpecItem *item = spec_item_new(sizeof(HeldFrame));

    *frame_of(&item->gate) = (HeldFrame){ .screen = screen };
    return item;
}

static void screen_take_frame(SpecScreen *screen)
{
    SpecItem *item;
    HeldFrame *held;

    screen->left_out = !screen_has_room(screen);
    if (screen->left_out || !screen_draw(screen)) {
        return;
    }
    item = screen_new_item(screen);
    held = frame_of(&item->gate);
    held->number = ++screen->last_number;
    held->frame.cursor = screen->cursor;
    screen->cursor = (CursorChange){};
    if (pixman_region32_not_empty(&screen->damage)) {
        frame_copy_pixels(&held->frame, screen->con->surface, &screen->damage);
        pixman_region32_clear(&screen->damage);
        held->blank = screen->blank;
        screen->held_bytes += held->frame.bytes;
    }
    /* The marks come after the copy, during which the vCPUs may have drawn. */
    spec_output_hold(&screen->channel, item);
}

static void screen_take_empty_frame(SpecScreen *screen)
{
    GateItem *newest = gate_newest(&screen->channel.output);

    screen->left_out = true;
    if ((!newest || frame_of(newest)->number) && screen_draw(screen)) {
        spec_output_hold(&screen->channel, screen_new_item(screen));
    }
}

void speculation_screen_update(SpecScreen *screen)
{
    if (screen->passing) {
        return;
    }
    screen->updating = true;
    if (screen_is_speculative(screen)) {
        screen_take_empty_frame(screen);
    } else {
        screen_take_frame(screen);
    }
    screen->updating = false;
}

/* Takes the frames that viewers see for as long as the speculation is open. */
static bool screens_prepare(Error **errp)
{
    SpecScreen *screen;

    /* After a rollback, those of the checkpoint are already in the gate. */
    if (!speculation_is_restoring()) {
        QLIST_FOREACH(screen, &screens, next) {
            screen_take_frame(screen);
        }
    }
    return true;
}

static void screen_catch_up(void *opaque)
{
    SpecScreen *screen = opaque;
    DisplayChangeListener *dcl = NULL;

    if (screen->left_out) {
        speculation_screen_update(screen);
    }
    /* Take no new frame here: it would ask for the next commit, without end. */
    screen->passing = true;
    while ((dcl = qemu_console_next_listener(screen->con, dcl))) {
        if (dcl->ops->dpy_refresh) {
            dcl->ops->dpy_refresh(dcl);
        }
    }
    screen->passing = false;
}

static void screen_rolled_back(SpecChannel *channel, bool drop_input)
{
    SpecScreen *screen = screen_of(channel);

    /* A VGA would keep glyphs that it drew from a font that is gone. */
    graphic_hw_invalidate(screen->con);

    /* A card without a valid mode draws nothing, so wait until it does. */
    screen->stale = !screen->restored;
    screen->restored = false;
    if (screen->stale) {
        pixman_region32_clear(&screen->damage);
    }
}

static const SpecChannelOps screen_ops = {
    .send = screen_send,
    .clear = screen_clear,
    .rolled_back = screen_rolled_back,
};

void speculation_screen_replace(SpecScreen *screen, DisplaySurface *old)
{
    /* A VGA lets go of the BQL as it draws, and a vCPU may then reset it. */
    if (screen->drawing) {
        screen->retired = g_slist_prepend(screen->retired, old);
    } else {
        qemu_free_displaysurface(old);
    }
    screen->blank = surface_is_placeholder(screen->con->surface);
    screen->stale = false;
    screen->restored = speculation_is_restoring() && !screen->drawing;
    screen_damage_all(screen);
}

void speculation_screen_blanked(QemuConsole *con)
{
    if (con->gate) {
        con->gate->blank = true;
    }
}

bool spec_screen_is_blank(QemuConsole *con)
{
    return con->gate->blank;
}

void speculation_screen_damage(SpecScreen *screen, int x, int y, int w, int h)
{
    pixman_region32_t *damage = &screen->damage;

    if (w <= 0 || h <= 0) {
        return;
    }
    if (screen->blank || screen->stale) {
        screen->blank = screen->stale = false;
        screen_damage_all(screen);
    }
    pixman_region32_union_rect(damage, damage, x, y, w, h);
    if (pixman_region32_n_rects(damage) > MAX_DAMAGE_BOXES) {
        pixman_box32_t all = *pixman_region32_extents(damage);

        pixman_region32_reset(damage, &all);
    }
}

bool speculation_screen_hold_cursor(SpecScreen *screen, QEMUCursor *cursor)
{
    QEMUCursor *copy;

    if (screen->passing) {
        return false;
    }
    /* The device goes on writing to its own. */
    copy = cursor_alloc(cursor->width, cursor->height);
    copy->hot_x = cursor->hot_x;
    copy->hot_y = cursor->hot_y;
    memcpy(copy->data, cursor->data,
           sizeof(*copy->data) * copy->width * copy->height);
    cursor_unref(screen->cursor.shape);
    screen->cursor.shape = copy;
    return true;
}

bool speculation_screen_hold_pointer(SpecScreen *screen, int x, int y,
                                     bool visible)
{
    CursorChange *cursor = &screen->cursor;

    if (screen->passing) {
        return false;
    }
    *cursor = (CursorChange){ cursor->shape, true, visible, x, y };
    if (spec_output_is_open(&screen->channel)) {
        screen_show_cursor(screen, cursor);
        cursor_unref(cursor->shape);
        *cursor = (CursorChange){};
    }
    return true;
}

void spec_screen_reset_cursor(QemuConsole *con)
{
    cursor_unref(con->gate->cursor.shape);
    con->gate->cursor = (CursorChange){ .placed = true };
}

DisplaySurface *speculation_screen_shown(SpecScreen *screen)
{
    return screen->shown;
}

/* Whether a frame up to @number is held, but not by an undecided owner. */
static bool screen_will_show(SpecScreen *screen, uint64_t number)
{
    GateItem *oldest = gate_oldest(&screen->channel.output);

    return oldest && frame_of(oldest)->number <= number &&
           !(spec_open_has_undecided() && oldest->depends_on.of[MARK_EXPLICIT]);
}

DisplaySurface *coroutine_fn speculation_screen_co_dump(QemuConsole *con)
{
    int64_t end_ms = spec_now_ms() + DUMP_PATIENCE_MS;
    SpecScreen *screen = con->gate;
    uint64_t number;

    if (!screen) {
        return NULL;
    }
    number = screen->last_number + screen->left_out;
    while (screen_will_show(screen, number) && spec_now_ms() < end_ms) {
        qemu_co_sleep_ns(QEMU_CLOCK_REALTIME, SCALE_MS);
    }
    return screen->shown;
}

SpecScreen *speculation_screen_new(QemuConsole *con, const char *message)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_CHANNEL,
        .prepare = screens_prepare,
    };
    g_autofree char *name = NULL;
    SpecScreen *screen;

    if (!spec_config) {
        return NULL;
    }
    screen = g_new0(SpecScreen, 1);
    screen->con = con;
    screen->shown = qemu_create_placeholder_surface(640, 480, message);
    screen->shown_is_blank = true;
    screen->catch_up =
        aio_bh_new(iohandler_get_aio_context(), screen_catch_up, screen);
    pixman_region32_init(&screen->damage);
    QLIST_INSERT_HEAD(&screens, screen, next);
    spec_participant_add(&participant);

    name = con->index ? g_strdup_printf("display%d", con->index)
                      : g_strdup("display");
    spec_channel_add(&screen->channel, &screen_ops,
                     SPECULATION_CHANNEL_KIND_DISPLAY, name, "display");
    return screen;
}
