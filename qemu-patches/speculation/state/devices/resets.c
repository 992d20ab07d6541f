/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What a rollback must reset before it loads a section of device state.
 *
 * QEMU's devices expect a reset of the machine before a load, so that is the
 * default.  It is slow, and the sections that change all the time are exempt.
 * tests/system/speculation/test_device_rollbacks.py reads the table, and rolls
 * each of its entries back 1,000 times in the middle of its requests.
 */
#include "qemu/osdep.h"
#include "hw/virtio/virtio.h"
#include "migration/vmstate.h"
#include "speculation/state/devices/resets.h"

static const struct {
    const char *section;
    SpecReset reset;
} exemptions[] = {
    /* An exception in flight, transfers in progress, a parked buffer */
    { "cpu", SPEC_RESET_DEVICE_ALWAYS },
    { "ehci", SPEC_RESET_DEVICE_ALWAYS },
    { "uhci", SPEC_RESET_DEVICE_ALWAYS },
    { "xhci", SPEC_RESET_DEVICE_ALWAYS },
    { "virtio-balloon", SPEC_RESET_DEVICE_ALWAYS },
    /* Its load merges with the bus master's old status. */
    { "ide", SPEC_RESET_DEVICE },
    /* Interrupts and time */
    { "cpu_common", SPEC_RESET_NOTHING },
    { "apic", SPEC_RESET_NOTHING },
    { "ioapic", SPEC_RESET_NOTHING },
    { "i8259", SPEC_RESET_NOTHING },
    { "i8254", SPEC_RESET_NOTHING },
    { "hpet", SPEC_RESET_NOTHING },
    { "mc146818rtc", SPEC_RESET_NOTHING },
    { "i6300esb_wdt", SPEC_RESET_NOTHING },
    /* Chipsets */
    { "PCIBUS", SPEC_RESET_NOTHING },
    { "PCIHost", SPEC_RESET_NOTHING },
    { "ICH9LPC", SPEC_RESET_NOTHING },
    { "PIIX3", SPEC_RESET_NOTHING },
    { "piix4_pm", SPEC_RESET_NOTHING },
    /* Storage */
    { "virtio-blk", SPEC_RESET_NOTHING },
    { "virtio-scsi", SPEC_RESET_NOTHING },
    { "ich9_ahci", SPEC_RESET_NOTHING },
    { "nvme", SPEC_RESET_NOTHING },
    /* Network and characters */
    { "virtio-net", SPEC_RESET_NOTHING },
    { "e1000", SPEC_RESET_NOTHING },
    { "e1000e", SPEC_RESET_NOTHING },
    { "igb", SPEC_RESET_NOTHING },
    { "rtl8139", SPEC_RESET_NOTHING },
    { "serial", SPEC_RESET_NOTHING },
    { "virtio-console", SPEC_RESET_NOTHING },
    /* Input */
    { "pckbd", SPEC_RESET_NOTHING },
    { "ps2kbd", SPEC_RESET_NOTHING },
    { "usb-hub", SPEC_RESET_NOTHING },
    { "usb-kbd", SPEC_RESET_NOTHING },
    { "usb-ptr", SPEC_RESET_NOTHING },
    { "virtio-input", SPEC_RESET_NOTHING },
    /* Display and sound */
    { "vga", SPEC_RESET_NOTHING },
    { "virtio-gpu", SPEC_RESET_NOTHING },
    { "virtio-vga", SPEC_RESET_NOTHING },
    { "intel-hda", SPEC_RESET_NOTHING },
    { "hda-audio", SPEC_RESET_NOTHING },
    { "ac97", SPEC_RESET_NOTHING },
    /* The rest */
    { "specvm-pci", SPEC_RESET_NOTHING },
    { "virtio-rng", SPEC_RESET_NOTHING },
};

/* Our own records, which are no device's and which no reset touches. */
static bool section_is_record(const char *name)
{
    return g_str_has_prefix(name, "speculation") ||
           g_str_equal(name, "specvm-mounts");
}

SpecReset spec_reset_for(const VMStateDescription *vmsd)
{
    static GHashTable *resets;

    if (!resets) {
        resets = g_hash_table_new(g_str_hash, g_str_equal);
        for (int i = 0; i < ARRAY_SIZE(exemptions); i++) {
            g_hash_table_insert(resets, (char *)exemptions[i].section,
                                GINT_TO_POINTER(exemptions[i].reset));
        }
    }
    if (section_is_record(vmsd->name)) {
        return SPEC_RESET_NOTHING;
    }
    QEMU_BUILD_BUG_ON(SPEC_RESET_MACHINE != 0);
    return GPOINTER_TO_INT(g_hash_table_lookup(resets, vmsd->name));
}

void spec_reset_device(void *opaque)
{
    DeviceState *dev = DEVICE(opaque);

    /* A virtio device is reset through its transport. */
    if (object_dynamic_cast(opaque, TYPE_VIRTIO_DEVICE)) {
        dev = qdev_get_parent_bus(dev)->parent;
    }
    device_cold_reset(dev);
}
