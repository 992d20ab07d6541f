/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The specvm-pci device, as the rest of the subsystem sees it.  Call with the
 * BQL.  Every function works in a VM without the device.
 */
#ifndef SPECULATION_FEATURES_HINTS_HINTS_H
#define SPECULATION_FEATURES_HINTS_HINTS_H

#include "qapi/qapi-types-speculation.h"
#include "qemu/queue.h"
#include "speculation/core/specvm-abi.h"

/* Registers of the device that another feature serves. */
typedef struct SpecDeviceWindow {
    uint64_t start;
    uint64_t size;

    /* The VM has the device.  Called once, before any of the others. */
    void (*attach)(PCIDevice *device);

    /* 64 bits, at an offset from @start.  The guest may give any value. */
    void (*write)(uint64_t offset, uint64_t value);

    /* The rest may be NULL. */
    uint64_t (*read)(uint64_t offset);

    /* The guest's memory is no longer the device's to use. */
    void (*unmap)(void);

    /* The machine resets, and not to wake up from a suspend to RAM. */
    void (*reset)(void);

    /* The VM runs; with @was_loaded, for the first time since a load. */
    void (*resume)(bool was_loaded);

    QSIMPLEQ_ENTRY(SpecDeviceWindow) next;
} SpecDeviceWindow;

/* These two while the object is created. */
void spec_hints_init(void);
void spec_hints_add_window(SpecDeviceWindow *window);

/* Fails if the object opts services in, and there is no device. */
bool spec_hints_check_config(Error **errp);

/* Brings the shared page up to date.  The vCPUs may run on afterwards. */
void spec_hints_publish(void);

/* @causes are SPECVM_IRQ_* bits. */
void spec_hints_interrupt(uint64_t causes);

/* NULL without the device. */
SpeculationHintsInfo *spec_hints_query(void);

#endif
