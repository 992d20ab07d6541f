/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Whether the guest has switched off a SCSI disk's write cache is in no
 * vmstate.  This adds a section for it that only checkpoints see.
 */
#include "qemu/osdep.h"
#include "hw/scsi/scsi.h"
#include "migration/qemu-file-types.h"
#include "migration/vmstate.h"
#include "system/block-backend.h"
#include "devices-internal.h"
#include "hooks.h"

static int write_cache_get(QEMUFile *f, void *opaque, size_t size,
                           const VMStateField *field)
{
    blk_set_enable_write_cache(SCSI_DEVICE(opaque)->conf.blk, qemu_get_byte(f));
    return 0;
}

static int write_cache_put(QEMUFile *f, void *opaque, size_t size,
                           const VMStateField *field, JSONWriter *vmdesc)
{
    qemu_put_byte(f, blk_enable_write_cache(SCSI_DEVICE(opaque)->conf.blk));
    return 0;
}

static bool write_cache_needed(void *opaque)
{
    return speculation_state_file != NULL;
}

static const VMStateInfo write_cache_info = {
    .name = "write-cache",
    .get = write_cache_get,
    .put = write_cache_put,
};

static const VMStateDescription write_cache_vmstate = {
    .name = "speculation-write-cache",
    .version_id = 1,
    .needed = write_cache_needed,
    .fields =
        (const VMStateField[]){
            { .name = "enabled",
              .info = &write_cache_info,
              .flags = VMS_SINGLE },
            VMSTATE_END_OF_LIST(),
        },
};

void write_cache_track(DeviceState *dev, bool realized)
{
    if (!object_dynamic_cast(OBJECT(dev), "scsi-hd")) {
        return;
    }
    if (realized) {
        vmstate_register_any(VMSTATE_IF(dev), &write_cache_vmstate, dev);
    } else {
        vmstate_unregister(VMSTATE_IF(dev), &write_cache_vmstate, dev);
    }
}
