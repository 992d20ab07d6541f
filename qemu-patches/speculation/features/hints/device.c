/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * -device specvm-pci: the registers and the interrupt of specvm-abi.h.
 *
 * The device tells the guest the marks, and learns from it where its hints are.
 * Bad values from the guest are logged, and switch hints off.
 */
#include "qemu/osdep.h"
#include "hw/pci/msi.h"
#include "hw/pci/pci_device.h"
#include "hw/qdev-properties.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qemu/log.h"
#include "system/runstate.h"
#include "speculation/base/config.h"
#include "speculation/base/participants.h"
#include "speculation/features/hints/flows.h"
#include "speculation/features/hints/hints.h"
#include "speculation/features/hints/shared.h"
#include "speculation/gate/observers.h"
#include "speculation/gate/output.h"
#include "speculation/hooks.h"

#define TYPE_SPECVM_PCI "specvm-pci"
OBJECT_DECLARE_SIMPLE_TYPE(HintDevice, SPECVM_PCI)

#define FEATURES \
    (SPECVM_FEATURE_FLOWS | SPECVM_FEATURE_MOUNTS | SPECVM_FEATURE_CALLS)
#define IRQS                                                             \
    (SPECVM_IRQ_COMMITTED | SPECVM_IRQ_RESUMED | SPECVM_IRQ_MOUNT_SYNC | \
     SPECVM_IRQ_ANSWERED)

struct HintDevice {
    PCIDevice parent;
    MemoryRegion bar;
    bool early_release;
    bool predictions;

    /* Saved */
    uint64_t page;
    uint64_t table;
    uint64_t table_buckets; /* @buckets, when @table was written */
    uint64_t buckets;
    uint64_t irq_enable;
    uint64_t irq_status;
    bool awaits_commit;
    uint64_t saved_incarnation; /* these two only in a save or load */
    uint64_t saved_latest[SPECVM_SOURCES];

    /* These go on through a rollback. */
    uint64_t incarnation;
    bool was_loaded;  /* and has not run since */
    bool has_resumed; /* and the guest has yet to hear of it */
};

static HintDevice *device;
static QSIMPLEQ_HEAD(, SpecDeviceWindow) windows =
    QSIMPLEQ_HEAD_INITIALIZER(windows);

#define WINDOWS_NOTIFY(event, ...)                \
    do {                                          \
        SpecDeviceWindow *each_;                  \
        QSIMPLEQ_FOREACH(each_, &windows, next) { \
            if (each_->event) {                   \
                each_->event(__VA_ARGS__);        \
            }                                     \
        }                                         \
    } while (0)

static bool ports_check(const char *property, const uint16List *ports,
                        Error **errp)
{
    if (ports && !device) {
        error_setg(errp,
                   "speculation: %s needs the guest's hints. Add "
                   "-device " TYPE_SPECVM_PCI,
                   property);
        return false;
    }
    for (; ports; ports = ports->next) {
        if (!ports->value) {
            error_setg(errp,
                       "speculation: %s=0 is no port. Give the TCP port "
                       "of a service in the guest, from 1 to 65535",
                       property);
            return false;
        }
    }
    return true;
}

bool spec_hints_check_config(Error **errp)
{
    return ports_check("early-explicit", spec_config->early_explicit, errp) &&
           ports_check("early-replica", spec_config->early_replica, errp);
}

static void device_update_irq(HintDevice *d)
{
    bool level = d->irq_status & d->irq_enable;

    /* The interrupt controller of a stopped VM may have been saved. */
    if (!runstate_is_running()) {
        return;
    }
    if (!msi_enabled(&d->parent)) {
        pci_set_irq(&d->parent, level);
    } else if (level) {
        msi_notify(&d->parent, 0);
    }
}

void spec_hints_interrupt(uint64_t causes)
{
    if (device) {
        device->irq_status |= causes;
        device_update_irq(device);
    }
}

