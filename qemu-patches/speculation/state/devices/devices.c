/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The CPU and device half of checkpoints.
 *
 * loadvm resets the machine and loads every device, which takes many times
 * longer than the rest of a rollback.  Instead we save again, compare, and
 * load only the sections that differ or follow from RAM.  The machine is reset
 * after all if one of those is not exempt (resets.c), or has gained an optional
 * subsection, whose absence stands for the device's reset value.
 */
#include "qemu/osdep.h"
#include "exec/memory.h"
#include "exec/ramblock.h"
#include "io/channel-buffer.h"
#include "migration/qemu-file.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "system/block-backend.h"
#include "system/cpu-timers.h"
#include "system/cpus.h"
#include "system/runstate.h"
#include "speculation/hooks.h"
#include "speculation/state/devices/internal.h"
#include "speculation/state/devices/quirks.h"
#include "speculation/state/devices/resets.h"
#include "speculation/state/x86/catch-up.h"
#include "speculation/state/x86/clocks.h"
#include "speculation/state/x86/vcpus.h"
#include "speculation/state/x86/x86.h"
#include "speculation/trace.h"

typedef struct Saver {
    SpecDevices *saved;
    uint64_t origin; /* of the file's count of bytes */
    Error *error;
} Saver;

/*
 * Time goes on through a rollback, and the run state is not the guest's.  A TPM
 * has another section for checkpoints.
 */
static const char *const unsaved_sections[] = {
    "globalstate", "replay", "timer", "tpm-emulator", NULL,
};

QEMUFile *speculation_state_file;

static QIOChannelBuffer *save_buffer;
static QEMUFile *save_file;
static GArray *noted_subsections;

void speculation_note_subsection(const VMStateDescription *vmsd, void *opaque)
{
    Subsection subsection = { vmsd, opaque };

    g_array_append_val(noted_subsections, subsection);
}

const Subsection *devices_last_subsection(void)
{
    guint count = noted_subsections->len;

    return count ? &g_array_index(noted_subsections, Subsection, count - 1)
                 : NULL;
}

static void devices_save_section(const char *name, uint32_t instance,
                                 const VMStateDescription *vmsd, void *opaque,
                                 void *data)
{
    Saver *saver = data;
    Section section = {
        .name = name,
        .instance = instance,
        .vmsd = vmsd,
        .opaque = opaque,
    };

    if (saver->error || g_strv_contains(unsaved_sections, vmsd->name)) {
        return;
    }
    section.start = qemu_file_transferred(save_file) - saver->origin;
    section.first_subsection = noted_subsections->len;
    if (vmsd->unmigratable) {
        error_setg(&saver->error, "'%s' cannot save its state", vmsd->name);
    } else if (vmstate_section_needed(vmsd, opaque)) {
        if (vmstate_save_state_with_err(save_file, vmsd, opaque, NULL,
                                        &saver->error) &&
            !saver->error) {
            error_setg(&saver->error, "'%s' failed to save", vmsd->name);
        }
        qemu_put_byte(save_file, SECTION_END);
    }
    section.end = qemu_file_transferred(save_file) - saver->origin;
    section.subsections = noted_subsections->len - section.first_subsection;
    g_array_append_val(saver->saved->sections, section);
}

static int devices_save_block_size(RAMBlock *block, void *opaque)
{
    if (block->flags & RAM_RESIZEABLE) {
        BlockSize saved = { block, memory_region_size(block->mr) };

        g_array_append_val(opaque, saved);
    }
    return 0;
}

static SpecDevices *devices_new(void)
{
    SpecDevices *devices = g_new0(SpecDevices, 1);

    devices->sections = g_array_sized_new(false, false, sizeof(Section), 64);
    devices->subsections =
        g_array_sized_new(false, false, sizeof(Subsection), 64);
    devices->block_sizes = g_array_new(false, false, sizeof(BlockSize));
    return devices;
}

