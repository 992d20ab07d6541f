/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The mount source.  core/gate/mount-marks.h has the life of a generation.
 *
 * The guest does not announce its writes, so none can be missed: output without
 * a hint takes the open generation, whether or not anything has changed.
 */
#include "qemu/osdep.h"
#include "migration/vmstate.h"
#include "qapi/qapi-events-speculation.h"
#include "qemu/error-report.h"
#include "qemu/log.h"
#include "qemu/timer.h"
#include "speculation/base/participants.h"
#include "speculation/core/gate/mount-marks.h"
#include "speculation/features/hints/hints.h"
#include "speculation/features/mounts/mounts.h"
#include "speculation/gate/output.h"
#include "speculation/gate/shortcut.h"
#include "speculation/gate/source.h"
#include "speculation/hooks.h"
#include "speculation/specvm-mounts.h"

/* Long enough for a service manager to restart the agent. */
#define WATCH_MS 1000
#define LATE_MS 10000

/* What is saved with the devices. */
typedef struct MountsGuest {
    uint32_t count;
    uint32_t agent;  /* SPECVM_MOUNT_AGENT_* */
    uint64_t closed; /* only valid in a save or load */
} MountsGuest;

static bool attached;
static MountsGuest guest;
static MountMarks marks;
static uint64_t wanted;  /* the highest mark that output has waited for */
static uint64_t begun;   /* what the guest's newest sync covers; 0: unknown */
static bool interrupted; /* since that sync began */
static uint64_t syncs;

static QEMUTimer *watch; /* pending while output waits for a report */
static int64_t waiting_since_ms;
static bool stall_announced;

static uint64_t mounts_current(void)
{
    return mount_marks_current(&marks);
}

static int64_t mounts_now_ms(void)
{
    return qemu_clock_get_ms(QEMU_CLOCK_VIRTUAL);
}

static SpeculationMountAgent mounts_agent_state(void)
{
    if (guest.agent == SPECVM_MOUNT_AGENT_ABSENT) {
        return SPECULATION_MOUNT_AGENT_ABSENT;
    }
    if (guest.agent != SPECVM_MOUNT_AGENT_RUNNING) {
        return SPECULATION_MOUNT_AGENT_FAILED;
    }
    return timer_pending(watch) && mounts_now_ms() - waiting_since_ms >= LATE_MS
               ? SPECULATION_MOUNT_AGENT_LATE
               : SPECULATION_MOUNT_AGENT_RUNNING;
}

static void mounts_watch(void *opaque)
{
    static const char *const advice[] = {
        [SPECULATION_MOUNT_AGENT_ABSENT] =
            "its agent is not running. Start specvm-agent in the guest",
        [SPECULATION_MOUNT_AGENT_LATE] =
            "its agent does not answer. Check specvm-agent in the guest",
        [SPECULATION_MOUNT_AGENT_FAILED] =
            "one has lost writes. Reset the guest",
    };
    SpeculationMountAgent state;

    timer_mod(watch, mounts_now_ms() + WATCH_MS);
    state = mounts_agent_state();
    if (state != SPECULATION_MOUNT_AGENT_RUNNING && !stall_announced) {
        stall_announced = true;
        warn_report("speculation: output is held for the guest's xsync "
                    "mounts, and %s",
                    advice[state]);
        qapi_event_send_speculation_mounts_stalled(state);
    }
}

/* Asks the guest for what output waits for, and watches that it comes. */
static void mounts_pursue(void)
{
    if (wanted <= marks.reported) {
        timer_del(watch);
        stall_announced = false;
        return;
    }
    if (!timer_pending(watch)) {
        waiting_since_ms = mounts_now_ms();
        timer_mod(watch, waiting_since_ms + WATCH_MS);
    }
    if (wanted > begun && !interrupted) {
        interrupted = true;
        spec_hints_interrupt(SPECVM_IRQ_MOUNT_SYNC);
    }
}

static void mounts_hurry(uint64_t mark)
{
    if (mark > wanted) {
        wanted = mark;
        mounts_pursue();
    }
}

/* Also a sync that no output waits for must reach the disk, and now. */
static void mounts_reported(void)
{
    Marks now = spec_output_marks();

    spec_output_hurry((Marks){ .of[MARK_EXPLICIT] = now.of[MARK_EXPLICIT],
                               .of[MARK_DISK] = now.of[MARK_DISK] });
    timer_del(watch);
    stall_announced = false;
    mounts_pursue();
    spec_output_retry();
}

static void mounts_set_count(uint32_t count)
{
    bool had_mounts = guest.count;

    if (count) {
        spec_shortcut_close();
    }
    guest.count = count;
    mount_marks_set_open(&marks, count, spec_output_marks());
    spec_hints_publish();
    if (had_mounts && !count) {
        mounts_reported();
    }
}

