/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What particular devices need besides a save and a load. */
#include "qemu/osdep.h"
#include "hw/acpi/vmgenid.h"
#include "hw/virtio/virtio-bus.h"
#include "hw/virtio/virtio-input.h"
#include "hw/virtio/virtio.h"
#include "migration/qemu-file-types.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "system/block-backend.h"
#include "system/kvm.h"
#include "speculation/hooks.h"
#include "speculation/state/devices/quirks.h"

/* These may interrupt the guest through an eventfd. */
static const char *const notifier_types[] = {
    "virtio-blk-device",
    "virtio-scsi-device",
    NULL,
};

static const char *const write_cache_types[] = {
    "virtio-blk-device",
    "scsi-hd",
    NULL,
};

/* Of DeviceState. */
static GSList *notifier_devices;
static GSList *generation_ids;

static int write_cache_get(QEMUFile *f, void *opaque, size_t size,
                           const VMStateField *field)
{
    blk_set_enable_write_cache(blk_by_dev(opaque), qemu_get_byte(f));
    return 0;
}

static int write_cache_put(QEMUFile *f, void *opaque, size_t size,
                           const VMStateField *field, JSONWriter *vmdesc)
{
    qemu_put_byte(f, blk_enable_write_cache(blk_by_dev(opaque)));
    return 0;
}

static bool is_checkpoint(void *opaque)
{
    return speculation_state_file != NULL;
}

static const VMStateInfo write_cache_info = {
    .name = "write-cache",
    .get = write_cache_get,
    .put = write_cache_put,
};

/* The guest's choice is in no vmstate.  Only checkpoints see this one. */
static const VMStateDescription write_cache_vmstate = {
    .name = "speculation-write-cache",
    .version_id = 1,
    .needed = is_checkpoint,
    .fields =
        (const VMStateField[]){
            { .name = "enabled",
              .info = &write_cache_info,
              .flags = VMS_SINGLE },
            VMSTATE_END_OF_LIST(),
        },
};

/* A longer report would not fit the largest ring, and is dropped anyway. */
static int input_report_put(QEMUFile *f, void *opaque, size_t size,
                            const VMStateField *field, JSONWriter *vmdesc)
{
    VirtIOInput *input = opaque;
    uint16_t count = MIN(input->qindex, VIRTQUEUE_MAX_SIZE);

    qemu_put_be16(f, count);
    for (int i = 0; i < count; i++) {
        qemu_put_buffer(f, (uint8_t *)&input->queue[i].event,
                        sizeof(virtio_input_event));
    }
    return 0;
}

static int input_report_get(QEMUFile *f, void *opaque, size_t size,
                            const VMStateField *field)
{
    VirtIOInput *input = opaque;

    input->qindex = qemu_get_be16(f);
    input->qsize = MAX(input->qsize, input->qindex);
    input->queue = g_renew(typeof(*input->queue), input->queue, input->qsize);
    for (int i = 0; i < input->qindex; i++) {
        qemu_get_buffer(f, (uint8_t *)&input->queue[i].event,
                        sizeof(virtio_input_event));
    }
    return 0;
}

static const VMStateInfo input_report_info = {
    .name = "input-report",
    .get = input_report_get,
    .put = input_report_put,
};

/* Nor is any of this, of which the last are the events that await their sync.
 */
static const VMStateDescription virtio_input_vmstate = {
    .name = "speculation-virtio-input",
    .version_id = 1,
    .needed = is_checkpoint,
    .fields =
        (const VMStateField[]){
            VMSTATE_UINT8(parent_obj.cfg_select, VirtIOInputHID),
            VMSTATE_UINT8(parent_obj.cfg_subsel, VirtIOInputHID),
            VMSTATE_INT32(ledstate, VirtIOInputHID),
            { .name = "report",
              .info = &input_report_info,
              .flags = VMS_SINGLE },
            VMSTATE_END_OF_LIST(),
        },
};

/* Interrupts the guest for each queue with a pending notifier, or for all. */
static void quirks_raise_interrupts(bool all)
{
    for (GSList *link = notifier_devices; link; link = link->next) {
        VirtIODevice *vdev = link->data;
        BusState *bus = qdev_get_parent_bus(DEVICE(vdev));
        int queues = virtio_get_num_queues(vdev);

        for (int n = 0; n < queues; n++) {
            EventNotifier *notifier =
                virtio_queue_get_guest_notifier(virtio_get_queue(vdev, n));

            if (all ? vdev->status & VIRTIO_CONFIG_S_DRIVER_OK
                    : notifier->initialized &&
                          event_notifier_test_and_clear(notifier)) {
                VIRTIO_BUS_GET_CLASS(bus)->notify(bus->parent,
                                                  virtio_queue_vector(vdev, n));
            }
        }
    }
}

void quirks_before_save(void)
{
    /* What an iothread completed in the drain is in no device's state yet. */
    quirks_raise_interrupts(false);
}

void quirks_after_load(void)
{
    /* KVM may still have been injecting one.  A spurious one does no harm. */
    if (kvm_enabled()) {
        quirks_raise_interrupts(true);
    }
}

void quirks_renew_generation_ids(void)
{
    for (GSList *link = generation_ids; link; link = link->next) {
        const VMStateDescription *vmsd = qdev_get_vmsd(link->data);

        qemu_uuid_generate(&VMGENID(link->data)->guid);
        vmsd->post_load(link->data, vmsd->version_id);
    }
}

static bool device_is_any(DeviceState *dev, const char *const *types)
{
    for (; *types; types++) {
        if (object_dynamic_cast(OBJECT(dev), *types)) {
            return true;
        }
    }
    return false;
}

static void quirks_realized(DeviceListener *listener, DeviceState *dev)
{
    if (device_is_any(dev, notifier_types)) {
        notifier_devices = g_slist_append(notifier_devices, dev);
    }
    if (object_dynamic_cast(OBJECT(dev), TYPE_VMGENID)) {
        generation_ids = g_slist_append(generation_ids, dev);
    }
    if (device_is_any(dev, write_cache_types)) {
        vmstate_register_any(VMSTATE_IF(dev), &write_cache_vmstate, dev);
    }
    if (object_dynamic_cast(OBJECT(dev), TYPE_VIRTIO_INPUT_HID)) {
        vmstate_register_any(VMSTATE_IF(dev), &virtio_input_vmstate, dev);
    }
}

static void quirks_unrealized(DeviceListener *listener, DeviceState *dev)
{
    notifier_devices = g_slist_remove(notifier_devices, dev);
    generation_ids = g_slist_remove(generation_ids, dev);
    vmstate_unregister(VMSTATE_IF(dev), &write_cache_vmstate, dev);
    vmstate_unregister(VMSTATE_IF(dev), &virtio_input_vmstate, dev);
    /* QEMU leaves it behind with its namespaces, and no standby would have it.
     */
    if (object_dynamic_cast(OBJECT(dev), "nvme")) {
        object_unparent(
            object_property_get_link(OBJECT(dev), "subsys", &error_abort));
    }
}

void quirks_init(void)
{
    static DeviceListener listener = {
        .realize = quirks_realized,
        .unrealize = quirks_unrealized,
    };

    device_listener_register(&listener);
}