static void devices_list_section(const char *name, uint32_t instance,
                                 const VMStateDescription *vmsd, void *opaque,
                                 void *sections)
{
    Section section = { name, instance, vmsd, opaque };

    if (!g_strv_contains(unsaved_sections, vmsd->name)) {
        g_array_append_val(sections, section);
    }
}

SpecDevices *devices_new_foreign(void)
{
    SpecDevices *devices = devices_new();

    devices->is_foreign = true;
    qemu_savevm_foreach_vmsd(devices_list_section, devices->sections);
    return devices;
}

SpecDevices *spec_devices_save(Error **errp)
{
    SpecDevices *saved = devices_new();
    Saver saver = { .saved = saved,
                    .origin = qemu_file_transferred(save_file) };
    GuestTime time;

    qemu_ram_foreach_block(devices_save_block_size, saved->block_sizes);
    saved->pending_reset = qemu_reset_requested_get();

    quirks_before_save();
    spec_vcpus_read();
    time = spec_guest_time();
    saved->guest_clock_ns = time.ns;
    saved->guest_ticks = time.ticks;
    saved->real_us = g_get_real_time() - spec_catch_up_lag_ns() / SCALE_US;
    save_buffer->usage = save_buffer->offset = 0;
    noted_subsections = saved->subsections;
    speculation_state_file = save_file;
    qemu_savevm_foreach_vmsd(devices_save_section, &saver);
    speculation_state_file = NULL;
    qemu_fflush(save_file);
    saved->bytes = g_memdup2(save_buffer->data, save_buffer->usage);

    if (saver.error) {
        error_propagate_prepend(errp, saver.error,
                                "Cannot take a checkpoint: ");
        spec_devices_free(saved);
        return NULL;
    }
    return saved;
}

void spec_devices_free(SpecDevices *saved)
{
    if (saved) {
        g_array_free(saved->sections, true);
        g_array_free(saved->subsections, true);
        g_array_free(saved->block_sizes, true);
        g_free(saved->bytes);
        g_free(saved);
    }
}

static Subsection *section_subsections(SpecDevices *devices, Section *section)
{
    return &g_array_index(devices->subsections, Subsection,
                          section->first_subsection);
}

/* Both lists are in the order of saving. */
static bool section_has_grown(SpecDevices *saved, Section *then,
                              SpecDevices *current, Section *now)
{
    Subsection *old = section_subsections(saved, then);
    Subsection *new = section_subsections(current, now);
    guint found = 0;

    if (then->start == then->end) {
        return now->start != now->end;
    }
    for (guint i = 0; i < then->subsections && found < now->subsections; i++) {
        found += old[i].vmsd == new[found].vmsd &&
                 old[i].opaque == new[found].opaque;
    }
    return found < now->subsections;
}

/* A CPU has its TLB, and a virtio device what it last read of its rings. */
static bool section_follows_ram(const Section *section)
{
    return g_str_has_prefix(section->vmsd->name, "cpu") ||
           g_str_has_prefix(section->vmsd->name, "virtio");
}

/* A rollback leaves the clock as it is. */
static bool section_is_clock(const Section *section)
{
    return g_str_equal(section->vmsd->name, "kvmclock");
}

/* Marks the sections of @saved to load.  Returns NULL if it cannot tell. */
static SpecDevices *devices_mark_changed(SpecDevices *saved)
{
    SpecDevices *current = spec_devices_save(NULL);
    bool comparable = current && saved->sections->len == current->sections->len;

    for (guint i = 0; comparable && i < saved->sections->len; i++) {
        Section *then = devices_section(saved, i);
        Section *now = devices_section(current, i);
        size_t size = then->end - then->start;

        comparable = then->opaque == now->opaque;
        then->load =
            (section_follows_ram(then) || size != now->end - now->start ||
             memcmp(saved->bytes + then->start, current->bytes + now->start,
                    size)) &&
            !section_is_clock(then);
    }
    if (!comparable) {
        g_clear_pointer(&current, spec_devices_free);
    }
    return current;
}

