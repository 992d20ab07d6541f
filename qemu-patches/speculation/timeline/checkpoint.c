/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A point that the whole VM can go back to. */
#include "qemu/osdep.h"
#include "system/runstate.h"
#include "speculation/channels/viewer/viewer.h"
#include "speculation/features/replica/replica.h"
#include "speculation/gate/output.h"
#include "speculation/hooks.h"
#include "speculation/state/devices/devices.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/pause.h"
#include "speculation/state/ram/ram.h"
#include "speculation/timeline/checkpoint.h"

static bool restoring;

bool speculation_is_restoring(void)
{
    return restoring;
}

Checkpoint *checkpoint_take(uint64_t id, size_t *pages, Error **errp)
{
    Checkpoint *checkpoint;
    SpecDevices *devices;
    ssize_t copied;

    spec_pause_drain();
    spec_screens_checkpoint();

    /* Before RAM, which a device may write to as it saves. */
    devices = spec_devices_save(errp);
    if (!devices) {
        return NULL;
    }
    copied = spec_ram()->checkpoint(id, errp);
    if (copied < 0) {
        spec_devices_free(devices);
        return NULL;
    }
    spec_disk_begin(id);

    checkpoint = g_new(Checkpoint, 1);
    *checkpoint = (Checkpoint){
        .id = id,
        .devices = devices,
        .replica_mark = spec_replica_close_mark(),
        .guest_end = spec_events_guest_end(),
    };
    *pages = copied;
    return checkpoint;
}

bool checkpoint_restore(Checkpoint *checkpoint, SpeculationInput input,
                        size_t *pages)
{
    bool running = runstate_is_running();
    bool reset;

    restoring = true;

    /* Before the drain, since a device takes one last request as it stops. */
    if (running) {
        vm_state_notify(false, RUN_STATE_RESTORE_VM);
    }
    spec_pause_drain();

    reset = spec_devices_prepare_load(checkpoint->devices);
    spec_disk_abort(checkpoint->id);
    *pages = spec_ram()->restore(checkpoint->id);
    spec_devices_load(checkpoint->devices);
    spec_channels_roll_back(checkpoint->id, input);

    if (runstate_check(RUN_STATE_INTERNAL_ERROR)) {
        runstate_set(RUN_STATE_PAUSED);
    }
    restoring = false;
    return reset;
}

bool checkpoint_renew(Checkpoint *checkpoint, uint64_t id, Error **errp)
{
    if (spec_ram()->checkpoint(id, errp) < 0) {
        return false;
    }
    spec_disk_begin(id);
    checkpoint->id = id;
    return true;
}

void checkpoint_restart_devices(void)
{
    spec_pause_undrain();
    if (runstate_is_running()) {
        restoring = true;
        vm_state_notify(true, RUN_STATE_RUNNING);
        restoring = false;
    }
}

bool checkpoint_try_load(bool (*load)(void *opaque, Error **errp), void *opaque,
                         Error **errp)
{
    const uint64_t id = 1;
    bool loaded;

    if (spec_ram()->checkpoint(id, errp) < 0) {
        return false;
    }
    restoring = true;
    loaded = load(opaque, errp);
    if (loaded) {
        qemu_system_reset(SHUTDOWN_CAUSE_SNAPSHOT_LOAD);
    }
    spec_ram()->restore(id);
    restoring = false;
    return loaded && spec_ram()->settle(errp);
}

void checkpoint_release(Checkpoint *checkpoint)
{
    spec_ram()->release(checkpoint->id);
    checkpoint_free(checkpoint);
}

void checkpoint_free(Checkpoint *checkpoint)
{
    spec_devices_free(checkpoint->devices);
    g_free(checkpoint);
}
