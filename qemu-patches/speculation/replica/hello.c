/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The primary's first frame, and the comparison of the two VMs. */
#include "qemu/osdep.h"
#include "exec/ramblock.h"
#include "hw/boards.h"
#include "hw/qdev-properties.h"
#include "hw/virtio/virtio.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qemu/accel.h"
#include "qobject/qjson.h"
#include "qobject/qobject.h"
#include "qom/qom-qobject.h"
#include "speculation/core/bytes.h"
#include "speculation/disk-stream.h"
#include "speculation/hooks.h"
#include "hello.h"
#include "ram-stream.h"

#define NAMED_DIFFERENCES 3
#define MAX_QUOTED 120

enum {
    HELLO_WAITS = 1,
    HELLO_CONFIRMS_RESTART = 2,
    HELLO_HAS_ARBITER = 4,
    HELLO_FLAGS = 7,
};

/* For each device, an array of names and values in turn. */
static GHashTable *device_properties;

typedef struct Description {
    GString *text;
    GHashTable *keys;
} Description;

/* Takes @key and @value.  Twins, such as the two PICs, are numbered. */
static void describe(Description *description, char *key, char *value)
{
    char *unique = g_strdup(key);

    for (int n = 2; g_hash_table_contains(description->keys, unique); n++) {
        g_free(unique);
        unique = g_strdup_printf("%s #%d", key, n);
    }
    g_string_append_printf(description->text, "%s\t%s\n",
                           g_strdelimit(unique, "\t\n", ' '),
                           g_strdelimit(value, "\t\n", ' '));
    g_hash_table_add(description->keys, unique);
    g_free(key);
    g_free(value);
}

/* NULL if it cannot be read. */
static char *property_as_text(Object *obj, const char *name)
{
    QObject *value = object_property_get_qobject(obj, name, NULL);
    char *text = value ? g_string_free(qobject_to_json(value), false) : NULL;

    qobject_unref(value);
    return text;
}

static void describe_cpu_features(Description *description)
{
    ObjectPropertyIterator iter;
    ObjectProperty *property;

    object_property_iter_init(&iter, OBJECT(first_cpu));
    while ((property = object_property_iter_next(&iter))) {
        if (property->get && g_str_equal(property->type, "bool") &&
            object_property_get_bool(OBJECT(first_cpu), property->name, NULL)) {
            describe(description,
                     g_strdup_printf("CPU feature '%s'", property->name),
                     g_strdup("present"));
        }
    }
}

static void describe_machine(Description *description)
{
    describe(description, g_strdup("the QEMU series"),
             g_strdup_printf("%d.%d", QEMU_VERSION_MAJOR, QEMU_VERSION_MINOR));
    describe(description, g_strdup("the machine type"),
             g_strdup(MACHINE_GET_CLASS(current_machine)->name));
    describe(description, g_strdup("the accelerator"),
             g_strdup(current_accel_name()));
    describe(description, g_strdup("the number of CPUs"),
             g_strdup_printf("%u", current_machine->smp.cpus));
    describe(description, g_strdup("the CPU model"),
             g_strdup(current_machine->cpu_type));
    describe(description, g_strdup("the size of RAM"),
             g_strdup_printf("%" PRIu64 " KiB",
                             (uint64_t)current_machine->ram_size >> 10));
}

static void describe_disks(Description *description)
{
    describe(description, g_strdup("the number of writable disks"),
             g_strdup_printf("%u", spec_disk_stream_count()));
    for (uint32_t disk = 0; disk < spec_disk_stream_count(); disk++) {
        g_autofree char *name = spec_disk_stream_name(disk);

        describe(description, g_strdup_printf("disk %u", disk),
                 g_strdup_printf("%s with %" PRIu64 " bytes", name,
                                 spec_disk_stream_size(disk)));
    }
}

/* Other texts, links and lists name things of the host. */
static bool property_is_the_guests(const Property *property)
{
    static const char *const texts[] = { "mac", "serial", "name", NULL };
    static const char *const of_the_host[] = {
        "str", "link", "list", "IOThreadVirtQueueMappingList", NULL,
    };

    return !g_strv_contains(of_the_host, property->info->type ?: "link") ||
           g_strv_contains(texts, property->name);
}

/* A release from before the property describes the same VM without it. */
static bool property_is_new_and_off(const Property *property, const char *value)
{
    return g_str_equal(property->name, "predictions") &&
           g_str_equal(value, "false");
}

