/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What a rollback must reset before it loads a section of device state. */
#ifndef SPECULATION_STATE_DEVICES_RESETS_H
#define SPECULATION_STATE_DEVICES_RESETS_H

typedef enum SpecReset {
    SPEC_RESET_MACHINE,       /* as loadvm does, if the section has changed */
    SPEC_RESET_DEVICE,        /* its own device, if it has changed */
    SPEC_RESET_DEVICE_ALWAYS, /* changed or not: some state is in no section */
    SPEC_RESET_NOTHING,
} SpecReset;

SpecReset spec_reset_for(const VMStateDescription *vmsd);

/* @opaque is that of a section whose own device is to be reset. */
void spec_reset_device(void *opaque);

#endif
