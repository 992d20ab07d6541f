/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The gate of the small things that a viewer is told: the keyboard's lights,
 * whether the pointer is absolute, and the use of the microphone.
 */
#include "qemu/osdep.h"
#include "qemu/bitops.h"
#include "qemu/config-file.h"
#include "qemu/option_int.h"
#include "ui/console.h"
#include "ui/input.h"
#include "speculation/channels/viewer/viewer.h"
#include "speculation/gate/output.h"
#include "speculation/viewer-hooks.h"

/*
 * In a mouse mode, bit 0 tells whether the pointer is absolute, and bit 1 + N
 * that it is the other way on console N.
 */
#define MODE_CONSOLES 63

typedef struct Indication {
    SpecIndicator *show;
    uint64_t value;
} Indication;

static SpecChannel channel;
static bool gating;
static bool showing_leds;
static bool reading_mode;
static bool mode_is_stale;
static uint64_t shown_mode;
static NotifierList mode_notifiers = NOTIFIER_LIST_INITIALIZER(mode_notifiers);

static Indication *indication_of(GateItem *item)
{
    return (Indication *)container_of(item, SpecItem, gate)->data;
}

void speculation_indicate(SpecIndicator *show, uint64_t value)
{
    GateItem *newest = gate_newest(&channel.output);
    SpecItem *item;

    if (!gating || spec_output_is_open(&channel)) {
        show(value);
    } else if (!newest || indication_of(newest)->show != show ||
               indication_of(newest)->value != value) {
        item = spec_item_new(sizeof(Indication));
        *indication_of(&item->gate) = (Indication){ show, value };
        spec_output_hold(&channel, item);
    }
}

static void leds_show(uint64_t leds)
{
    showing_leds = true;
    kbd_put_ledstate(leds);
    showing_leds = false;
}

bool speculation_hold_leds(int leds)
{
    if (!gating || showing_leds) {
        return false;
    }
    speculation_indicate(leds_show, leds);
    return true;
}

static void mode_show(uint64_t mode)
{
    shown_mode = mode;
    notifier_list_notify(&mode_notifiers, NULL);
}

static void mode_changed(Notifier *notifier, void *data)
{
    QemuConsole *con;
    uint64_t mode;

    reading_mode = true;
    mode = qemu_input_is_absolute(NULL);
    for (int i = 0;
         i < MODE_CONSOLES && (con = qemu_console_lookup_by_index(i)); i++) {
        mode |= ((mode & 1) ^ qemu_input_is_absolute(con)) << (1 + i);
    }
    reading_mode = false;
    speculation_indicate(mode_show, mode);
}

NotifierList *speculation_mouse_mode_notifiers(void)
{
    return gating ? &mode_notifiers : NULL;
}

bool speculation_shown_mouse_mode(QemuConsole *con, bool *absolute)
{
    int index = qemu_console_get_index(con);

    *absolute = shown_mode & 1;
    if (con && index < MODE_CONSOLES) {
        *absolute ^= extract64(shown_mode, 1 + index, 1);
    }
    return gating && !reading_mode;
}

static bool indicators_send(SpecChannel *unused, SpecItem *item)
{
    Indication *indication = indication_of(&item->gate);

    indication->show(indication->value);
    return true;
}

/* Which of several pointers QEMU prefers is its own state, and stays. */
static void indicators_rolled_back(SpecChannel *unused, bool drop_input)
{
    mode_is_stale = true;
}

static void indicators_resume(SpecChannel *unused)
{
    if (mode_is_stale) {
        mode_is_stale = false;
        mode_changed(NULL, NULL);
    }
}

static bool has_option(const char *group)
{
    QemuOptsList *list = qemu_find_opts_err(group, NULL);

    return list && !QTAILQ_EMPTY(&list->head);
}

void spec_indicators_init(void)
{
    static const SpecChannelOps ops = {
        .send = indicators_send,
        .rolled_back = indicators_rolled_back,
        .resume = indicators_resume,
    };
    static Notifier notifier = { .notify = mode_changed };

    if (!has_option("vnc") && !has_option("spice")) {
        return;
    }
    qemu_add_mouse_mode_change_notifier(&notifier);
    spec_channel_add(&channel, &ops, SPECULATION_CHANNEL_KIND_DISPLAY,
                     "indicators", NULL);
    gating = true;
}