void spec_hints_publish(void)
{
    if (!device) {
        return;
    }
    if (shared_publish(device->incarnation) && device->awaits_commit) {
        device->awaits_commit = false;
        spec_hints_interrupt(SPECVM_IRQ_COMMITTED);
    }
    if (device->has_resumed && !speculation_is_restoring()) {
        device->has_resumed = false;
        spec_hints_interrupt(SPECVM_IRQ_RESUMED);
    }
}

static void hints_raised(MarkSource source, uint64_t mark, bool guest_sees)
{
    if (source < SPECVM_SOURCES) {
        if (!guest_sees) {
            flows_raise_floor(source, mark);
        }
        shared_raise(source, mark);
    }
}

static void hints_roll_back(const SpecRollback *rollback)
{
    if (device) {
        device->incarnation++;
        device->has_resumed = true;
    }
}

void spec_hints_init(void)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_FEATURE,
        .resuming = spec_hints_publish,
        .roll_back = hints_roll_back,
    };
    static SpecGateObserver observer = {
        .raised = hints_raised,
        .released = spec_hints_publish,
    };

    spec_gate_observe(&observer);
    spec_participant_add(&participant);
}

void spec_hints_add_window(SpecDeviceWindow *window)
{
    QSIMPLEQ_INSERT_TAIL(&windows, window, next);
}

static SpeculationHintsState device_state(void)
{
    if (!shared_has_page()) {
        return SPECULATION_HINTS_STATE_NO_DRIVER;
    }
    if (!shared_table()->buckets) {
        return SPECULATION_HINTS_STATE_NO_TRACKER;
    }
    return device->early_release ? SPECULATION_HINTS_STATE_ACTIVE
                                 : SPECULATION_HINTS_STATE_OFF;
}

SpeculationHintsInfo *spec_hints_query(void)
{
    SpeculationHintsInfo *info;

    if (!device) {
        return NULL;
    }
    info = g_new0(SpeculationHintsInfo, 1);
    info->state = device_state();
    flows_query(info);
    return info;
}

/* Without the page, the guest has not seen the marks rise. */
static void device_update_flows(HintDevice *d)
{
    flows_set_enabled(d->early_release && shared_has_page());
}

static void device_map(HintDevice *d)
{
    if (!shared_set_page(d->page)) {
        qemu_log_mask(LOG_GUEST_ERROR,
                      "specvm: the shared page at 0x%" PRIx64 " is invalid\n",
                      d->page);
        d->page = 0;
    }
    if (!shared_set_table(d->table, d->table_buckets)) {
        qemu_log_mask(LOG_GUEST_ERROR,
                      "specvm: the flow table at 0x%" PRIx64 " is invalid\n",
                      d->table);
        d->table = 0;
    }
    device_update_flows(d);
}

static SpecDeviceWindow *window_at(hwaddr address)
{
    SpecDeviceWindow *window;

    QSIMPLEQ_FOREACH(window, &windows, next) {
        if (address - window->start < window->size) {
            break;
        }
    }
    return window;
}

static uint64_t device_read(void *opaque, hwaddr address, unsigned size)
{
    HintDevice *d = opaque;
    SpecDeviceWindow *window;
    uint64_t causes;

    switch (address) {
    case SPECVM_REG_VERSION:
        return SPECVM_ABI_VERSION;
    case SPECVM_REG_FEATURES:
        return FEATURES;
    case SPECVM_REG_PAGE:
        return d->page;
    case SPECVM_REG_BUCKETS:
        return d->buckets;
    case SPECVM_REG_TABLE:
        return d->table;
    case SPECVM_REG_IRQ_ENABLE:
        return d->irq_enable;
    case SPECVM_REG_IRQ_STATUS:
        causes = d->irq_status;
        d->irq_status = 0;
        device_update_irq(d);
        return causes;
    default:
        window = window_at(address);
        return window && window->read ? window->read(address - window->start)
                                      : 0;
    }
}

