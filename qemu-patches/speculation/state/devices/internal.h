/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Saved device state, for the rollback and for its form on the wire. */
#ifndef SPECULATION_STATE_DEVICES_INTERNAL_H
#define SPECULATION_STATE_DEVICES_INTERNAL_H

#include "qapi/qapi-types-run-state.h"
#include "speculation/state/devices/devices.h"

/* Follows each section, whose load would take some bytes for a subsection. */
#define SECTION_END 0xff

typedef struct Subsection {
    const VMStateDescription *vmsd;
    void *opaque;
} Subsection;

typedef struct Section {
    const char *name; /* with @instance, the same on a standby */
    uint32_t instance;
    const VMStateDescription *vmsd;
    void *opaque;
    size_t start, end;                   /* in SpecDevices.bytes */
    guint first_subsection, subsections; /* in SpecDevices.subsections */
    bool load;                           /* in the rollback in progress */
} Section;

/* Of a resizeable RAM block: an ACPI table. */
typedef struct BlockSize {
    RAMBlock *block;
    uint64_t size;
} BlockSize;

struct SpecDevices {
    GArray *sections; /* one that is not needed has no bytes */
    GArray *subsections;
    uint8_t *bytes;
    GArray *block_sizes;
    int64_t guest_clock_ns;
    int64_t guest_ticks;
    int64_t real_us; /* the host's time of day that the guest had reached */
    ShutdownCause pending_reset;

    /* Set if they were saved in another QEMU, whose clocks are not ours. */
    bool is_foreign;
    bool is_repeat; /* a guest has gone on from them before */
    int64_t age_ns;
    int64_t jump_limit_ns;
};

static inline Section *devices_section(SpecDevices *devices, guint index)
{
    return &g_array_index(devices->sections, Section, index);
}

/* This VM's sections, in order and empty, for the state of another QEMU. */
SpecDevices *devices_new_foreign(void);

/* The subsection that a save in progress has entered last, or NULL. */
const Subsection *devices_last_subsection(void);

#endif
