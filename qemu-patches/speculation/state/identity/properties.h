/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The properties of devices that a guest can see, as they were at first. BQL.
 */
#ifndef SPECULATION_STATE_IDENTITY_PROPERTIES_H
#define SPECULATION_STATE_IDENTITY_PROPERTIES_H

#include "hw/qdev-properties.h"

typedef struct GuestProperty {
    DeviceState *dev;
    const Property *property;
    char *value; /* JSON */
    bool in_second_part;
} GuestProperty;

/* Before any device exists. */
void properties_init(void);

/* Of GuestProperty.  @dev is realized. */
GPtrArray *properties_of(DeviceState *dev);

/*
 * Whether QEMU derives it from the host or the medium, and this VM can show
 * the guest the value @theirs instead.
 */
bool property_can_adopt(const GuestProperty *property, const char *theirs);

/* For a VM that has never run. */
bool property_adopt(GuestProperty *property, const char *theirs, Error **errp);

#endif
