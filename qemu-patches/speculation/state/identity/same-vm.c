/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * All that a guest must find the same after a takeover, a fork or a rewind.
 *
 * A standby describes itself as it would be after taking over what it can from
 * the primary.  Only if that matches does it change anything.
 */
#include "qemu/osdep.h"
#include "block/block_int.h"
#include "exec/ramblock.h"
#include "hw/block/flash.h"
#include "hw/boards.h"
#include "hw/virtio/virtio-net.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qemu/accel.h"
#include "qemu/units.h"
#include "system/block-backend.h"
#include "system/system.h"
#include "speculation/base/config.h"
#include "speculation/state/ram/blocks.h"
#include "speculation/state/identity/cpu-model.h"
#include "speculation/state/identity/properties.h"
#include "speculation/state/identity/same-vm.h"
#include "speculation/hooks.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/disk/stream.h"
#include "speculation/state/tpm/tpm.h"

#define TPM_SAMPLE "a sample of the TPM's state"

typedef struct Describer {
    Description *ours;
    const Description *primary; /* NULL on the primary */
    Successor successor;
    GHashTable *to_adopt; /* from a GuestProperty to the primary's value */
    GPtrArray *devices;
} Describer;

static void G_GNUC_PRINTF(3, 4)
    describe(Describer *describer, const char *what, const char *format, ...)
{
    va_list arguments;

    va_start(arguments, format);
    description_add(describer->ours, g_strdup(what),
                    g_strdup_vprintf(format, arguments));
    va_end(arguments);
}

static void describe_machine(Describer *describer)
{
    describe(describer, "the QEMU series", "%d.%d", QEMU_VERSION_MAJOR,
             QEMU_VERSION_MINOR);
    describe(describer, "the machine type", "%s",
             MACHINE_GET_CLASS(current_machine)->name);
    describe(describer, "the accelerator", "%s", current_accel_name());
    describe(describer, "the number of CPUs", "%u", current_machine->smp.cpus);
    describe(describer, "the CPU model", "%s", current_machine->cpu_type);
    describe(describer, "the size of RAM", "%" PRIu64 " KiB",
             (uint64_t)current_machine->ram_size >> 10);
}

/* The description whose CPUs this VM would take over, or NULL. */
static const Description *cpus_to_adopt(const Describer *describer)
{
    return describer->successor == SUCCESSOR_ITSELF ? NULL : describer->primary;
}

/* The second part has them too, but without names. */
static void describe_cpu_features(Describer *describer)
{
    const Description *primary = cpus_to_adopt(describer);
    bool hides_others = primary && description_has_second_part(primary);
    ObjectPropertyIterator iter;
    ObjectProperty *property;

    object_property_iter_init(&iter, OBJECT(first_cpu));
    while ((property = object_property_iter_next(&iter))) {
        g_autofree char *what =
            g_strdup_printf("CPU feature '%s'", property->name);

        if (property->get && g_str_equal(property->type, "bool") &&
            object_property_get_bool(OBJECT(first_cpu), property->name, NULL) &&
            (!hides_others || description_get(primary, what))) {
            describe(describer, what, "present");
        }
    }
}

static void describe_disks(Describer *describer)
{
    describe(describer, "the number of writable disks", "%u",
             spec_disk_stream_count());
    for (uint32_t disk = 0; disk < spec_disk_stream_count(); disk++) {
        g_autofree char *what = g_strdup_printf("disk %u", disk);
        g_autofree char *name = spec_disk_stream_name(disk);

        describe(describer, what, "%s with %" PRIu64 " bytes", name,
                 spec_disk_stream_size(disk));
    }
}

static char *device_name(DeviceState *dev)
{
    g_autofree char *place = qdev_get_dev_path(dev);

    return g_strdup_printf("device %s%s%s", object_get_typename(OBJECT(dev)),
                           place ? " at " : "", place ?: "");
}

static void describe_property(Describer *describer, GuestProperty *property,
                              const char *device)
{
    g_autofree char *key = description_next_key(
        describer->ours,
        g_strdup_printf("'%s' of %s", property->property->name, device));
    const char *theirs =
        describer->primary ? description_get(describer->primary, key) : NULL;
    bool adopts = theirs && !g_str_equal(theirs, property->value) &&
                  property_can_adopt(property, theirs);

    if (adopts) {
        g_hash_table_insert(describer->to_adopt, property, (void *)theirs);
    }
    describe(describer, key, "%s", adopts ? theirs : property->value);
}

static void describe_virtio_features(Describer *describer, Object *obj,
                                     const char *device)
{
    g_autofree char *what = g_strdup_printf("the feature set of %s", device);

    /* A backend that goes nowhere can do whatever the parent's could. */
    if (describer->successor == SUCCESSOR_FORK && describer->primary &&
        spec_config->isolate && object_dynamic_cast(obj, TYPE_VIRTIO_NET)) {
        VIRTIO_DEVICE(obj)->host_features &=
            description_get_number(describer->primary, what);
    }
    if (object_dynamic_cast(obj, TYPE_VIRTIO_DEVICE)) {
        describe(describer, what, "%#" PRIx64,
                 VIRTIO_DEVICE(obj)->host_features);
    }
}

