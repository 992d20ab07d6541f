/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VNC viewer: pixels, the cursor's shape, and keys. */

#include "viewer.h"

#include <glib-unix.h>
#include <rfb/rfbclient.h>

static rfbClient *client;

static rfbBool vnc_resize(rfbClient *vnc)
{
    g_free(vnc->frameBuffer);
    vnc->frameBuffer = g_malloc0_n(vnc->height, vnc->width * 4);
    screen_set(vnc->frameBuffer, vnc->width, vnc->height, vnc->width * 4);
    return TRUE;
}

static void vnc_update(rfbClient *vnc, int x, int y, int width, int height)
{
    screen_changed(x, y, width, height);
}

static void vnc_cursor(rfbClient *vnc, int hot_x, int hot_y, int width,
                       int height, int pixel_bytes)
{
    printf("cursor %d\n", vnc->rcSource[0]);
}

static gboolean vnc_readable(int fd, GIOCondition unused, void *data)
{
    do {
        if (!HandleRFBServerMessage(client)) {
            exit(1);
        }
    } while (client->buffered);
    return G_SOURCE_CONTINUE;
}

/* The library ignores an extended resize of screen 0, which is QEMU's. */
static void vnc_ask_for_plain_resizes(void)
{
    const uint32_t message[] = {
        GUINT32_TO_BE(rfbSetEncodings << 24 | 4),
        GUINT32_TO_BE(rfbEncodingHextile),
        GUINT32_TO_BE(rfbEncodingNewFBSize),
        GUINT32_TO_BE(rfbEncodingRichCursor),
        GUINT32_TO_BE(rfbEncodingQemuExtendedKeyEvent),
    };

    WriteToRFBServer(client, (const char *)message, sizeof(message));
}

static void vnc_connect(const char *path)
{
    rfbEnableClientLogging = FALSE;
    client = rfbGetClient(8, 3, 4);
    client->format.redShift = 16;
    client->format.blueShift = 0;
    client->serverHost = strdup(path);
    client->appData.encodingsString = "hextile raw";
    client->appData.useRemoteCursor = TRUE;
    client->canHandleNewFBSize = TRUE;
    client->MallocFrameBuffer = vnc_resize;
    client->GotFrameBufferUpdate = vnc_update;
    client->GotCursorShape = vnc_cursor;
    if (!rfbInitClient(client, NULL, NULL)) {
        exit(1);
    }
    vnc_ask_for_plain_resizes();
    g_unix_fd_add(client->sock, G_IO_IN | G_IO_HUP, vnc_readable, NULL);
}

static void vnc_key(int scancode, bool down)
{
    SendExtendedKeyEvent(client, 0, scancode, down);
}

const Protocol vnc_protocol = { .connect = vnc_connect, .key = vnc_key };
