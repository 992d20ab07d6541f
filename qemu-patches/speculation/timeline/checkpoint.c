/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A state of the whole VM: the one way to save it, and the one to load it. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "system/runstate.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/disk/put.h"
#include "speculation/state/pause.h"
#include "speculation/state/ram/ram.h"
#include "speculation/state/x86/vcpus.h"
#include "speculation/timeline/checkpoint.h"

/* Those with RAM, the oldest first. */
static QTAILQ_HEAD(, Checkpoint) kept = QTAILQ_HEAD_INITIALIZER(kept);
static uint64_t next_place = 1;

uint64_t checkpoint_next_place(void)
{
    return next_place;
}

uint64_t checkpoint_skip_place(void)
{
    return next_place++;
}

Checkpoint *checkpoint_new(SpecDevices *devices, SpecRunState run_state)
{
    Checkpoint *checkpoint = g_new(Checkpoint, 1);

    *checkpoint = (Checkpoint){
        .place = checkpoint_skip_place(),
        .devices = devices,
        .run_state = run_state,
        .disk_mark = spec_disk_next_mark(),
        .references = 1,
    };
    return checkpoint;
}

/* RAM comes later, since a device may write to it as it saves. */
Checkpoint *checkpoint_take(Error **errp)
{
    SpecDevices *devices = spec_devices_save(errp);
    SpecRunState run_state = {};

    spec_vcpus_leave_unchanged();
    if (!devices) {
        return NULL;
    }
    SPEC_RUN_STEP(save, &run_state);
    return checkpoint_new(devices, run_state);
}

bool checkpoint_keep_ram(Checkpoint *checkpoint, size_t *pages, Error **errp)
{
    ssize_t count = spec_ram()->checkpoint(checkpoint->place, errp);

    if (count < 0) {
        return false;
    }
    *pages = count;
    checkpoint->has_ram = true;
    QTAILQ_INSERT_TAIL(&kept, checkpoint, next);
    return true;
}

static void checkpoint_forget_ram(Checkpoint *checkpoint)
{
    checkpoint->has_ram = false;
    QTAILQ_REMOVE(&kept, checkpoint, next);
}

Checkpoint *checkpoint_ref(Checkpoint *checkpoint)
{
    checkpoint->references++;
    return checkpoint;
}

void checkpoint_expire(Checkpoint *checkpoint)
{
    checkpoint->has_expired = true;
    if (checkpoint->has_ram && !checkpoint->readers) {
        spec_ram()->release(checkpoint->place);
        checkpoint_forget_ram(checkpoint);
    }
}

void checkpoint_unref(Checkpoint *checkpoint)
{
    if (--checkpoint->references) {
        return;
    }
    checkpoint_expire(checkpoint);
    spec_devices_free(checkpoint->devices);
    g_free(checkpoint);
}

Checkpoint *checkpoint_begin_reading(Checkpoint *checkpoint)
{
    checkpoint->readers++;
    return checkpoint_ref(checkpoint);
}

void checkpoint_end_reading(Checkpoint *checkpoint)
{
    checkpoint->readers--;
    if (checkpoint->has_expired) {
        checkpoint_expire(checkpoint);
    }
    checkpoint_unref(checkpoint);
}

bool checkpoint_any_has_ram(void)
{
    return !QTAILQ_EMPTY(&kept);
}

/* Keeping RAM for another load costs time, so the last reference does not. */
static size_t checkpoint_load_ram(Checkpoint *checkpoint)
{
    size_t pages;

    assert(checkpoint->has_ram);
    pages = spec_ram()->restore(checkpoint->place);
    while (QTAILQ_LAST(&kept) != checkpoint) {
        checkpoint_forget_ram(QTAILQ_LAST(&kept));
    }
    if (checkpoint->references == 1 ||
        !spec_ram()->keep(checkpoint->place, &error_warn)) {
        checkpoint_forget_ram(checkpoint);
    }
    return pages;
}

static void checkpoint_stop_devices(void)
{
    spec_set_restoring(true);

    /* Before the drain, since a device takes one last request as it stops. */
    if (runstate_is_running()) {
        vm_state_notify(false, RUN_STATE_RESTORE_VM);
    }
    spec_pause_drain();
}

static void checkpoint_go_back(Checkpoint *checkpoint, CheckpointLoad *load)
{
    checkpoint_stop_devices();
    load->has_reset =
        spec_devices_prepare_load(checkpoint->devices, load->leaves_reset);
    spec_disk_abort(load->rollback->id);
    load->pages = checkpoint_load_ram(checkpoint);
    /* Half a rollback must never run.  The disks are safe in the journal. */
    if (!load->leaves_reset || !checkpoint->has_ram) {
        spec_devices_load(checkpoint->devices, &error_abort);
    }
    SPEC_RUN_STEP(roll_back, load->rollback);

    if (runstate_check(RUN_STATE_INTERNAL_ERROR)) {
        runstate_set(RUN_STATE_PAUSED);
    }
    spec_set_restoring(false);
}

bool checkpoint_load(Checkpoint *checkpoint, CheckpointLoad *load, Error **errp)
{
    bool loaded = true;

    if (load->rollback) {
        checkpoint_go_back(checkpoint, load);
    } else {
        loaded = spec_devices_load(checkpoint->devices, errp);
    }
    load->run_state = checkpoint->run_state;
    checkpoint_unref(checkpoint);
    return loaded;
}

static void checkpoint_start_devices(void)
{
    spec_pause_undrain();
    if (runstate_is_running()) {
        spec_set_restoring(true);
        vm_state_notify(true, RUN_STATE_RUNNING);
        spec_set_restoring(false);
    }
}

void checkpoint_finish_load(const CheckpointLoad *load)
{
    if (load->rollback) {
        checkpoint_start_devices();
    }
    SPEC_RUN_STEP(loaded, &load->run_state);
}

bool checkpoint_load_other(Checkpoint *checkpoint, Error **errp)
{
    bool loaded;

    checkpoint_stop_devices();
    spec_set_loading_other(true);
    loaded = spec_devices_load(checkpoint->devices, errp);
    spec_set_loading_other(false);
    if (!loaded) {
        spec_devices_reset_machine("a load has failed");
    }
    spec_set_restoring(false);
    checkpoint_start_devices();
    if (loaded) {
        SPEC_RUN_STEP(loaded, &checkpoint->run_state);
    }
    checkpoint_unref(checkpoint);
    return loaded;
}

bool checkpoint_try_load(Checkpoint *checkpoint, Error **errp)
{
    size_t pages;
    bool loaded;

    if (!checkpoint_keep_ram(checkpoint, &pages, errp)) {
        return false;
    }
    spec_set_restoring(true);
    loaded = spec_devices_try_load(checkpoint->devices, errp);
    if (loaded) {
        qemu_system_reset(SHUTDOWN_CAUSE_SNAPSHOT_LOAD);
    }
    checkpoint_load_ram(checkpoint);
    spec_set_restoring(false);
    return loaded && spec_ram()->settle(errp);
}