/* Peers reach the guest through it, and virtio-net's state has its queues. */
static void describe_backend(Describer *describer, Object *obj,
                             const char *device)
{
    g_autofree char *what = g_strdup_printf("the netdev of %s", device);
    g_autofree char *netdev = object_property_get_str(obj, "netdev", NULL);

    if (netdev && *netdev && object_dynamic_cast(obj, TYPE_VIRTIO_NET)) {
        describe(describer, what, "one with queues=%d,vnet_hdr=%s",
                 VIRTIO_NET(obj)->max_queue_pairs,
                 VIRTIO_NET(obj)->has_vnet_hdr ? "on" : "off");
    } else if (netdev && *netdev) {
        describe(describer, what, "present");
    }
}

/* An ISO 9660 volume and most file systems have their identity up here. */
#define MEDIUM_HEAD_BYTES (256 * KiB)

char *same_vm_describe_medium(BlockBackend *blk)
{
    /* Not through @blk, whose tray may be open. */
    BdrvChild *root = (BdrvChild *)blk_root(blk);
    g_autofree uint8_t *head = NULL;
    g_autofree char *sum = NULL;
    int64_t size, length;

    if (!root || blk_supports_write_perm(blk)) {
        return NULL;
    }
    size = bdrv_getlength(root->bs);
    length = MIN(MAX(size, 0), MEDIUM_HEAD_BYTES);
    head = g_malloc(length);
    if (size < 0 || bdrv_pread(root, 0, length, head, 0) < 0) {
        return g_strdup("unreadable");
    }
    sum = g_compute_checksum_for_data(G_CHECKSUM_SHA256, head, length);
    return g_strdup_printf("%" PRId64 " bytes (sum %.16s)", size, sum);
}

/* Nothing copies a medium that is read-only, but for flash, which is RAM. */
static void describe_medium(Describer *describer, DeviceState *dev,
                            const char *device)
{
    BlockBackend *blk = blk_by_dev(dev);
    g_autofree char *what = g_strdup_printf("the medium in %s", device);
    g_autofree char *medium = NULL;

    if (blk && !object_dynamic_cast(OBJECT(dev), TYPE_PFLASH_CFI01) &&
        (medium = same_vm_describe_medium(blk))) {
        describe(describer, what, "%s", medium);
    }
}

static void describe_details(Describer *describer, bool second_part)
{
    for (guint i = 0; i < describer->devices->len; i++) {
        DeviceState *dev = describer->devices->pdata[i];
        g_autofree char *name = device_name(dev);
        GPtrArray *properties = properties_of(dev);

        for (guint j = 0; properties && j < properties->len; j++) {
            GuestProperty *property = properties->pdata[j];

            if (property->in_second_part == second_part) {
                describe_property(describer, property, name);
            }
        }
        if (second_part) {
            describe_backend(describer, OBJECT(dev), name);
            describe_medium(describer, dev, name);
        } else {
            describe_virtio_features(describer, OBJECT(dev), name);
        }
    }
}

static void describe_section(const char *name, uint32_t instance,
                             const VMStateDescription *vmsd, void *opaque,
                             void *describer)
{
    g_autofree char *what = g_strdup_printf("state '%s' %u", name, instance);

    describe(describer, what, "version %d", vmsd->version_id);
}

static void describe_first_part(Describer *describer)
{
    g_autoptr(GPtrArray) rams = spec_ram_list();

    describe_machine(describer);
    describe_cpu_features(describer);
    describe_disks(describer);
    /* All the devices first: a missing one explains more than its details. */
    for (guint i = 0; i < describer->devices->len; i++) {
        g_autofree char *name = device_name(describer->devices->pdata[i]);

        describe(describer, name, "present");
    }
    describe_details(describer, false);
    for (guint i = 0; i < rams->len; i++) {
        SpecRam *ram = rams->pdata[i];
        g_autofree char *what =
            g_strdup_printf("RAM block '%s'", ram->block->idstr);

        describe(describer, what, "%zu pages", ram->pages);
    }
    qemu_savevm_foreach_vmsd(describe_section, describer);
}

/* An epoch can be as large as the primary's journal; see DISK_SLACK. */
static void describe_journal(Describer *describer)
{
    static const char what[] = "the journal's size in GiB";
    g_autoptr(SpeculationJournalInfo) journal = spec_disk_query();
    uint64_t ours = journal ? DIV_ROUND_UP(journal->size, GiB) : 0;
    uint64_t theirs = describer->primary
                          ? description_get_number(describer->primary, what)
                          : ours;

    describe(describer, what, "%" PRIu64, MIN(ours, theirs));
}

