/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * -object speculation: its properties, and the life cycle of the subsystem.
 *
 * QEMU creates the object before chardevs, disks, netdevs and RAM, wherever it
 * stands on the command line.  It only records its properties; hooks attach to
 * each of those as it comes.
 */
#include "qemu/osdep.h"
#include "hw/qdev-core.h"
#include "qapi/error.h"
#include "qapi/qapi-builtin-visit.h"
#include "qapi/qapi-visit-speculation-options.h"
#include "qemu/units.h"
#include "qom/object_interfaces.h"
#include "system/system.h"
#include "speculation/admit.h"
#include "speculation/base/clock.h"
#include "speculation/base/config.h"
#include "speculation/base/wait.h"
#include "speculation/channels/char.h"
#include "speculation/channels/events.h"
#include "speculation/channels/input.h"
#include "speculation/channels/net/packets.h"
#include "speculation/channels/viewer/viewer.h"
#include "speculation/disk-hooks.h"
#include "speculation/features/hints/hints.h"
#include "speculation/features/history/history.h"
#include "speculation/features/mounts/mounts.h"
#include "speculation/features/predict/predict.h"
#include "speculation/features/replica/replica.h"
#include "speculation/features/rules/policy.h"
#include "speculation/features/verify/verify.h"
#include "speculation/gate/output.h"
#include "speculation/hooks.h"
#include "speculation/state/devices/devices.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/identity/properties.h"
#include "speculation/state/ram/ram.h"
#include "speculation/state/tpm/tpm.h"
#include "speculation/timeline/explicit.h"

#define TYPE_SPECULATION "speculation"
OBJECT_DECLARE_SIMPLE_TYPE(SpeculationObject, SPECULATION)

/* One packet of the largest size must fit. */
#define MIN_LIMIT (64 * KiB)

struct SpeculationObject {
    Object parent;
    SpecConfig config;
};

bool speculation_prepare_migration(Error **errp)
{
    if (!spec_config) {
        return true;
    }
    if (spec_config->fork) {
        error_setg(errp, "Cannot migrate, save or load a fork, whose disks "
                         "end with its QEMU. Use 'specvm keep' and "
                         "'specvm export'");
        return false;
    }
    spec_predict_withdraw();
    if (!speculation_check_fixed("migrate, save or load the VM", errp) ||
        !spec_packets_can_migrate(errp) || !spec_ram()->settle(errp)) {
        return false;
    }
    return spec_disk_prepare_migration(errp) && spec_tpm_release(errp);
}

void speculation_prepare_host_request(void)
{
    if (spec_config) {
        spec_predict_withdraw();
    }
}

void speculation_shutdown(void)
{
    if (spec_config) {
        spec_is_exiting = true;
        spec_replica_shutdown();
        spec_history_stop();
        spec_tpm_shutdown();
        spec_disk_shutdown();
        spec_history_shutdown();
        spec_output_shutdown();
    }
}

void speculation_disks_closed(void)
{
    spec_replica_disks_closed();
}

static void spec_object_machine_done(Notifier *notifier, void *data)
{
    spec_admit_machine(&error_fatal);
    spec_channels_check_allowed(&error_fatal);
    spec_hints_check_config(&error_fatal);
    spec_replica_read_pair_file(&error_fatal);
}

static bool spec_object_check_config(const SpecConfig *config, Error **errp)
{
    if (spec_config) {
        error_setg(errp, "A VM has only one speculation object. Remove one");
    } else if (phase_check(PHASE_ACCEL_CREATED)) {
        error_setg(errp, "The speculation object must exist before the VM's "
                         "RAM and devices. Give it on the command line");
    } else if (config->journal && !*config->journal) {
        error_setg(errp, "speculation: journal= is empty. Give a path, or "
                         "leave it out for a file beside the first image");
    } else if (config->held_limit < MIN_LIMIT) {
        error_setg(errp, "speculation: held-limit must be at least 64K");
    } else if (config->layer_limit && config->layer_limit < MIN_LIMIT) {
        error_setg(errp, "speculation: layer-limit must be at least 64K");
    } else if (config->history_limit && config->history_limit < MiB) {
        error_setg(errp, "speculation: history-limit must be at least 1M");
    } else if ((config->mem_merge || config->fork) &&
               (config->ram_backend == SPECULATION_RAM_BACKEND_MODULE ||
                (config->fork && !config->rollback))) {
        error_setg(errp, "speculation: %s=on needs ram-backend=portable%s",
                   config->fork ? "fork" : "mem-merge",
                   config->fork ? " and rollback=on" : "");
    } else {
        return true;
    }
    return false;
}

static void spec_object_complete(UserCreatable *uc, Error **errp)
{
    static Notifier machine_done = { .notify = spec_object_machine_done };
    SpecConfig *config = &SPECULATION(uc)->config;

    if (!spec_object_check_config(config, errp)) {
        return;
    }
    spec_config = config;
    if (!spec_admit_command_line(errp)) {
        spec_config = NULL;
        return;
    }
    /* The hooks use the properties until QEMU is gone. */
    object_ref(uc);

    spec_clock_init();
    spec_wait_init();
    spec_policy_init();
    spec_output_init();
    spec_channels_init();
    spec_packets_init();
    spec_events_init();
    spec_char_init();
    spec_input_init();
    spec_indicators_init();
    spec_devices_init();
    properties_init();
    spec_explicit_init();
    spec_history_init();
    spec_hints_init();
    spec_mounts_init();
    spec_predict_init();
    spec_verify_init();
    spec_replica_init();
    /* Notifiers run newest first, and these need the journal. */
    qemu_add_machine_init_done_notifier(&machine_done);
    spec_tpm_init();
    spec_disk_init();
    spec_replica_init_ahead_of_disks();
}