/* Returns whether there were any devices of that @kind to reset. */
static bool devices_reset(SpecDevices *saved, SpecReset kind)
{
    bool any = false;

    for (guint i = 0; i < saved->sections->len; i++) {
        Section *section = devices_section(saved, i);

        if ((section->load || kind == SPEC_RESET_DEVICE_ALWAYS) &&
            spec_reset_for(section->vmsd) == kind) {
            spec_reset_device(section->opaque);
            any = true;
        }
    }
    return any;
}

/*
 * Resets single devices, and marks the sections to load.  Returns what calls
 * for a reset of the machine, or NULL.
 */
static const char *devices_prepare_each(SpecDevices *saved)
{
    const char *cause = NULL;
    SpecDevices *current;

    devices_reset(saved, SPEC_RESET_DEVICE_ALWAYS);
    current = devices_mark_changed(saved);

    /* A reset may change other devices too, through an interrupt line. */
    if (current && devices_reset(saved, SPEC_RESET_DEVICE)) {
        spec_devices_free(current);
        current = devices_mark_changed(saved);
    }
    if (!current) {
        return "the devices cannot be compared";
    }
    for (guint i = 0; !cause && i < saved->sections->len; i++) {
        Section *then = devices_section(saved, i);

        if (then->load && (spec_reset_for(then->vmsd) == SPEC_RESET_MACHINE ||
                           section_has_grown(saved, then, current,
                                             devices_section(current, i)))) {
            cause = then->name;
        }
    }
    spec_devices_free(current);
    return cause;
}

/* Also takes back a stop that a request of the discarded future asked for. */
static bool devices_had_io_error(void)
{
    RunState requested;

    if (!qemu_vmstop_requested(&requested)) {
        return runstate_check(RUN_STATE_IO_ERROR);
    }
    if (requested != RUN_STATE_IO_ERROR) {
        qemu_system_vmstop_request_prepare();
        qemu_system_vmstop_request(requested);
        return false;
    }
    for (BlockBackend *blk = NULL; (blk = blk_all_next(blk));) {
        blk_iostatus_reset(blk);
    }
    return true;
}

/* Returns what calls for a reset of the machine, or NULL. */
static const char *devices_prepare(SpecDevices *saved, bool must_reset)
{
    /* The devices have requests then that a load would add to. */
    if (devices_had_io_error()) {
        return "an I/O error";
    }
    if (must_reset) {
        return "another state is to come";
    }
    if (runstate_needs_reset()) {
        return "the run state";
    }
    if (spec_x86_has_run_vms()) {
        return "the guest's own VMs";
    }
    return devices_prepare_each(saved);
}

void spec_devices_reset_machine(const char *cause)
{
    trace_speculation_reset_machine(cause);
    qemu_system_reset(SHUTDOWN_CAUSE_SNAPSHOT_LOAD);
    cpu_synchronize_all_pre_loadvm();
}

bool spec_devices_prepare_load(SpecDevices *saved, bool must_reset)
{
    const char *reset_cause;

    spec_x86_before_reset();
    reset_cause = devices_prepare(saved, must_reset);
    if (reset_cause) {
        spec_devices_reset_machine(reset_cause);
    }
    for (guint i = 0; i < saved->sections->len; i++) {
        Section *section = devices_section(saved, i);

        if (reset_cause) {
            section->load = !section_is_clock(section);
        } else if (section->load) {
            trace_speculation_load_section(section->vmsd->name);
        }
    }
    for (guint i = 0; i < saved->block_sizes->len; i++) {
        BlockSize *then = &g_array_index(saved->block_sizes, BlockSize, i);

        memory_region_ram_resize(then->block->mr, then->size, &error_abort);
    }
    return reset_cause;
}

