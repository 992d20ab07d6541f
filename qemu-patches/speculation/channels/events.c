/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The gate for what the guest does to its own machine, and for the QMP events
 * that tell of it.
 *
 * A reset can be rolled back, so it happens and only its event is held.
 * Power-off, suspend and panic cannot: the vCPUs wait until they are released
 * or discarded.
 */
#include "qemu/osdep.h"
#include "hw/hotplug.h"
#include "hw/qdev-core.h"
#include "qapi/error.h"
#include "qapi/qapi-emit-events.h"
#include "qemu/main-loop.h"
#include "qobject/qdict.h"
#include "qobject/qjson.h"
#include "system/cpus.h"
#include "system/runstate-action.h"
#include "system/runstate.h"
#include "system/watchdog.h"
#include "speculation/base/blockers.h"
#include "speculation/base/config.h"
#include "speculation/base/participants.h"
#include "speculation/base/wait.h"
#include "speculation/channels/events.h"
#include "speculation/channels/power-button.h"
#include "speculation/gate/output.h"
#include "speculation/hooks.h"

/* About what a QMP event takes as a QDict. */
#define EVENT_BYTES 1024

typedef enum HeldKind {
    HELD_MESSAGE,
    HELD_EJECT,
    /* From here on the vCPUs wait. */
    HELD_SHUTDOWN,
    HELD_SUSPEND,
    HELD_PANIC,
    HELD_WATCHDOG,
} HeldKind;

typedef struct HeldEvent {
    HeldKind kind;
    union {
        struct {
            QAPIEvent event;
            QDict *message;
        };
        DeviceState *dev;
        ShutdownCause cause;
        GuestPanicInformation *panic;
    };
} HeldEvent;

static SpecChannel event_channel;
static bool guest_powered_off;
static bool releasing;         /* the hooks are called by event_send() */
static int held_power;         /* items for which the vCPUs wait */
static GSList *held_ejects;    /* of DeviceState, each with a reference */
static GSList *due_ejects;     /* released ones */
static GHashTable *open_ports; /* ids of serial ports last said to be open */
static GAsyncQueue *arrivals;  /* of HeldEvent: messages from iothreads */
static QEMUBH *arrivals_bh;

static HeldEvent *event_of(SpecItem *item)
{
    return (HeldEvent *)item->data;
}

static bool event_must_wait(void)
{
    if (!spec_config) {
        return false;
    }
    assert(bql_locked());
    return !releasing && !spec_output_is_open(&event_channel);
}

static void event_count_power(int change)
{
    held_power += change;
    spec_wait_set(SPECULATION_WAIT_REASON_POWER_EVENT, held_power > 0);
}

static void event_hold(HeldEvent event)
{
    SpecItem *item = spec_item_new(EVENT_BYTES);

    *event_of(item) = event;
    if (event.kind >= HELD_SHUTDOWN) {
        event_count_power(1);
        cpu_stop_current();
    }
    spec_output_hold(&event_channel, item);
}

static bool event_hold_if_gated(HeldEvent event)
{
    if (!event_must_wait()) {
        return false;
    }
    event_hold(event);
    return true;
}

static bool event_is_from_guest(QAPIEvent event)
{
    switch (event) {
    case QAPI_EVENT_ACPI_DEVICE_OST:
    case QAPI_EVENT_BALLOON_CHANGE:
    case QAPI_EVENT_DEVICE_TRAY_MOVED:
    case QAPI_EVENT_DEVICE_UNPLUG_GUEST_ERROR:
    case QAPI_EVENT_GUEST_CRASHLOADED:
    case QAPI_EVENT_GUEST_PANICKED:
    case QAPI_EVENT_GUEST_PVSHUTDOWN:
    case QAPI_EVENT_NIC_RX_FILTER_CHANGED:
    case QAPI_EVENT_RESET:
    case QAPI_EVENT_RTC_CHANGE:
    case QAPI_EVENT_SUSPEND_DISK:
    case QAPI_EVENT_VSERPORT_CHANGE:
    case QAPI_EVENT_WATCHDOG:
        return true;
    default:
        return false;
    }
}

/* virtio-serial announces every port again after each load of its state. */
static bool event_repeats_port_state(QDict *message)
{
    QDict *data = qdict_get_qdict(message, "data");
    const char *id = qdict_get_str(data, "id");

    if (qdict_get_bool(data, "open")) {
        return !g_hash_table_add(open_ports, g_strdup(id));
    }
    return !g_hash_table_remove(open_ports, id);
}

