/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Tells the management layer that a rollback has undone its power button.
 *
 * libvirt reboots a guest by pressing the button, and restarting it at its
 * next power-off.  Only a RESET event makes it forget that plan.  Others would
 * take such an event for a reboot, so it is sent only when it can mislead
 * nobody: just ahead of the power-off.
 */
#include "qemu/osdep.h"
#include "qapi/qapi-events-run-state.h"
#include "qobject/qdict.h"
#include "speculation/channels/power-button.h"
#include "speculation/timeline/explicit.h"

/* Since the last reset. */
static enum {
    BUTTON_UNUSED,
    BUTTON_PRESSED,
    BUTTON_UNDONE
} button;
/* The last speculation to begin before the first press that still counts. */
static uint64_t pressed_after;

void spec_power_button_see_event(QAPIEvent event, QDict *message)
{
    if (event == QAPI_EVENT_POWERDOWN && button != BUTTON_PRESSED) {
        button = BUTTON_PRESSED;
        pressed_after = spec_open_last_id();
    } else if (event == QAPI_EVENT_RESET) {
        button = BUTTON_UNUSED;
    } else if (event == QAPI_EVENT_SHUTDOWN && button == BUTTON_UNDONE &&
               qdict_get_bool(qdict_get_qdict(message, "data"), "guest")) {
        qapi_event_send_reset(false, SHUTDOWN_CAUSE_SNAPSHOT_LOAD);
    }
}

static void button_rolled_back(const SpecRollback *rollback)
{
    if (button == BUTTON_PRESSED && rollback->id <= pressed_after) {
        button = BUTTON_UNDONE;
    }
}

void spec_power_button_init(void)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_CHANNEL,
        .rolled_back = button_rolled_back,
    };

    spec_participant_add(&participant);
}
