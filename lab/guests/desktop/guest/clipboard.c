/* SPDX-License-Identifier: GPL-2.0-or-later */
/* As much of a SPICE agent as a clipboard of one short text needs. */

#include "agent.h"

#include <fcntl.h>
#include <poll.h>
#include <spice/vd_agent.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#define MAX_TEXT 256
#define RETRY_MS 20

/* Every message that we care for fits into one chunk. */
typedef struct __attribute__((packed)) Message {
    VDIChunkHeader chunk;
    uint32_t protocol, type;
    uint64_t opaque;
    uint32_t size;
    uint32_t word; /* the first of the data */
    char rest[VD_AGENT_MAX_DATA_SIZE];
} Message;

static int port = -1;
static atomic_bool serving, stopping;
static char copied[MAX_TEXT], pasted[MAX_TEXT];

static void send_message(uint32_t type, uint32_t word, const void *rest,
                         size_t size)
{
    Message message = {
        .chunk = { VDP_CLIENT_PORT, sizeof(VDAgentMessage) + 4 + size },
        .protocol = VD_AGENT_PROTOCOL,
        .type = type,
        .size = 4 + size,
        .word = word,
    };

    memcpy(message.rest, rest, size);
    write_all(port, &message, sizeof(message.chunk) + message.chunk.size);
}

static void announce(bool ask_back)
{
    uint32_t abilities = 1 << VD_AGENT_CAP_CLIPBOARD_BY_DEMAND |
                         1 << VD_AGENT_CAP_MONITORS_CONFIG;

    send_message(VD_AGENT_ANNOUNCE_CAPABILITIES, ask_back, &abilities, 4);
}

static bool receive(void *data, size_t size)
{
    struct pollfd readable = { .fd = port, .events = POLLIN };

    for (size_t done = 0; done < size && !stopping;) {
        ssize_t got = 0;

        poll(&readable, 1, RETRY_MS);
        if (readable.revents & POLLIN) {
            got = read(port, (char *)data + done, size - done);
        } else if (readable.revents) {
            usleep(RETRY_MS * 1000); /* the host's end is closed */
        }
        done += got > 0 ? got : 0;
    }
    return !stopping;
}

static void *serve(void *opaque)
{
    Message in;

    while (receive(&in.chunk, sizeof(in.chunk)) &&
           in.chunk.size <= VD_AGENT_MAX_DATA_SIZE &&
           receive((char *)&in + sizeof(in.chunk), in.chunk.size)) {
        if (in.type == VD_AGENT_ANNOUNCE_CAPABILITIES && in.word) {
            announce(false);
        } else if (in.type == VD_AGENT_CLIPBOARD_GRAB) {
            send_message(VD_AGENT_CLIPBOARD_REQUEST,
                         VD_AGENT_CLIPBOARD_UTF8_TEXT, "", 0);
        } else if (in.type == VD_AGENT_CLIPBOARD_REQUEST) {
            send_message(VD_AGENT_CLIPBOARD, VD_AGENT_CLIPBOARD_UTF8_TEXT,
                         copied, strlen(copied));
        } else if (in.type == VD_AGENT_CLIPBOARD) {
            snprintf(pasted, MAX_TEXT, "%.*s", (int)in.size - 4, in.rest);
        }
    }
    close(port);
    serving = false;
    return opaque;
}

/* clipboard-open PORT */
static int clipboard_open(char **args, FILE *out)
{
    port = open(args[0], O_RDWR | O_CLOEXEC);
    if (port < 0) {
        return complain(out, args[0]);
    }
    serving = true;
    stopping = false;
    spawn(serve, NULL);
    return 0;
}
VERB("clipboard-open", 1, clipboard_open)

static int clipboard_close(char **args, FILE *out)
{
    (void)args, (void)out;
    for (stopping = true; serving;) {
        usleep(RETRY_MS * 1000);
    }
    return 0;
}
VERB("clipboard-close", 0, clipboard_close)

/* copy TEXT: offers it to the viewer. */
static int clipboard_copy(char **args, FILE *out)
{
    (void)out;
    snprintf(copied, MAX_TEXT, "%s", args[0]);
    send_message(VD_AGENT_CLIPBOARD_GRAB, VD_AGENT_CLIPBOARD_UTF8_TEXT, "", 0);
    return 0;
}
VERB("copy", 1, clipboard_copy)

/* paste: prints what the viewer has last offered. */
static int clipboard_paste(char **args, FILE *out)
{
    (void)args;
    fprintf(out, "%s\n", pasted);
    return 0;
}
VERB("paste", 0, clipboard_paste)
