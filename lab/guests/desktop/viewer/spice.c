/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The SPICE viewer: also sound, the clipboard and the indicators. */

#include "viewer.h"

#include <spice-client.h>
#include <spice/vd_agent.h>
#include <stdio.h>
#include <stdlib.h>

#define CLIPBOARD VD_AGENT_CLIPBOARD_SELECTION_CLIPBOARD
#define TEXT VD_AGENT_CLIPBOARD_UTF8_TEXT
#define LEVEL_STEP 1000 /* as in programs/agent/sound.c */

static SpiceMainChannel *main_channel;
static SpiceInputsChannel *inputs;
static char *offered;

static void on_event(SpiceChannel *channel, SpiceChannelEvent event)
{
    if (event != SPICE_CHANNEL_OPENED) {
        exit(1);
    }
    if (SPICE_IS_INPUTS_CHANNEL(channel)) {
        printf("keyboard\n");
    }
}

static void on_mouse_mode(SpiceChannel *channel)
{
    int mode;

    g_object_get(channel, "mouse-mode", &mode, NULL);
    printf("absolute %d\n", mode == SPICE_MOUSE_MODE_CLIENT);
}

static void on_lights(SpiceChannel *channel)
{
    int lights;

    g_object_get(channel, "key-modifiers", &lights, NULL);
    printf("lights %d\n", lights);
}

static void on_surface(SpiceChannel *channel, int format, int width, int height,
                       int stride, int shmid, void *pixels)
{
    screen_set(pixels, width, height, stride);
}

static void on_no_surface(SpiceChannel *channel)
{
    screen_set(NULL, 0, 0, 0);
}

static void on_update(SpiceChannel *channel, int x, int y, int w, int h)
{
    screen_changed(x, y, w, h);
}

static void on_cursor(SpiceChannel *channel, int width, int height, int hot_x,
                      int hot_y, const uint8_t *rgba)
{
    printf("cursor %d\n", rgba[2]);
}

static void on_cursor_move(SpiceChannel *channel, int x, int y)
{
    printf("pointer %d %d\n", x, y);
}

static void on_cursor_hide(SpiceChannel *channel)
{
    printf("cursor 0\n");
}

static void on_sound(SpiceChannel *channel, const int16_t *samples, int bytes)
{
    int peak = 0;

    for (int i = 0; i < bytes / 2; i++) {
        peak = MAX(peak, abs(samples[i]));
    }
    printf("sound %d\n", (peak + LEVEL_STEP / 2) / LEVEL_STEP);
}

static void on_record(SpiceChannel *channel)
{
    printf("microphone\n");
}

static void on_port(SpiceChannel *channel, const char *bytes, int size)
{
    printf("port %.*s\n", size, bytes);
}

static gboolean on_grab(SpiceMainChannel *channel)
{
    printf("grab\n");
    spice_main_channel_clipboard_selection_request(channel, CLIPBOARD, TEXT);
    return true;
}

static void on_clipboard(SpiceMainChannel *channel, unsigned selection,
                         unsigned type, const char *text, unsigned size)
{
    printf("clipboard %.*s\n", (int)size, text);
}

static gboolean on_request(SpiceMainChannel *channel)
{
    spice_main_channel_clipboard_selection_notify(
        channel, CLIPBOARD, TEXT, (uint8_t *)offered, strlen(offered));
    return true;
}

static void on_agent(SpiceMainChannel *channel)
{
    int connected;

    g_object_get(channel, "agent-connected", &connected, NULL);
    printf("agent %d\n",
           connected && spice_main_channel_agent_test_capability(
                            channel, VD_AGENT_CAP_CLIPBOARD_BY_DEMAND));
}

#define ON(signal, handler) \
    g_signal_connect(channel, signal, G_CALLBACK(handler), NULL)

static void on_channel(SpiceSession *session, SpiceChannel *channel)
{
    int id;

    ON("channel-event", on_event);
    if (SPICE_IS_MAIN_CHANNEL(channel)) {
        main_channel = SPICE_MAIN_CHANNEL(channel);
        ON("main-mouse-update", on_mouse_mode);
        ON("main-agent-update", on_agent);
        ON("main-clipboard-selection-grab", on_grab);
        ON("main-clipboard-selection", on_clipboard);
        ON("main-clipboard-selection-request", on_request);
        return;
    }
    g_object_get(channel, "channel-id", &id, NULL);
    if (id) {
        return; /* of a further screen */
    }
    if (SPICE_IS_DISPLAY_CHANNEL(channel)) {
        ON("display-primary-create", on_surface);
        ON("display-primary-destroy", on_no_surface);
        ON("display-invalidate", on_update);
    } else if (SPICE_IS_CURSOR_CHANNEL(channel)) {
        ON("cursor-set", on_cursor);
        ON("cursor-move", on_cursor_move);
        ON("cursor-hide", on_cursor_hide);
    } else if (SPICE_IS_INPUTS_CHANNEL(channel)) {
        inputs = SPICE_INPUTS_CHANNEL(channel);
        ON("inputs-modifiers", on_lights);
    } else if (SPICE_IS_PLAYBACK_CHANNEL(channel)) {
        ON("playback-data", on_sound);
    } else if (SPICE_IS_RECORD_CHANNEL(channel)) {
        ON("record-start", on_record);
    } else if (SPICE_IS_PORT_CHANNEL(channel)) {
        ON("port-data", on_port);
    }
    spice_channel_connect(channel);
}

static void spice_connect(const char *path)
{
    SpiceSession *session = spice_session_new();

    g_object_set(session, "unix-path", path, "enable-usbredir", false,
                 "enable-smartcard", false, NULL);
    g_signal_connect(session, "channel-new", G_CALLBACK(on_channel), NULL);
    if (!spice_session_connect(session)) {
        exit(1);
    }
}

static void spice_key(int scancode, bool down)
{
    if (down) {
        spice_inputs_channel_key_press(inputs, scancode);
    } else {
        spice_inputs_channel_key_release(inputs, scancode);
    }
}

static void spice_command(const char *verb, const char *rest)
{
    int width, height;

    if (g_str_equal(verb, "copy")) {
        g_free(offered);
        offered = g_strdup(rest);
        spice_main_channel_clipboard_selection_grab(main_channel, CLIPBOARD,
                                                    &(uint32_t){ TEXT }, 1);
    } else if (g_str_equal(verb, "resize") &&
               sscanf(rest, "%d %d", &width, &height) == 2) {
        spice_main_channel_update_display_enabled(main_channel, 0, true, false);
        spice_main_channel_update_display(main_channel, 0, 0, 0, width, height,
                                          false);
        spice_main_channel_send_monitor_config(main_channel);
    }
}

const Protocol spice_protocol = { spice_connect, spice_key, spice_command };
