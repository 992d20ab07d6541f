/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The properties of devices that a guest can see, and those that can change. */
#include "qemu/osdep.h"
#include "hw/ide/ide-bus.h"
#include "hw/ide/ide-dev.h"
#include "qapi/error.h"
#include "qapi/qobject-input-visitor.h"
#include "qobject/qjson.h"
#include "qobject/qobject.h"
#include "qom/qom-qobject.h"
#include "speculation/state/identity/properties.h"

/* clang-format off */
/* Other texts, links and lists name things of the host. */
static const char *const first_texts[] = { "mac", "serial", "name", NULL };
static const char *const second_texts[] = {
    "device_id", "vendor", "product", "model", "ver", "hv-vendor-id", NULL,
};
static const char *const types_of_the_host[] = {
    "str", "link", "list", "IOThreadVirtQueueMappingList", NULL,
};

/* What QEMU derives from the host's CPU.  The bounds cannot be raised. */
static const char *const cpu_values[] = {
    "ucode-rev", "level", "level-func7", "xlevel", "xlevel2", "min-level",
    "min-xlevel", "min-xlevel2", NULL,
};
static const char *const cpu_bounds[] = {
    "phys-bits", "guest-phys-bits", "avx10-version", NULL,
};

/* And from a disk's size, partition table, storage or backend's name. */
static const char *const disk_geometry[] = { "cyls", "heads", "secs", NULL };
static const char *const disk_values[] = {
    "bios-chs-trans", "physical_block_size", "opt_io_size",
    "discard_granularity", "device_id", NULL,
};
/* clang-format on */

/* For each device, an array of GuestProperty. */
static GHashTable *devices;

/* NULL if it cannot be read. */
static char *property_as_text(Object *obj, const char *name)
{
    QObject *value = object_property_get_qobject(obj, name, NULL);
    char *text = value ? g_string_free(qobject_to_json(value), false) : NULL;

    qobject_unref(value);
    return text;
}

static void property_note(GPtrArray *noted, DeviceState *dev,
                          const Property *property)
{
    bool first =
        !g_strv_contains(types_of_the_host, property->info->type ?: "link") ||
        g_strv_contains(first_texts, property->name);
    g_autofree char *value = NULL;

    if (first || g_strv_contains(second_texts, property->name)) {
        value = property_as_text(OBJECT(dev), property->name);
    }
    if (value) {
        GuestProperty note = { dev, property, g_steal_pointer(&value), !first };

        g_ptr_array_add(noted, g_memdup2(&note, sizeof(note)));
    }
}

static void property_free(void *opaque)
{
    GuestProperty *property = opaque;

    g_free(property->value);
    g_free(property);
}

/* Now, because the guest changes some of them later. */
static void properties_realized(DeviceListener *listener, DeviceState *dev)
{
    GPtrArray *noted = g_ptr_array_new_with_free_func(property_free);
    const Property *inherited = NULL;

    for (ObjectClass *oc = object_get_class(OBJECT(dev));
         object_class_dynamic_cast(oc, TYPE_DEVICE);
         oc = object_class_get_parent(oc)) {
        DeviceClass *dc = DEVICE_CLASS(oc);

        for (int i = 0; dc->props_ != inherited && i < dc->props_count_; i++) {
            property_note(noted, dev, &dc->props_[i]);
        }
        inherited = dc->props_;
    }
    g_hash_table_insert(devices, dev, noted);
}

static void properties_unrealized(DeviceListener *listener, DeviceState *dev)
{
    g_hash_table_remove(devices, dev);
}

void properties_init(void)
{
    static DeviceListener listener = {
        .realize = properties_realized,
        .unrealize = properties_unrealized,
    };

    devices = g_hash_table_new_full(NULL, NULL, NULL,
                                    (GDestroyNotify)g_ptr_array_unref);
    device_listener_register(&listener);
}

GPtrArray *properties_of(DeviceState *dev)
{
    return g_hash_table_lookup(devices, dev);
}

bool property_can_adopt(const GuestProperty *property, const char *theirs)
{
    const char *name = property->property->name;
    uint64_t own = g_ascii_strtoull(property->value, NULL, 10);
    uint64_t wanted = g_ascii_strtoull(theirs, NULL, 10);

    if (object_dynamic_cast(OBJECT(property->dev), "cpu")) {
        return g_strv_contains(cpu_values, name) ||
               (g_strv_contains(cpu_bounds, name) && (!own || wanted <= own));
    }
    /* IDE divides by the geometry. */
    return object_property_find(OBJECT(property->dev), "drive") &&
           (g_strv_contains(disk_values, name) ||
            (g_strv_contains(disk_geometry, name) && wanted));
}

/* The drive has its own copy. */
static void ide_follow_geometry(IDEDevice *dev)
{
    IDEBus *bus = container_of(qdev_get_parent_bus(DEVICE(dev)), IDEBus, qbus);
    IDEState *drive = &bus->ifs[dev->unit];

    drive->cylinders = dev->conf.cyls;
    drive->heads = drive->drive_heads = dev->conf.heads;
    drive->sectors = drive->drive_sectors = dev->conf.secs;
    drive->chs_trans = dev->chs_trans;
}

bool property_adopt(GuestProperty *property, const char *theirs, Error **errp)
{
    ERRP_GUARD();
    const Property *field = property->property;
    Object *obj = OBJECT(property->dev);
    QObject *value = qobject_from_json(theirs, errp);
    Visitor *visitor;

    if (!value) {
        return false;
    }
    /* The object's own setter refuses a device that is realized. */
    visitor = qobject_input_visitor_new(value);
    field->info->set(obj, visitor, field->name, (void *)field, errp);
    visit_free(visitor);
    qobject_unref(value);
    if (*errp) {
        return false;
    }
    g_free(property->value);
    property->value = g_strdup(theirs);
    if (object_dynamic_cast(obj, TYPE_IDE_DEVICE)) {
        ide_follow_geometry(IDE_DEVICE(obj));
    }
    return true;
}
