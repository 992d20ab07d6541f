/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Records keyboard and pointer input, and replays it after a rollback. */
#include "qemu/osdep.h"
#include "qapi/clone-visitor.h"
#include "qapi/qapi-visit-ui.h"
#include "qemu/timer.h"
#include "ui/input.h"
#include "speculation/base/config.h"
#include "speculation/channels/input.h"
#include "speculation/gate/input-log.h"
#include "speculation/gate/output.h"
#include "speculation/hooks.h"

/* Input devices have short queues and drop what does not fit. */
#define REPLAY_INTERVAL_MS 10
/* Moves of the pointer that are replayed as one, since new input waits. */
#define MERGED_MOVES 32

typedef struct RecordedInput {
    QemuConsole *src;
    InputEvent *event; /* NULL ends a group */
} RecordedInput;

static SpecChannel input_channel;
static GQueue replay_queue; /* of SpecItem, oldest first */
static QEMUTimer replay_timer;
static bool feeding; /* the event in the hook comes from the queue */

/* Keys and buttons whose release the rollback in progress has dropped. */
static bool stuck_keys[Q_KEY_CODE__MAX];
static bool stuck_buttons[INPUT_BUTTON__MAX];

static RecordedInput *input_of(SpecItem *item)
{
    return (RecordedInput *)item->data;
}

static SpecItem *input_item_new(QemuConsole *src, InputEvent *event)
{
    SpecItem *item = spec_item_new(sizeof(RecordedInput));

    input_of(item)->src = src;
    input_of(item)->event = event ? QAPI_CLONE(InputEvent, event) : NULL;
    return item;
}

static void input_note_dropped(const InputEvent *event)
{
    if (event->type == INPUT_EVENT_KIND_KEY && !event->u.key.data->down) {
        stuck_keys[qemu_input_key_value_to_qcode(event->u.key.data->key)] =
            true;
    } else if (event->type == INPUT_EVENT_KIND_BTN &&
               !event->u.btn.data->down) {
        stuck_buttons[event->u.btn.data->button] = true;
    }
}

static void input_clear(SpecItem *item)
{
    InputEvent *event = input_of(item)->event;

    if (event && speculation_is_restoring()) {
        input_note_dropped(event);
    }
    qapi_free_InputEvent(event);
}

static void input_item_free(void *item)
{
    input_clear(item);
    g_free(item);
}

static void input_schedule_replay(void)
{
    if (replay_queue.length && !timer_pending(&replay_timer)) {
        timer_mod(&replay_timer,
                  qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL) + REPLAY_INTERVAL_MS);
    }
}

bool speculation_input_event(QemuConsole *src, InputEvent *event)
{
    if (!spec_config) {
        return false;
    }
    if (!feeding &&
        (replay_queue.length || spec_input_is_full(&input_channel))) {
        g_queue_push_tail(&replay_queue, input_item_new(src, event));
        input_schedule_replay();
        return true;
    }
    if (spec_input_is_recorded(&input_channel)) {
        spec_input_record(&input_channel, input_item_new(src, event));
    }
    return false;
}

/* NULL if it is none. */
static InputMoveEvent *input_move_of(InputEvent *event)
{
    if (event && event->type == INPUT_EVENT_KIND_ABS) {
        return event->u.abs.data;
    }
    return event && event->type == INPUT_EVENT_KIND_REL ? event->u.rel.data
                                                        : NULL;
}

/*
 * Leaves a move to the next on its axis, if only other moves come before that
 * and at most @syncs ends of groups.  A virtio device takes each event by
 * itself, and drops a whole group that its ring has no room for.
 */
static bool input_merge_into_next(RecordedInput *input, int syncs)
{
    InputMoveEvent *move = input_move_of(input->event);

    for (GList *link = replay_queue.head; move && link; link = link->next) {
        RecordedInput *next = input_of(link->data);
        InputMoveEvent *later = input_move_of(next->event);

        if (next->event ? !later : syncs-- == 0) {
            break;
        }
        if (later && later->axis == move->axis && next->src == input->src &&
            next->event->type == input->event->type) {
            if (next->event->type == INPUT_EVENT_KIND_REL) {
                later->value += move->value;
            }
            return true;
        }
    }
    return false;
}

static void input_feed_group(void *opaque)
{
    bool group_ended = false, only_moves = true;
    int merged = 0;

    feeding = true;
    while (!group_ended && replay_queue.length &&
           !spec_input_is_full(&input_channel)) {
        SpecItem *item = g_queue_pop_head(&replay_queue);
        RecordedInput *input = input_of(item);

        if (input->event) {
            only_moves &= input_move_of(input->event) != NULL;
            if (!only_moves ||
                !input_merge_into_next(input, MERGED_MOVES - 1 - merged)) {
                qemu_input_event_send_impl(input->src, input->event);
            }
        } else if (!only_moves || !replay_queue.length ||
                   ++merged == MERGED_MOVES) {
            qemu_input_event_sync_impl();
            group_ended = true;
        }
        input_item_free(item);
    }
    feeding = false;
    input_schedule_replay();
}

static void input_replay(SpecChannel *channel, SpecItem *item)
{
    g_queue_push_head(&replay_queue, item);
}

static void input_queue_alone(InputEvent *event)
{
    g_queue_push_tail(&replay_queue, input_item_new(NULL, event));
    g_queue_push_tail(&replay_queue, input_item_new(NULL, NULL));
}

/* They may have been down at the checkpoint.  If not, the guest ignores it. */
static void input_release_stuck(void)
{
    KeyValue value = { .type = KEY_VALUE_KIND_QCODE };
    InputKeyEvent key = { .key = &value };
    InputBtnEvent button = {};

    for (QKeyCode code = 0; code < Q_KEY_CODE__MAX; code++) {
        if (stuck_keys[code]) {
            stuck_keys[code] = false;
            value.u.qcode.data = code;
            input_queue_alone(
                &(InputEvent){ INPUT_EVENT_KIND_KEY, .u.key.data = &key });
        }
    }
    for (; button.button < INPUT_BUTTON__MAX; button.button++) {
        if (stuck_buttons[button.button]) {
            stuck_buttons[button.button] = false;
            input_queue_alone(
                &(InputEvent){ INPUT_EVENT_KIND_BTN, .u.btn.data = &button });
        }
    }
}

static void input_rolled_back(SpecChannel *channel, bool drop_input)
{
    if (drop_input) {
        g_queue_clear_full(&replay_queue, input_item_free);
        input_release_stuck();
    }
    input_schedule_replay();
}

static const SpecChannelOps input_ops = {
    .clear = input_clear,
    .replay = input_replay,
    .rolled_back = input_rolled_back,
};

void spec_input_init(void)
{
    timer_init_ms(&replay_timer, QEMU_CLOCK_VIRTUAL, input_feed_group, NULL);
    spec_channel_add(&input_channel, &input_ops, SPECULATION_CHANNEL_KIND_EVENT,
                     "input", NULL);
}
