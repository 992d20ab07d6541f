/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Refuses what cannot be gated or rolled back.
 *
 * A device may be listed here once all its output passes a gate, all its
 * state is saved, and it marks every write to RAM dirty.
 */
#include "qemu/osdep.h"
#include "hw/boards.h"
#include "qapi/error.h"
#include "system/cpu-timers.h"
#include "system/kvm.h"
#include "system/qtest.h"
#include "system/system.h"
#include "system/tcg.h"
#include "speculation/admit.h"
#include "speculation/base/config.h"
#include "speculation/hooks.h"
#include "speculation/state/devices/nvme.h"

/* clang-format off */
/* Subtypes are admitted too. */
static const char *const admitted_types[] = {
    /* Processors, interrupts and time */
    "cpu", "apic-common", "ioapic-common", "pic-common", "pit-common", "hpet",
    "mc146818rtc", "kvmclock", "kvmvapic", "split-irq", "hyperv-synic",
    /* Chipsets */
    "q35-pcihost", "mch", "ICH9-LPC", "ICH9-SMB", "i440FX-pcihost", "i440FX",
    "pci-piix", "PIIX4_PM", "smbus-eeprom", "i8257", "port92", "isa-pcspk",
    "fw_cfg_io", "cfi.pflash01", "vmport", "vmcoreinfo", "vmgenid",
    "pvpanic", "pvpanic-pci", "i6300esb",
    /* Bridges */
    "pcie-root-port-base", "pci-bridge", "pcie-pci-bridge", "i82801b11-bridge",
    /* Storage */
    "virtio-blk-pci-base", "virtio-blk-device", "virtio-scsi-pci-base",
    "virtio-scsi-device", "scsi-hd", "scsi-cd", "ich9-ahci", "piix3-ide",
    "ide-hd", "ide-cd", "isa-fdc", "floppy", "nvme", "nvme-ns", "nvme-subsys",
    /* Network */
    "virtio-net-pci-base", "virtio-net-device", "e1000-base", "e1000e", "igb",
    "igbvf", "rtl8139",
    /* Characters */
    "isa-serial", "pci-serial", "serial", "isa-parallel", "isa-debugcon",
    "virtio-serial-pci-base", "virtio-serial-device", "virtserialport",
    /* Input */
    "i8042", "ps2-device", "vmmouse", "pci-xhci", "base-xhci", "pci-ehci-usb",
    "pci-uhci-usb", "usb-hub", "usb-hid", "virtio-input-hid-pci",
    "virtio-input-hid-device",
    /* Display and sound */
    "pci-vga", "bochs-display", "virtio-vga", "virtio-gpu-pci",
    "virtio-gpu-device", "intel-hda-generic", "hda-audio", "AC97",
    /* TPMs.  state/tpm/ checks the backend. */
    "tpm-crb", "tpm-tis", "speculation-tpm",
    /* The rest */
    "virtio-rng-pci-base", "virtio-rng-device", "pc-dimm",
    "virtio-balloon-pci-base", "virtio-balloon-device", "specvm-pci",
};

/* By a part of the type's name; the first match counts. */
static const struct {
    const char *part;
    const char *reason;
} refusals[] = {
    {"vhost-user-fs", "shares files with the host past the journal. Use a disk"},
    {"virtio-9p", "shares files with the host past the journal. Use a disk"},
    {"vsock", "sends past the output gate. Use a virtio-serial port"},
    {"vhost", "is served outside QEMU, past the output gate. "
              "Use the plain virtio device"},
    {"vfio", "is real hardware, which cannot be held or rolled back. "
             "Use an emulated device"},
    {"usb-redir", "talks to a real USB device past the output gate. Remove it"},
    {"usb-host", "talks to a real USB device past the output gate. Remove it"},
    {"input-host", "talks to a real input device past the output gate. "
                   "Use virtio-keyboard, virtio-mouse or virtio-tablet"},
    {"qxl", "draws past the output gate. Use -vga std or -vga virtio"},
    {"cirrus", "does not save all its state. Use -vga std or -vga virtio"},
    {"", "cannot be gated or rolled back. Remove it, or use one of the "
         "devices in docs/guarantees.md"},
};
/* clang-format on */

static const char *const refused_netdevs[] = { "vhost-user", "vhost-vdpa",
                                               NULL };

static bool device_is_admitted(DeviceState *dev)
{
    for (int i = 0; i < ARRAY_SIZE(admitted_types); i++) {
        if (object_dynamic_cast(OBJECT(dev), admitted_types[i])) {
            return true;
        }
    }
    return false;
}

static bool device_is_audible_speaker(DeviceState *dev)
{
    g_autofree char *audiodev = NULL;

    if (object_dynamic_cast(OBJECT(dev), "isa-pcspk")) {
        audiodev = object_property_get_str(OBJECT(dev), "audiodev", NULL);
    }
    return audiodev && *audiodev;
}

static bool device_has(DeviceState *dev, const char *feature)
{
    return object_property_find(OBJECT(dev), feature) &&
           object_property_get_bool(OBJECT(dev), feature, NULL);
}

/* Returns NULL if there is nothing against @dev. */
static const char *device_objection(DeviceState *dev)
{
    int i = 0;

    if (!device_is_admitted(dev)) {
        while (!strstr(object_get_typename(OBJECT(dev)), refusals[i].part)) {
            i++;
        }
        return refusals[i].reason;
    }
    if (device_is_audible_speaker(dev)) {
        return "would go on beeping after a rollback. Remove its audiodev";
    }
    if (object_dynamic_cast(OBJECT(dev), "nvdimm")) {
        return "keeps the guest's data past the journal. Use a disk";
    }
    if (device_has(dev, "blob")) {
        return "shares guest RAM past the output gate. Use blob=off";
    }
    if (device_has(dev, "failover")) {
        return "lets the guest plug in another NIC. Use failover=off";
    }
    return spec_nvme_objection(dev);
}

bool speculation_check_device(DeviceState *dev, Error **errp)
{
    const char *objection;

    if (!spec_config) {
        return true;
    }
    objection = device_objection(dev);
    if (objection) {
        error_setg(errp, "speculation: device '%s' %s",
                   object_get_typename(OBJECT(dev)), objection);
        return false;
    }
    return speculation_check_fixed("plug in a device", errp);
}

bool speculation_check_netdev(const char *type, Error **errp)
{
    if (spec_config && g_strv_contains(refused_netdevs, type)) {
        error_setg(errp,
                   "speculation: netdev '%s' sends past the output gate. Use "
                   "tap, user, stream or dgram",
                   type);
        return false;
    }
    return true;
}

bool spec_admit_command_line(Error **errp)
{
    if (spec_config->rollback && should_mlock(mlock_state)) {
        error_setg(errp, "speculation: mem-lock would keep two copies of all "
                         "RAM. Remove it, or use rollback=off");
        return false;
    }
    return true;
}

bool spec_admit_machine(Error **errp)
{
    if (!kvm_enabled() && !tcg_enabled() && !qtest_enabled()) {
        error_setg(errp, "speculation: this accelerator is not supported. Use "
                         "-accel kvm or -accel tcg");
    } else if (icount_enabled()) {
        error_setg(errp, "speculation: -icount cannot be rolled back. "
                         "Remove it");
    } else if (current_machine->cgs) {
        error_setg(errp, "speculation: a confidential guest hides its state "
                         "from QEMU. Remove confidential-guest-support");
    } else {
        return true;
    }
    return false;
}