/* An event that the button sends ahead of @event must not be held again. */
static void event_tell_power_button(QAPIEvent event, QDict *message)
{
    bool was_releasing = releasing;

    releasing = true;
    spec_power_button_see_event(event, message);
    releasing = was_releasing;
}

/* A pause does this too, before the marks change. */
static void event_take_arrivals(void)
{
    HeldEvent *arrival;

    while ((arrival = g_async_queue_try_pop(arrivals))) {
        qapi_event_emit(arrival->event, arrival->message);
        qobject_unref(arrival->message);
        g_free(arrival);
    }
}

static void event_arrivals_bh(void *opaque)
{
    event_take_arrivals();
}

/* An iothread cannot take the BQL, whose holder may be waiting for it. */
static void event_hand_to_main_loop(QAPIEvent event, QDict *message)
{
    g_autoptr(GString) json = qobject_to_json(QOBJECT(message));
    HeldEvent *arrival = g_new0(HeldEvent, 1);

    /* A copy, since reference counts are not atomic. */
    arrival->message =
        qobject_to(QDict, qobject_from_json(json->str, &error_abort));
    arrival->event = event;
    g_async_queue_push(arrivals, arrival);
    qemu_bh_schedule(arrivals_bh);
}

bool speculation_hold_event(int event, QDict *message)
{
    if (!spec_config) {
        return false;
    }
    if (!bql_locked()) {
        if (event_is_from_guest(event)) {
            event_hand_to_main_loop(event, message);
        }
        return event_is_from_guest(event);
    }
    if (event_is_from_guest(event) && event_must_wait()) {
        event_hold((HeldEvent){
            .kind = HELD_MESSAGE,
            .event = event,
            .message = qobject_ref(message),
        });
        return true;
    }
    event_tell_power_button(event, message);
    if (event == QAPI_EVENT_SHUTDOWN) {
        guest_powered_off |=
            qdict_get_bool(qdict_get_qdict(message, "data"), "guest");
    } else if (event == QAPI_EVENT_RESET) {
        guest_powered_off = false;
    } else if (event == QAPI_EVENT_DEVICE_DELETED) {
        QDict *data = qdict_get_qdict(message, "data");

        g_hash_table_remove(open_ports,
                            qdict_get_try_str(data, "device") ?: "");
    }
    return event == QAPI_EVENT_VSERPORT_CHANGE &&
           event_repeats_port_state(message);
}

bool speculation_hold_shutdown(ShutdownCause cause)
{
    if (!spec_config || !shutdown_caused_by_guest(cause)) {
        return false;
    }
    /* A vCPU reports a triple fault without it. */
    BQL_LOCK_GUARD();
    return event_hold_if_gated(
        (HeldEvent){ .kind = HELD_SHUTDOWN, .cause = cause });
}

bool speculation_hold_suspend(void)
{
    return event_hold_if_gated((HeldEvent){ .kind = HELD_SUSPEND });
}

bool speculation_hold_panic(GuestPanicInformation *info)
{
    return panic_action != PANIC_ACTION_NONE &&
           event_hold_if_gated(
               (HeldEvent){ .kind = HELD_PANIC, .panic = info });
}

bool speculation_hold_watchdog(WatchdogAction action)
{
    /* The other actions stay inside the VM, or end in a hook of their own. */
    return (action == WATCHDOG_ACTION_POWEROFF ||
            action == WATCHDOG_ACTION_PAUSE) &&
           event_hold_if_gated((HeldEvent){ .kind = HELD_WATCHDOG });
}

/* If not, the device stays, whatever the guest asks. */
static bool event_may_eject(void)
{
    return spec_blockers_check(SPEC_ACTION_RESHAPE, "eject a device", NULL);
}

bool speculation_hold_eject(DeviceState *dev)
{
    if (g_slist_find(held_ejects, dev) || !event_may_eject()) {
        return true;
    }
    if (!event_must_wait()) {
        return false;
    }
    held_ejects = g_slist_prepend(held_ejects, object_ref(dev));
    event_hold((HeldEvent){ .kind = HELD_EJECT, .dev = dev });
    return true;
}

static void event_forget_eject(DeviceState *dev)
{
    held_ejects = g_slist_remove(held_ejects, dev);
    object_unref(dev);
}