/* The sample is no fact to compare: same_vm_become() tries it. */
static void describe_tpm(Describer *describer)
{
    const Description *primary = describer->primary;
    g_autofree char *sample = NULL;

    if (!spec_tpm_version()) {
        return;
    }
    describe(describer, "the TPM's version", "%s", spec_tpm_version());
    if (describer->successor == SUCCESSOR_STANDBY) {
        sample = primary ? g_strdup(description_get(primary, TPM_SAMPLE))
                         : spec_tpm_sample();
    }
    if (sample) {
        describe(describer, TPM_SAMPLE, "%s", sample);
    }
}

static void describe_second_part(Describer *describer)
{
    const CpuTopology *smp = &current_machine->smp;
    g_autofree char *uuid = qemu_uuid_unparse_strdup(&qemu_uuid);

    /* A release without the second part could not load our device state. */
    describe(describer, "specvm's device state",
             "version 2 (upgrade the standby's specvm)");
    description_begin_second_part(describer->ours);
    if (describer->successor == SUCCESSOR_STANDBY) {
        describe(describer, "the machine's UUID", "%s", uuid);
    }
    describe(describer, "the CPUs' topology",
             "maxcpus=%u,sockets=%u,dies=%u,modules=%u,cores=%u,threads=%u",
             smp->max_cpus, smp->sockets, smp->dies, smp->modules, smp->cores,
             smp->threads);
    cpu_model_describe(describer->ours, cpus_to_adopt(describer));
    if (describer->successor == SUCCESSOR_STANDBY) {
        describe_journal(describer);
    }
    describe_details(describer, true);
    describe_tpm(describer);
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

static Description *describe_vm(const Description *primary, Successor successor,
                                GHashTable *to_adopt)
{
    g_autoptr(GPtrArray) devices = g_ptr_array_new();
    Describer describer = { description_new(), primary, successor, to_adopt,
                            devices };

    object_child_foreach_recursive(OBJECT(current_machine), find_device,
                                   devices);
    g_ptr_array_sort(devices, compare_paths);
    describe_first_part(&describer);
    if (!primary || description_has_second_part(primary)) {
        describe_second_part(&describer);
    }
    return describer.ours;
}

Description *same_vm_describe(Successor successor)
{
    return describe_vm(NULL, successor, NULL);
}

static bool same_vm_match(const Description *primary, Successor successor,
                          GHashTable *to_adopt, Error **errp)
{
    static const struct {
        const char *there, *here, *problem, *fix;
    } words[] = {
        [SUCCESSOR_STANDBY] = { "on the primary", "on the standby",
                                "the two VMs differ",
                                "Start the standby with the primary's command "
                                "line" },
        [SUCCESSOR_FORK] = { "in the parent", "in the fork",
                             "the fork differs from its parent",
                             "The parent must have started with the devices "
                             "that it had at that point" },
        [SUCCESSOR_ITSELF] = { "there", "now", "it does not fit the VM",
                               "Start the VM as it was then" },
    };
    g_autoptr(Description) ours = describe_vm(primary, successor, to_adopt);
    g_autoptr(Error) error = NULL;

    if (description_match(primary, words[successor].there, ours,
                          words[successor].here, &error)) {
        return true;
    }
    error_setg(errp, "%s: %s. %s", words[successor].problem,
               error_get_pretty(error), words[successor].fix);
    return false;
}

bool same_vm_check(const Description *primary, Successor successor,
                   Error **errp)
{
    g_autoptr(GHashTable) to_adopt = g_hash_table_new(NULL, NULL);

    return same_vm_match(primary, successor, to_adopt, errp);
}

bool same_vm_become(const Description *primary, Successor successor,
                    Error **errp)
{
    g_autoptr(GHashTable) to_adopt = g_hash_table_new(NULL, NULL);
    bool cpu_changed = false;
    GuestProperty *property;
    GHashTableIter iter;
    void *theirs;

    if (!same_vm_match(primary, successor, to_adopt, errp)) {
        return false;
    }
    if (successor == SUCCESSOR_STANDBY &&
        !spec_tpm_check_sample(description_get(primary, TPM_SAMPLE), errp)) {
        error_prepend(errp, "on the standby, ");
        return false;
    }
    g_hash_table_iter_init(&iter, to_adopt);
    while (g_hash_table_iter_next(&iter, (void **)&property, &theirs)) {
        if (!property_adopt(property, theirs, errp)) {
            error_prepend(errp, "the peer sent an invalid '%s': ",
                          property->property->name);
            return false;
        }
        cpu_changed |= !!object_dynamic_cast(OBJECT(property->dev), TYPE_CPU);
    }
    if (successor != SUCCESSOR_ITSELF) {
        cpu_model_adopt(primary, cpu_changed);
    }
    return true;
}