static void device_write(void *opaque, hwaddr address, uint64_t value,
                         unsigned size)
{
    HintDevice *d = opaque;
    SpecDeviceWindow *window;

    switch (address) {
    case SPECVM_REG_PAGE:
        d->page = value;
        device_map(d);
        spec_hints_publish();
        break;
    case SPECVM_REG_BUCKETS:
        d->buckets = value;
        break;
    case SPECVM_REG_TABLE:
        d->table = value;
        d->table_buckets = d->buckets;
        device_map(d);
        break;
    case SPECVM_REG_DOORBELL:
        if (value & SPECVM_RING_COMMIT) {
            d->awaits_commit = true;
            spec_output_hurry(spec_output_marks());
        }
        break;
    case SPECVM_REG_IRQ_ENABLE:
        d->irq_enable = value & IRQS;
        device_update_irq(d);
        break;
    default:
        if ((window = window_at(address))) {
            window->write(address - window->start, value);
        }
    }
}

static const MemoryRegionOps device_ops = {
    .read = device_read,
    .write = device_write,
    .endianness = DEVICE_LITTLE_ENDIAN,
    .valid = { .min_access_size = 8, .max_access_size = 8 },
    .impl = { .min_access_size = 8, .max_access_size = 8 },
};

static void device_unmap(HintDevice *d)
{
    d->page = d->table = 0;
    device_map(d);
    WINDOWS_NOTIFY(unmap);
}

static void device_write_config(PCIDevice *pci, uint32_t address,
                                uint32_t value, int length)
{
    bool was_master = pci->config[PCI_COMMAND] & PCI_COMMAND_MASTER;

    pci_default_write_config(pci, address, value, length);
    if (was_master && !(pci->config[PCI_COMMAND] & PCI_COMMAND_MASTER)) {
        device_unmap(SPECVM_PCI(pci));
    }
}

static void device_reset_hold(Object *obj, ResetType type)
{
    HintDevice *d = SPECVM_PCI(obj);

    device_unmap(d);
    d->buckets = d->irq_enable = d->irq_status = 0;
    d->awaits_commit = false;

    if (type != RESET_TYPE_WAKEUP) {
        WINDOWS_NOTIFY(reset);
    }
}

static void device_vm_state_changed(void *opaque, bool running, RunState state)
{
    HintDevice *d = opaque;

    if (running) {
        WINDOWS_NOTIFY(resume, d->was_loaded);
        if (d->was_loaded) {
            d->was_loaded = false;
            flows_loaded();
        }
        spec_hints_publish();
        device_update_irq(d);
    }
}

static void device_realize(PCIDevice *pci, Error **errp)
{
    HintDevice *d = SPECVM_PCI(pci);

    if (!spec_config) {
        error_setg(errp, "The device needs a VM that speculates. Add "
                         "-object speculation,id=spec");
        return;
    }
    if (device) {
        error_setg(errp, "A VM has only one such device. Remove one");
        return;
    }
    if (d->predictions && !spec_config->rollback) {
        error_setg(errp, "A wrong prediction needs a rollback. Leave out "
                         "predictions=on, or the object's rollback=off");
        return;
    }
    memory_region_init_io(&d->bar, OBJECT(d), &device_ops, d, TYPE_SPECVM_PCI,
                          SPECVM_BAR_SIZE);
    pci_register_bar(pci, 0, PCI_BASE_ADDRESS_SPACE_MEMORY, &d->bar);
    pci_config_set_interrupt_pin(pci->config, 1);
    /* On a board without MSI, the pin does. */
    msi_init(pci, 0, 1, true, false, NULL);

    shared_init();
    flows_init();
    WINDOWS_NOTIFY(attach, pci);
    qemu_add_vm_change_state_handler(device_vm_state_changed, d);
    device = d;
}

static int device_pre_save(void *opaque)
{
    HintDevice *d = opaque;
    Marks latest = shared_latest();

    d->saved_incarnation = d->incarnation;
    memcpy(d->saved_latest, latest.of, sizeof(d->saved_latest));
    return 0;
}