/* Not from event_send(): the device may take its channels out of the gate. */
static void event_eject_bh(void *opaque)
{
    spec_output_finish_release();
    while (due_ejects) {
        DeviceState *dev = due_ejects->data;

        due_ejects = g_slist_delete_link(due_ejects, due_ejects);
        /* A blocker may have come since the guest asked. */
        if (dev->realized && event_may_eject()) {
            hotplug_handler_unplug(qdev_get_hotplug_handler(dev), dev,
                                   &error_warn);
            object_unparent(OBJECT(dev));
        }
        event_forget_eject(dev);
    }
}

static bool event_send(SpecChannel *channel, SpecItem *item)
{
    HeldEvent *held = event_of(item);

    releasing = true;
    switch (held->kind) {
    case HELD_MESSAGE:
        qapi_event_emit(held->event, held->message);
        break;
    case HELD_EJECT:
        due_ejects = g_slist_append(due_ejects, g_steal_pointer(&held->dev));
        aio_bh_schedule_oneshot(iohandler_get_aio_context(), event_eject_bh,
                                NULL);
        break;
    case HELD_SHUTDOWN:
        qemu_system_shutdown_request(held->cause);
        break;
    case HELD_SUSPEND:
        qemu_system_suspend_request();
        break;
    case HELD_PANIC:
        qemu_system_guest_panicked(g_steal_pointer(&held->panic));
        break;
    case HELD_WATCHDOG:
        watchdog_perform_action();
        break;
    }
    releasing = false;
    return true;
}

static void event_clear(SpecItem *item)
{
    HeldEvent *held = event_of(item);

    if (held->kind == HELD_MESSAGE) {
        qobject_unref(held->message);
    } else if (held->kind == HELD_EJECT && held->dev) {
        event_forget_eject(held->dev);
    } else if (held->kind == HELD_PANIC) {
        qapi_free_GuestPanicInformation(held->panic);
    }
    if (held->kind >= HELD_SHUTDOWN) {
        event_count_power(-1);
    }
}

static const SpecChannelOps event_ops = {
    .send = event_send,
    .clear = event_clear,
};

ShutdownCause spec_events_guest_end(void)
{
    for (GList *link = event_channel.output.items.head; link;
         link = link->next) {
        HeldEvent *held = event_of(link->data);

        if (held->kind == HELD_SHUTDOWN) {
            return held->cause;
        }
        if (held->kind == HELD_PANIC) {
            return SHUTDOWN_CAUSE_GUEST_PANIC;
        }
    }
    if (runstate_check(RUN_STATE_GUEST_PANICKED)) {
        return SHUTDOWN_CAUSE_GUEST_PANIC;
    }
    return guest_powered_off && runstate_check(RUN_STATE_SHUTDOWN)
               ? SHUTDOWN_CAUSE_GUEST_SHUTDOWN
               : SHUTDOWN_CAUSE_NONE;
}

static void event_save(SpecRunState *state)
{
    state->guest_end = spec_events_guest_end();
}

/* Ends the guest again if the host has reset it since, or on a standby. */
static void event_loaded(const SpecRunState *state)
{
    if (!state->guest_end || spec_events_guest_end()) {
        return;
    }
    if (state->guest_end == SHUTDOWN_CAUSE_GUEST_PANIC) {
        qemu_system_guest_panicked(NULL);
    } else {
        qemu_system_shutdown_request(state->guest_end);
    }
}

static bool event_can_begin(const char *action, Error **errp)
{
    if (held_power || held_ejects) {
        error_setg(errp,
                   "Cannot %s: the guest has %s, and that is "
                   "held. Commit or fail the open speculations first",
                   action,
                   held_power ? "powered off, suspended or panicked"
                              : "ejected a device");
        return false;
    }
    return true;
}

void spec_events_init(void)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_CHANNEL,
        .drained = event_take_arrivals,
        .save = event_save,
        .loaded = event_loaded,
    };

    spec_participant_add(&participant);
    spec_blocker_add(SPEC_ACTION_BEGIN, event_can_begin);
    open_ports = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    arrivals = g_async_queue_new();
    arrivals_bh =
        aio_bh_new(iohandler_get_aio_context(), event_arrivals_bh, NULL);
    spec_power_button_init();
    spec_channel_add(&event_channel, &event_ops, SPECULATION_CHANNEL_KIND_EVENT,
                     "events", NULL);
}