static bool spec_object_can_be_deleted(UserCreatable *uc)
{
    return false;
}

/* A property's opaque is the offset of its member in SpecConfig. */
static void *spec_object_member(Object *obj, void *opaque)
{
    return (char *)&SPECULATION(obj)->config + (uintptr_t)opaque;
}

static bool spec_object_check_settable(Object *obj, const char *name,
                                       Error **errp)
{
    if (spec_config == &SPECULATION(obj)->config) {
        error_setg(errp, "Property '%s' cannot change while the VM exists",
                   name);
        return false;
    }
    return true;
}

#define DEFINE_ACCESSORS(type)                                                 \
    static void spec_object_get_##type(                                        \
        Object *obj, Visitor *v, const char *name, void *opaque, Error **errp) \
    {                                                                          \
        visit_type_##type(v, name, spec_object_member(obj, opaque), errp);     \
    }                                                                          \
    static void spec_object_set_##type(                                        \
        Object *obj, Visitor *v, const char *name, void *opaque, Error **errp) \
    {                                                                          \
        if (spec_object_check_settable(obj, name, errp)) {                     \
            visit_type_##type(v, name, spec_object_member(obj, opaque), errp); \
        }                                                                      \
    }

DEFINE_ACCESSORS(bool)
DEFINE_ACCESSORS(size)
DEFINE_ACCESSORS(str)
DEFINE_ACCESSORS(strList)
DEFINE_ACCESSORS(uint16List)
DEFINE_ACCESSORS(SpeculationRamBackend)

#define ADD_PROPERTY(name, type, member, description)                      \
    do {                                                                   \
        object_class_property_add(oc, name, #type, spec_object_get_##type, \
                                  spec_object_set_##type, NULL,            \
                                  (void *)offsetof(SpecConfig, member));   \
        object_class_property_set_description(oc, name, description);      \
    } while (0)

static void spec_object_class_init(ObjectClass *oc, void *data)
{
    UserCreatableClass *ucc = USER_CREATABLE_CLASS(oc);

    ucc->complete = spec_object_complete;
    ucc->can_be_deleted = spec_object_can_be_deleted;

    ADD_PROPERTY("journal", str, journal, "Path of the disks' journal");
    ADD_PROPERTY("journal-size", size, journal_size, "Size of a new journal");
    ADD_PROPERTY("xsync", bool, xsync, "Complete guest flushes at once");
    ADD_PROPERTY("rollback", bool, rollback, "Allow explicit speculations");
    ADD_PROPERTY("allow", strList, allow,
                 "Chardev or netdev that explicit speculations do not hold");
    ADD_PROPERTY("early-explicit", uint16List, early_explicit,
                 "Guest TCP port that may run ahead of explicit speculations");
    ADD_PROPERTY("early-replica", uint16List, early_replica,
                 "Guest TCP port that may run ahead of the standby");
    ADD_PROPERTY("held-limit", size, held_limit,
                 "Held output at which the VM waits");
    ADD_PROPERTY("layer-limit", size, layer_limit,
                 "RAM copied for nested speculations at which the VM waits");
    ADD_PROPERTY("ram-backend", SpeculationRamBackend, ram_backend,
                 "What keeps the old contents of RAM: portable or module");
    ADD_PROPERTY("history-limit", size, history_limit,
                 "Room that the restore points may take");
    ADD_PROPERTY("mem-merge", bool, mem_merge,
                 "Keep RAM in a form whose pages KSM can merge");
    ADD_PROPERTY("fork", bool, fork, "Wait for speculation-become");
    ADD_PROPERTY("isolate", bool, isolate, "Connect the NICs to nothing");
    ADD_PROPERTY("x-eager-commit", bool, eager_commit,
                 "Sync the journal after every guest flush");
}

static void spec_object_instance_init(Object *obj)
{
    SPECULATION(obj)->config = (SpecConfig){
        .journal_size = SPEC_DEFAULT_SIZE,
        .rollback = true,
        .held_limit = 64 * MiB,
    };
}

static void spec_object_instance_finalize(Object *obj)
{
    g_free(SPECULATION(obj)->config.journal);
    qapi_free_strList(SPECULATION(obj)->config.allow);
    qapi_free_uint16List(SPECULATION(obj)->config.early_explicit);
    qapi_free_uint16List(SPECULATION(obj)->config.early_replica);
}

static const TypeInfo spec_object_types[] = { {
    .name = TYPE_SPECULATION,
    .parent = TYPE_OBJECT,
    .instance_size = sizeof(SpeculationObject),
    .instance_init = spec_object_instance_init,
    .instance_finalize = spec_object_instance_finalize,
    .class_init = spec_object_class_init,
    .interfaces = (InterfaceInfo[]){ { TYPE_USER_CREATABLE }, {} },
} };

DEFINE_TYPES(spec_object_types)