/* Loads the sections that are marked, in order. */
static bool devices_load_sections(SpecDevices *saved, Error **errp)
{
    bool loaded = true;
    g_autoptr(GByteArray) bytes = g_byte_array_new();
    QIOChannelBuffer *buffer = qio_channel_buffer_new(0);

    for (guint i = 0; i < saved->sections->len; i++) {
        Section *section = devices_section(saved, i);

        section->load &= section->start != section->end;
        if (section->load) {
            g_byte_array_append(bytes, saved->bytes + section->start,
                                section->end - section->start);
        }
    }
    buffer->data = g_byte_array_steal(bytes, &buffer->usage);
    buffer->capacity = buffer->usage;
    speculation_state_file = qemu_file_new_input(QIO_CHANNEL(buffer));
    object_unref(buffer);

    for (guint i = 0; i < saved->sections->len && loaded; i++) {
        Section *section = devices_section(saved, i);

        if (section->load &&
            (vmstate_load_state(speculation_state_file, section->vmsd,
                                section->opaque, section->vmsd->version_id) ||
             qemu_get_byte(speculation_state_file) != SECTION_END)) {
            error_setg(errp, "'%s' did not accept its state", section->name);
            loaded = false;
        }
    }
    qemu_fclose(g_steal_pointer(&speculation_state_file));
    return loaded;
}

bool spec_devices_try_load(SpecDevices *saved, Error **errp)
{
    cpu_synchronize_all_pre_loadvm();
    if (!devices_load_sections(saved, errp)) {
        return false;
    }
    /* QEMU exits if KVM refuses a register, which is better now than later. */
    cpu_synchronize_all_post_init();
    return true;
}

/* Moves the saved kvmclock on by its age, and returns it; or 0 without one. */
static uint64_t devices_age_kvmclock(SpecDevices *saved)
{
    for (guint i = 0; i < saved->sections->len; i++) {
        Section *section = devices_section(saved, i);
        uint8_t *clock = saved->bytes + section->start;

        if (section_is_clock(section) && section->end - section->start > 8) {
            stq_be_p(clock, ldq_be_p(clock) + saved->age_ns);
            return ldq_be_p(clock);
        }
    }
    return 0;
}

static bool devices_load_foreign(SpecDevices *saved, GuestTime seen,
                                 Error **errp)
{
    GuestTime before = { qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL),
                         cpu_get_ticks() };
    uint64_t kvmclock = devices_age_kvmclock(saved);

    spec_clocks_set(seen, saved->age_ns);
    spec_catch_up(seen, saved->jump_limit_ns);
    cpu_synchronize_all_pre_loadvm();
    if (!devices_load_sections(saved, errp)) {
        spec_clocks_set(before, 0);
        return false;
    }
    /* The device sets it when a VM starts. */
    if (kvmclock && runstate_is_running()) {
        spec_x86_set_clock(kvmclock);
    }
    return true;
}

bool spec_devices_load(SpecDevices *saved, Error **errp)
{
    GuestTime seen = { saved->guest_clock_ns, saved->guest_ticks };

    if (!saved->is_foreign) {
        spec_catch_up_after_rollback(seen);
    }
    if (saved->is_foreign ? !devices_load_foreign(saved, seen, errp)
                          : !devices_load_sections(saved, errp)) {
        return false;
    }
    spec_x86_loaded(qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) - seen.ns);
    cpu_synchronize_all_post_init();
    quirks_after_load();
    if (!saved->is_foreign || saved->is_repeat) {
        spec_x86_tell_stopped();
        quirks_renew_generation_ids();
    }
    if (qemu_reset_requested_get() != saved->pending_reset) {
        qemu_system_reset_request(saved->pending_reset);
    }
    return true;
}

void spec_devices_init(void)
{
    quirks_init();
    spec_catch_up_init();
    spec_clocks_init();
    save_buffer = qio_channel_buffer_new(0);
    save_file = qemu_file_new_output(QIO_CHANNEL(save_buffer));
}
