/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The gate of each character frontend that belongs to a device.
 *
 * Devices drop bytes that a backend refuses, so a write that cannot go
 * straight out is always taken whole; at the limit the vCPUs wait instead.
 */
#include "qemu/osdep.h"
#include "chardev/char-fe.h"
#include "qapi/error.h"
#include "qemu/main-loop.h"
#include "system/runstate.h"
#include "speculation/base/config.h"
#include "speculation/channels/char.h"
#include "speculation/gate/input-log.h"
#include "speculation/gate/output.h"
#include "speculation/hooks.h"
#include "speculation/state/disk/freeze.h"

/*
 * An item's private member counts the bytes that have been passed on.  In an
 * item without bytes, it tells that the guest has opened or closed its end.
 */
typedef struct SpecCharChannel {
    SpecChannel channel;
    CharBackend *be;
    CharBackend device; /* only the handlers and their opaque */
    guint watch;        /* for the backend to take bytes again */
    GQueue replay;      /* of SpecItem, oldest first */
    bool told_open;     /* what the backend knows of the guest's end */
    bool refused_input; /* for lack of room to record it */
    bool room_is_stale; /* the backend last asked before a rollback */
    Freeze freeze;
    QLIST_ENTRY(SpecCharChannel) next;
} SpecCharChannel;

static QLIST_HEAD(, SpecCharChannel) char_channels;

static SpecCharChannel *char_channel(SpecChannel *channel)
{
    return container_of(channel, SpecCharChannel, channel);
}

static gboolean char_backend_ready(void *unused, GIOCondition cond,
                                   void *opaque)
{
    SpecCharChannel *chr = opaque;

    chr->watch = 0;
    spec_output_retry();
    return G_SOURCE_REMOVE;
}

/* A rollback opens again what the backend never heard to be closed. */
static void char_tell_open(SpecCharChannel *chr, bool open)
{
    Chardev *backend = chr->be->chr;

    if (chr->told_open != open && backend &&
        CHARDEV_GET_CLASS(backend)->chr_set_fe_open) {
        chr->told_open = open;
        CHARDEV_GET_CLASS(backend)->chr_set_fe_open(backend, open);
    }
}

void speculation_char_set_open(CharBackend *be, bool open)
{
    SpecItem *item;

    if (!open) {
        freeze_end(&be->gate->freeze);
    }
    if (CHARDEV_GET_CLASS(be->chr)->chr_set_fe_open) {
        item = spec_item_new(0);
        item->private = open;
        spec_output_hold(&be->gate->channel, item);
    }
}

static bool char_send(SpecChannel *channel, SpecItem *item)
{
    SpecCharChannel *chr = char_channel(channel);

    if (!freeze_may_send(&chr->freeze)) {
        return false;
    }
    if (!item->gate.bytes) {
        char_tell_open(chr, item->private);
    }
    while (chr->be->chr && item->private < item->gate.bytes) {
        int written = qemu_chr_write(chr->be->chr, item->data + item->private,
                                     item->gate.bytes - item->private, false);

        if (written > 0) {
            item->private += written;
            continue;
        }
        if (written < 0 && errno != EAGAIN) {
            break; /* nobody listens, as for a direct write */
        }
        if (!chr->watch) {
            chr->watch = qemu_chr_fe_add_watch(chr->be, G_IO_OUT | G_IO_HUP,
                                               char_backend_ready, chr);
        }
        return !chr->watch;
    }
    return true;
}

bool spec_char_is_blocked(const SpecCharChannel *chr)
{
    return chr->channel.blocked;
}

bool speculation_char_hold(CharBackend *be, const uint8_t *buf, int len)
{
    if (len <= 0 || (!freeze_note_output(&be->gate->freeze, buf, len) &&
                     spec_output_is_open(&be->gate->channel))) {
        return false;
    }
    spec_output_hold_bytes(&be->gate->channel, buf, len);
    return true;
}

static int char_device_room(SpecCharChannel *chr)
{
    chr->refused_input = spec_input_is_full(&chr->channel);
    if (!chr->device.chr_can_read || !chr->device.chr_read ||
        chr->refused_input) {
        return 0;
    }
    return chr->device.chr_can_read(chr->device.opaque);
}

static int char_can_read(void *opaque)
{
    SpecCharChannel *chr = opaque;

    chr->room_is_stale = false;
    return chr->replay.length ? 0 : char_device_room(chr);
}

static void char_deliver(SpecCharChannel *chr, const uint8_t *buf, int len)
{
    if (spec_input_is_recorded(&chr->channel)) {
        spec_input_record_bytes(&chr->channel, buf, len);
    }
    freeze_note_input(&chr->freeze, buf, len);
    chr->device.chr_read(chr->device.opaque, buf, len);
}

/*
 * A backend asks for room before the main loop polls, and reads after that.
 * A rollback in between may have taken the room, and has older bytes to replay.
 */
static void char_read(void *opaque, const uint8_t *buf, int len)
{
    SpecCharChannel *chr = opaque;

    if (chr->room_is_stale && len > 0) {
        SpecItem *item = spec_item_new(len);

        memcpy(item->data, buf, len);
        g_queue_push_tail(&chr->replay, item);
    } else {
        char_deliver(chr, buf, len);
    }
}