static int device_post_load(void *opaque, int version_id)
{
    HintDevice *d = opaque;
    Marks latest = {};

    for (int source = 0; source < SPECVM_SOURCES; source++) {
        if (d->saved_latest[source] > INT64_MAX) {
            return -EINVAL;
        }
        latest.of[source] = d->saved_latest[source];
    }
    if (!speculation_is_restoring() || spec_is_loading_other()) {
        shared_rebase(latest);
        d->was_loaded = true;
        d->incarnation = MAX(d->incarnation, d->saved_incarnation) + 1;
        d->has_resumed = true;
    }
    device_map(d);
    return 0;
}

static const VMStateDescription device_vmstate = {
    .name = TYPE_SPECVM_PCI,
    .version_id = 1,
    .minimum_version_id = 1,
    .pre_save = device_pre_save,
    .post_load = device_post_load,
    .fields =
        (const VMStateField[]){
            VMSTATE_PCI_DEVICE(parent, HintDevice),
            VMSTATE_UINT64(page, HintDevice),
            VMSTATE_UINT64(table, HintDevice),
            VMSTATE_UINT64(table_buckets, HintDevice),
            VMSTATE_UINT64(buckets, HintDevice),
            VMSTATE_UINT64(irq_enable, HintDevice),
            VMSTATE_UINT64(irq_status, HintDevice),
            VMSTATE_BOOL(awaits_commit, HintDevice),
            VMSTATE_UINT64(saved_incarnation, HintDevice),
            VMSTATE_UINT64_ARRAY(saved_latest, HintDevice, SPECVM_SOURCES),
            { .name = "early-flows",
              .info = &flows_vmstate_info,
              .flags = VMS_SINGLE },
            VMSTATE_END_OF_LIST(),
        },
};

static bool device_get_early_release(Object *obj, Error **errp)
{
    return SPECVM_PCI(obj)->early_release;
}

static void device_set_early_release(Object *obj, bool value, Error **errp)
{
    SPECVM_PCI(obj)->early_release = value;
    if (device) {
        device_update_flows(device);
    }
}

static void device_instance_init(Object *obj)
{
    SPECVM_PCI(obj)->early_release = true;
}

static const Property device_properties[] = {
    DEFINE_PROP_BOOL("predictions", HintDevice, predictions, false),
};

static void device_class_init(ObjectClass *oc, void *data)
{
    DeviceClass *dc = DEVICE_CLASS(oc);
    PCIDeviceClass *pc = PCI_DEVICE_CLASS(oc);

    pc->realize = device_realize;
    pc->config_write = device_write_config;
    pc->vendor_id = SPECVM_PCI_VENDOR;
    pc->device_id = SPECVM_PCI_DEVICE;
    pc->class_id = PCI_CLASS_SYSTEM_OTHER;
    RESETTABLE_CLASS(oc)->phases.hold = device_reset_hold;

    dc->desc = "Hints, xsync mounts and predictions for a VM that speculates";
    dc->vmsd = &device_vmstate;
    /* Output that waits for the guest's mounts would wait for ever. */
    dc->hotpluggable = false;
    set_bit(DEVICE_CATEGORY_MISC, dc->categories);

    object_class_property_add_bool(oc, "early-release",
                                   device_get_early_release,
                                   device_set_early_release);
    object_class_property_set_description(
        oc, "early-release", "Use the guest's hints (default: on)");
    device_class_set_props(dc, device_properties);
    object_class_property_set_description(
        oc, "predictions",
        "Let the guest ask resolvers, and so roll the VM back");
}

static const TypeInfo device_types[] = { {
    .name = TYPE_SPECVM_PCI,
    .parent = TYPE_PCI_DEVICE,
    .instance_size = sizeof(HintDevice),
    .instance_init = device_instance_init,
    .class_init = device_class_init,
    .interfaces =
        (InterfaceInfo[]){ { INTERFACE_CONVENTIONAL_PCI_DEVICE }, {} },
} };

DEFINE_TYPES(device_types)