/* Now, because the guest changes some of them later. */
static void hello_device_realized(DeviceListener *listener, DeviceState *dev)
{
    GPtrArray *values = g_ptr_array_new_with_free_func(g_free);
    const Property *inherited = NULL;

    for (ObjectClass *oc = object_get_class(OBJECT(dev));
         object_class_dynamic_cast(oc, TYPE_DEVICE);
         oc = object_class_get_parent(oc)) {
        DeviceClass *dc = DEVICE_CLASS(oc);

        for (int i = 0; dc->props_ != inherited && i < dc->props_count_; i++) {
            const Property *property = &dc->props_[i];
            char *value = property_is_the_guests(property)
                              ? property_as_text(OBJECT(dev), property->name)
                              : NULL;

            if (value && property_is_new_and_off(property, value)) {
                g_free(value);
            } else if (value) {
                g_ptr_array_add(values, g_strdup(property->name));
                g_ptr_array_add(values, value);
            }
        }
        inherited = dc->props_;
    }
    g_hash_table_insert(device_properties, dev, values);
}

static void hello_device_unrealized(DeviceListener *listener, DeviceState *dev)
{
    g_hash_table_remove(device_properties, dev);
}

void hello_init(void)
{
    static DeviceListener listener = {
        .realize = hello_device_realized,
        .unrealize = hello_device_unrealized,
    };

    device_properties = g_hash_table_new_full(
        NULL, NULL, NULL, (GDestroyNotify)g_ptr_array_unref);
    device_listener_register(&listener);
}

static void describe_properties(Description *description, Object *obj,
                                const char *device)
{
    GPtrArray *values = g_hash_table_lookup(device_properties, obj);

    for (guint i = 0; values && i < values->len; i += 2) {
        describe(
            description,
            g_strdup_printf("'%s' of %s", (char *)values->pdata[i], device),
            g_strdup(values->pdata[i + 1]));
    }
}

static int find_device(Object *obj, void *opaque)
{
    if (object_dynamic_cast(obj, TYPE_DEVICE) && DEVICE(obj)->realized) {
        g_ptr_array_add(opaque, obj);
    }
    return 0;
}

static int compare_paths(const void *a, const void *b)
{
    g_autofree char *path_a = object_get_canonical_path(*(Object **)a);
    g_autofree char *path_b = object_get_canonical_path(*(Object **)b);

    return strcmp(path_a, path_b);
}

static char *device_name(DeviceState *dev)
{
    g_autofree char *place = qdev_get_dev_path(dev);

    return g_strdup_printf("device %s%s%s", object_get_typename(OBJECT(dev)),
                           place ? " at " : "", place ?: "");
}

/* All the devices first: a missing one explains more than its properties. */
static void describe_devices(Description *description)
{
    g_autoptr(GPtrArray) devices = g_ptr_array_new();

    object_child_foreach_recursive(OBJECT(current_machine), find_device,
                                   devices);
    g_ptr_array_sort(devices, compare_paths);
    for (guint i = 0; i < devices->len; i++) {
        describe(description, device_name(devices->pdata[i]),
                 g_strdup("present"));
    }
    for (guint i = 0; i < devices->len; i++) {
        Object *obj = devices->pdata[i];
        g_autofree char *name = device_name(DEVICE(obj));

        describe_properties(description, obj, name);
        if (object_dynamic_cast(obj, TYPE_VIRTIO_DEVICE)) {
            describe(description,
                     g_strdup_printf("the feature set of %s", name),
                     g_strdup_printf("%#" PRIx64,
                                     VIRTIO_DEVICE(obj)->host_features));
        }
    }
}

static void describe_section(const char *name, uint32_t instance,
                             const VMStateDescription *vmsd, void *opaque,
                             void *description)
{
    describe(description, g_strdup_printf("state '%s' %u", name, instance),
             g_strdup_printf("version %d", vmsd->version_id));
}

char *hello_describe_vm(void)
{
    g_autoptr(GPtrArray) rams = ram_stream_list();
    Description description = {
        .text = g_string_new(NULL),
        .keys = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL),
    };

    describe_machine(&description);
    describe_cpu_features(&description);
    describe_disks(&description);
    describe_devices(&description);
    for (guint i = 0; i < rams->len; i++) {
        SpecRam *ram = rams->pdata[i];

        describe(&description,
                 g_strdup_printf("RAM block '%s'", ram->block->idstr),
                 g_strdup_printf("%zu pages", ram->pages));
    }
    qemu_savevm_foreach_vmsd(describe_section, &description);
    g_hash_table_destroy(description.keys);
    return g_string_free(description.text, false);
}