static void char_event(void *opaque, QEMUChrEvent event)
{
    SpecCharChannel *chr = opaque;

    if (event == CHR_EVENT_CLOSED && chr->watch) {
        g_clear_handle_id(&chr->watch, g_source_remove);
        spec_output_retry();
    }
    if (chr->device.chr_event) {
        chr->device.chr_event(chr->device.opaque, event);
    }
}

/*
 * Line settings would reach a backend past the gate.  Of those that hear of an
 * open port, the others keep state about the guest that cannot be rolled back.
 */
static bool char_backend_is_gateable(Chardev *backend)
{
    ChardevClass *cc = CHARDEV_GET_CLASS(backend);

    return !cc->chr_ioctl &&
           (!cc->chr_set_fe_open ||
            object_dynamic_cast(OBJECT(backend), "chardev-spice"));
}

static int char_backend_changed(void *opaque)
{
    SpecCharChannel *chr = opaque;

    if (!char_backend_is_gateable(chr->be->chr)) {
        return -1;
    }
    chr->told_open = false;
    g_clear_handle_id(&chr->watch, g_source_remove);
    spec_output_retry();
    return chr->device.chr_be_change(chr->device.opaque);
}

void speculation_char_wrap_handlers(CharBackend *be)
{
    SpecCharChannel *chr = be->gate;

    chr->device = *be;
    be->opaque = chr;
    be->chr_can_read = be->chr_can_read ? char_can_read : NULL;
    be->chr_read = be->chr_read ? char_read : NULL;
    be->chr_be_change = be->chr_be_change ? char_backend_changed : NULL;
    be->chr_event = char_event;
}

static void char_feed_replay(SpecCharChannel *chr)
{
    SpecItem *item;
    int room;

    while ((item = g_queue_peek_head(&chr->replay)) &&
           (room = char_device_room(chr)) > 0) {
        size_t len = MIN(room, item->gate.bytes - item->private);

        char_deliver(chr, item->data + item->private, len);
        item->private += len;
        if (item->private == item->gate.bytes) {
            g_free(g_queue_pop_head(&chr->replay));
        }
        if (!chr->replay.length) {
            qemu_chr_fe_accept_input(chr->be);
        }
    }
}

/* A device that has room again only wakes the main loop, as backends poll. */
static void char_poll(Notifier *notifier, void *data)
{
    MainLoopPoll *poll = data;
    SpecCharChannel *chr;

    if (poll->state == MAIN_LOOP_POLL_FILL && runstate_is_running()) {
        QLIST_FOREACH(chr, &char_channels, next) {
            char_feed_replay(chr);
        }
    }
}

static void char_replay(SpecChannel *channel, SpecItem *item)
{
    g_queue_push_head(&char_channel(channel)->replay, item);
}

static void char_rolled_back(SpecChannel *channel, bool drop_input)
{
    SpecCharChannel *chr = char_channel(channel);

    if (drop_input) {
        g_queue_clear_full(&chr->replay, g_free);
    }
    chr->room_is_stale = true;
    qemu_chr_fe_accept_input(chr->be);
}

/* SPICE does not poll: it waits to be told of room. */
static void char_resume(SpecChannel *channel)
{
    SpecCharChannel *chr = char_channel(channel);

    if (chr->refused_input && !spec_input_is_full(channel)) {
        chr->refused_input = false;
        qemu_chr_fe_accept_input(chr->be);
    }
}

static const SpecChannelOps char_ops = {
    .send = char_send,
    .replay = char_replay,
    .rolled_back = char_rolled_back,
    .resume = char_resume,
};

bool speculation_char_attach(CharBackend *be, Error **errp)
{
    if (!spec_config) {
        return true;
    }
    if (!char_backend_is_gateable(be->chr)) {
        error_setg(errp,
                   "speculation: chardev '%s' (%s) learns of the guest past "
                   "the output gate. Use a socket, pty, pipe, file or "
                   "spicevmc",
                   be->chr->label, object_get_typename(OBJECT(be->chr)));
        return false;
    }
    be->gate = g_new0(SpecCharChannel, 1);
    be->gate->be = be;
    QLIST_INSERT_HEAD(&char_channels, be->gate, next);
    spec_channel_add(&be->gate->channel, &char_ops,
                     SPECULATION_CHANNEL_KIND_CHAR, be->chr->label, NULL);
    return true;
}

void speculation_char_detach(CharBackend *be)
{
    SpecCharChannel *chr = be->gate;

    be->chr_can_read = chr->device.chr_can_read;
    be->chr_read = chr->device.chr_read;
    be->chr_event = chr->device.chr_event;
    be->chr_be_change = chr->device.chr_be_change;
    be->opaque = chr->device.opaque;

    freeze_end(&chr->freeze);
    QLIST_REMOVE(chr, next);
    spec_channel_remove(&chr->channel);
    g_clear_handle_id(&chr->watch, g_source_remove);
    g_queue_clear_full(&chr->replay, g_free);
    g_clear_pointer(&be->gate, g_free);
}

void spec_char_init(void)
{
    static Notifier poll_notifier = { .notify = char_poll };

    main_loop_poll_add_notifier(&poll_notifier);
}