static void mounts_forget(void)
{
    guest = (MountsGuest){};
    interrupted = false;
    mount_marks_lose(&marks, spec_output_marks());
    spec_hints_publish();
    mounts_reported();
}

static uint64_t mounts_read(uint64_t offset)
{
    if (offset != SPECVM_MOUNT_BEGIN) {
        return 0;
    }
    interrupted = false;
    begun = mount_marks_close(&marks);
    spec_hints_publish();
    return begun;
}

static void mounts_write(uint64_t offset, uint64_t value)
{
    switch (offset) {
    case SPECVM_MOUNT_SYNCED:
        if (mount_marks_report(&marks, value, spec_output_marks())) {
            syncs++;
            mounts_reported();
        } else {
            qemu_log_mask(LOG_GUEST_ERROR,
                          "specvm: mount generation %" PRIu64 " is open\n",
                          value);
        }
        break;
    case SPECVM_MOUNT_COUNT:
        mounts_set_count(MIN(value, UINT32_MAX));
        break;
    case SPECVM_MOUNT_AGENT:
        guest.agent = MIN(value, SPECVM_MOUNT_AGENT_FAILED);
        break;
    case SPECVM_MOUNT_FORGET:
        mounts_forget();
        break;
    }
}

static void mounts_reset(void)
{
    /* A rollback's reset loses nothing: the page cache comes back. */
    if (!speculation_is_restoring()) {
        mounts_forget();
    }
}

static void mounts_advance(Marks committed)
{
    uint64_t before = marks.committed;

    /* A load may have left generations that no mount accounts for. */
    mount_marks_set_open(&marks, guest.count, spec_output_marks());
    mounts_pursue();
    mount_marks_advance(&marks, committed);
    if (marks.committed != before) {
        spec_source_committed(MARK_MOUNT, marks.committed);
    }
}

/* The guest may know nothing of the syncs that it has been asked for. */
static void mounts_ask_again(void)
{
    begun = 0;
    interrupted = false;
    spec_output_retry();
}

static void mounts_roll_back(const SpecRollback *rollback)
{
    mount_marks_roll_back(&marks, rollback->id);
    mounts_ask_again();
}

static bool mounts_is_lost(uint64_t mark)
{
    return mount_marks_is_lost(&marks, mark);
}

static bool mounts_need_guest(void)
{
    return marks.open;
}

static bool mounts_are_quiet(void)
{
    return !guest.count;
}

SpeculationMountsInfo *spec_mounts_query(void)
{
    SpeculationMountsInfo *info;

    if (!attached) {
        return NULL;
    }
    info = g_new0(SpeculationMountsInfo, 1);
    info->count = guest.count;
    info->agent = mounts_agent_state();
    info->syncs = syncs;
    return info;
}

static int mounts_pre_save(void *opaque)
{
    guest.closed = marks.closed;
    return 0;
}

static int mounts_post_load(void *opaque, int version_id)
{
    if (guest.closed > INT64_MAX) {
        return -EINVAL;
    }
    mount_marks_load(&marks, guest.count, guest.closed);
    mounts_ask_again();
    return 0;
}

static const VMStateDescription vmstate_mounts = {
    .name = "specvm-mounts",
    .version_id = 1,
    .minimum_version_id = 1,
    .pre_save = mounts_pre_save,
    .post_load = mounts_post_load,
    .fields = (const VMStateField[]){ VMSTATE_UINT32(count, MountsGuest),
                                      VMSTATE_UINT32(agent, MountsGuest),
                                      VMSTATE_UINT64(closed, MountsGuest),
                                      VMSTATE_END_OF_LIST() },
};

static const SpecSource mounts_source = {
    .current = mounts_current,
    .hurry = mounts_hurry,
    .advance = mounts_advance,
    .is_lost = mounts_is_lost,
    .is_quiet = mounts_are_quiet,
    .needs_guest = mounts_need_guest,
};

static void mounts_attach(PCIDevice *device)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_FEATURE,
        .roll_back = mounts_roll_back,
    };

    attached = true;
    watch = timer_new_ms(QEMU_CLOCK_VIRTUAL, mounts_watch, NULL);
    vmstate_register(NULL, 0, &vmstate_mounts, &guest);
    spec_source_register(MARK_MOUNT, &mounts_source);
    spec_participant_add(&participant);
}

void spec_mounts_init(void)
{
    static SpecDeviceWindow window = {
        .start = SPECVM_REG_MOUNTS,
        .size = SPECVM_REG_MOUNTS_SIZE,
        .attach = mounts_attach,
        .read = mounts_read,
        .write = mounts_write,
        .reset = mounts_reset,
    };

    spec_hints_add_window(&window);
}