GByteArray *hello_encode(const Hello *hello, const char *description)
{
    const ReplicaTerms *terms = &hello->terms;
    GByteArray *bytes = g_byte_array_new();
    uint32_t flags =
        (terms->on_loss == SPECULATION_ON_LOSS_WAIT ? HELLO_WAITS : 0) |
        (terms->confirm_restart ? HELLO_CONFIRMS_RESTART : 0) |
        (qemu_uuid_is_null(&terms->arbiter) ? 0 : HELLO_HAS_ARBITER);

    g_byte_array_append(bytes, terms->session.data, sizeof(QemuUUID));
    bytes_append(bytes, hello->timeout_ms, 4);
    bytes_append(bytes, flags, 4);
    if (flags & HELLO_HAS_ARBITER) {
        g_byte_array_append(bytes, terms->arbiter.data, sizeof(QemuUUID));
    }
    return g_byte_array_append(bytes, (const uint8_t *)description,
                               strlen(description));
}

typedef struct Parsed {
    char **lines; /* cut at the tab, so they are the keys */
    GHashTable *values;
} Parsed;

static Parsed description_parse(const char *text)
{
    Parsed parsed = {
        .lines = g_strsplit(text, "\n", -1),
        .values = g_hash_table_new(g_str_hash, g_str_equal),
    };

    for (char **line = parsed.lines; *line; line++) {
        char *tab = strchr(*line, '\t');

        if (tab) {
            *tab = '\0';
            g_hash_table_insert(parsed.values, *line, tab + 1);
        }
    }
    return parsed;
}

static void note_difference(GPtrArray *differences, const char *key,
                            const Parsed *primary, const Parsed *standby)
{
    const char *theirs = g_hash_table_lookup(primary->values, key);
    const char *ours = g_hash_table_lookup(standby->values, key);

    if (g_strcmp0(theirs, ours) && differences->len < NAMED_DIFFERENCES) {
        g_ptr_array_add(
            differences,
            g_strdup_printf("%.*s is %.*s on the primary and %.*s on the "
                            "standby",
                            MAX_QUOTED, key, MAX_QUOTED, theirs ?: "missing",
                            MAX_QUOTED, ours ?: "missing"));
    }
}

static bool descriptions_match(const char *theirs, const char *ours,
                               Error **errp)
{
    g_autoptr(GPtrArray) differences = g_ptr_array_new_with_free_func(g_free);
    Parsed primary = description_parse(theirs);
    Parsed standby = description_parse(ours);
    char **next_theirs = primary.lines, **next_ours = standby.lines;
    bool match;

    /* In step, so that what both describe first is named first. */
    while (*next_theirs || *next_ours) {
        if (*next_theirs) {
            note_difference(differences, *next_theirs++, &primary, &standby);
        }
        if (*next_ours && !g_hash_table_contains(primary.values, *next_ours)) {
            note_difference(differences, *next_ours, &primary, &standby);
        }
        next_ours += *next_ours != NULL;
    }
    match = !differences->len;
    if (!match) {
        g_autofree char *list = NULL;
        g_autofree char *valid = NULL;

        g_ptr_array_add(differences, NULL);
        list = g_strjoinv("; ", (char **)differences->pdata);
        valid = g_utf8_make_valid(list, -1);
        error_setg(errp,
                   "the two VMs differ: %s. Start the standby with the "
                   "primary's command line",
                   valid);
    }
    g_strfreev(primary.lines);
    g_strfreev(standby.lines);
    g_hash_table_destroy(primary.values);
    g_hash_table_destroy(standby.values);
    return match;
}

bool hello_decode(const uint8_t *bytes, size_t length, const char *ours,
                  Hello *hello, Error **errp)
{
    ByteReader reader = { .at = bytes, .left = length };
    const uint8_t *session = bytes_take(&reader, sizeof(QemuUUID));
    uint32_t timeout_ms = bytes_get(&reader, 4);
    uint32_t flags = bytes_get(&reader, 4);
    const uint8_t *arbiter = flags & HELLO_HAS_ARBITER
                                 ? bytes_take(&reader, sizeof(QemuUUID))
                                 : NULL;
    g_autofree char *theirs = NULL;

    if (reader.overrun || timeout_ms < HELLO_MIN_TIMEOUT_MS ||
        timeout_ms > HELLO_MAX_TIMEOUT_MS || flags & ~HELLO_FLAGS) {
        error_setg(errp, "the peer sent an invalid first frame");
        return false;
    }
    *hello = (Hello){
        .terms.on_loss = flags & HELLO_WAITS ? SPECULATION_ON_LOSS_WAIT
                                             : SPECULATION_ON_LOSS_CONTINUE,
        .terms.confirm_restart = flags & HELLO_CONFIRMS_RESTART,
        .timeout_ms = timeout_ms,
    };
    memcpy(&hello->terms.session, session, sizeof(QemuUUID));
    if (arbiter) {
        memcpy(&hello->terms.arbiter, arbiter, sizeof(QemuUUID));
    }
    theirs = g_strndup((const char *)reader.at, reader.left);
    return descriptions_match(theirs, ours, errp);
}
