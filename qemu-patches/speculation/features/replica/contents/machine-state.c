/* SPDX-License-Identifier: GPL-2.0-or-later */
/* All of the VM but RAM and disks, as bytes for a standby. */
#include "qemu/osdep.h"
#include "exec/memory.h"
#include "exec/ramblock.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "speculation/base/config.h"
#include "speculation/core/bytes.h"
#include "speculation/core/ram/page-pool.h"
#include "speculation/features/replica/contents/addresses.h"
#include "speculation/features/replica/contents/machine-state.h"
#include "speculation/features/verify/verify.h"
#include "speculation/state/devices/internal.h"
#include "speculation/state/x86/catch-up.h"
#include "speculation/state/x86/x86.h"

/*
 * Sections begin at multiples of this, so one that grows a little rarely moves
 * the others, which would spoil their deltas.
 */
#define SLOT_BYTES 512

/* These follow the sections.  The first release sends only the first two. */
#define VERIFIED_TAG UINT64_C(0x6465696669726576) /* "verified" */
#define AGE_TAG UINT64_C(0x3a736e2d2d656761)      /* "age--ns:" */
#define JUMP_TAG UINT64_C(0x3a736e2d706d756a)     /* "jump-ns:" */
#define SENDERS_TAG UINT64_C(0x3a737265646e6573)  /* "senders:" */
#define MAX_AGE_NS (366 * 24 * 3600 * NANOSECONDS_PER_SECOND)

/* What follows the sections, besides the devices' age. */
typedef struct Tail {
    bool verified;
    ByteReader senders; /* empty if there are none */
} Tail;

static void state_pad(GByteArray *state, size_t multiple)
{
    guint used = state->len;

    g_byte_array_set_size(state, QEMU_ALIGN_UP(used, multiple));
    memset(state->data + used, 0, state->len - used);
}

static void state_put_name(GByteArray *state, const char *name)
{
    bytes_append(state, strlen(name), 1);
    g_byte_array_append(state, (const uint8_t *)name, strlen(name));
}

static char *state_get_name(ByteReader *reader)
{
    size_t length = bytes_get(reader, 1);
    const uint8_t *name = bytes_take(reader, length);

    return g_strndup(name ? (const char *)name : "", length);
}

GByteArray *machine_state_encode(const Checkpoint *checkpoint)
{
    SpecDevices *saved = checkpoint->devices;
    GByteArray *state = g_byte_array_sized_new(64 * 1024);

    bytes_append(state, saved->guest_clock_ns, 8);
    bytes_append(state, saved->guest_ticks, 8);
    bytes_append(state, saved->pending_reset, 1);
    bytes_append(state, checkpoint->run_state.guest_end, 1);

    bytes_append(state, saved->block_sizes->len, 4);
    for (guint i = 0; i < saved->block_sizes->len; i++) {
        BlockSize *block = &g_array_index(saved->block_sizes, BlockSize, i);

        state_put_name(state, block->block->idstr);
        bytes_append(state, block->size, 8);
    }

    bytes_append(state, saved->sections->len, 4);
    for (guint i = 0; i < saved->sections->len; i++) {
        Section *section = devices_section(saved, i);

        state_pad(state, SLOT_BYTES);
        state_put_name(state, section->name);
        bytes_append(state, section->instance, 4);
        bytes_append(state, section->end - section->start, 4);
        g_byte_array_append(state, saved->bytes + section->start,
                            section->end - section->start);
    }
    bytes_append(state, spec_verify_is_on() ? VERIFIED_TAG : 0, 8);
    /* A checkpoint is sent only when it becomes the oldest. */
    bytes_append(state, AGE_TAG, 8);
    bytes_append(state,
                 qemu_clock_get_ns(QEMU_CLOCK_VIRTUAL) - saved->guest_clock_ns,
                 8);
    bytes_append(state, JUMP_TAG, 8);
    bytes_append(state, spec_jump_limit_ns(saved->guest_clock_ns), 8);
    bytes_append(state, SENDERS_TAG, 8);
    addresses_encode(state);
    state_pad(state, POOL_PAGE_SIZE);
    return state;
}

static bool state_resize_blocks(ByteReader *reader, Error **errp)
{
    for (uint32_t left = bytes_get(reader, 4); left; left--) {
        g_autofree char *name = state_get_name(reader);
        RAMBlock *block = qemu_ram_block_by_name(name);
        uint64_t size = bytes_get(reader, 8);

        if (!block || !(block->flags & RAM_RESIZEABLE) ||
            size > block->max_length) {
            error_setg(errp, "RAM block '%s' cannot have that size", name);
            return false;
        }
        memory_region_ram_resize(block->mr, size, &error_abort);
    }
    return true;
}

static void state_skip_to_slot(ByteReader *reader, const uint8_t *state)
{
    bytes_take(reader, -(size_t)(reader->at - state) % SLOT_BYTES);
}

/* Points the sections of @ours at their bytes in @state. */
static bool state_find_sections(ByteReader *reader, const uint8_t *state,
                                SpecDevices *ours, Error **errp)
{
    bool valid = bytes_get(reader, 4) == ours->sections->len;

    for (guint left = ours->sections->len; left && valid; left--) {
        g_autofree char *name = NULL;
        uint32_t instance, length;

        state_skip_to_slot(reader, state);
        name = state_get_name(reader);
        instance = bytes_get(reader, 4);
        length = bytes_get(reader, 4);
        bytes_take(reader, length);

        valid = false;
        for (guint i = 0; i < ours->sections->len && !reader->overrun; i++) {
            Section *section = devices_section(ours, i);

            if (!section->load && section->instance == instance &&
                g_str_equal(section->name, name)) {
                section->end = reader->at - state;
                section->start = section->end - length;
                section->load = valid = true;
                break;
            }
        }
    }
    if (!valid) {
        error_setg(errp, "its list of devices is invalid");
    }
    return valid;
}

static bool state_get_tail(ByteReader *reader, SpecDevices *devices, Tail *tail,
                           Error **errp)
{
    uint64_t age_ns;

    *tail = (Tail){ .verified = bytes_get(reader, 8) == VERIFIED_TAG };
    if (bytes_get(reader, 8) != AGE_TAG) {
        error_setg(errp, "its end is invalid");
        return false;
    }
    age_ns = bytes_get(reader, 8);
    devices->age_ns = age_ns <= MAX_AGE_NS ? age_ns : 0;
    devices->jump_limit_ns =
        bytes_get(reader, 8) == JUMP_TAG ? bytes_get(reader, 8) : INT64_MAX;
    if (bytes_get(reader, 8) == SENDERS_TAG) {
        tail->senders = *reader;
    }
    return true;
}

/* Resizes the RAM blocks, and changes nothing else of the VM. */
static Checkpoint *state_decode(const uint8_t *state, Tail *tail, Error **errp)
{
    ByteReader reader = { .at = state, .left = MACHINE_STATE_MAX_BYTES };
    int64_t clock_ns = bytes_get(&reader, 8);
    int64_t ticks = bytes_get(&reader, 8);
    ShutdownCause pending_reset = bytes_get(&reader, 1);
    ShutdownCause guest_end = bytes_get(&reader, 1);
    SpecDevices *devices;

    if (pending_reset >= SHUTDOWN_CAUSE__MAX ||
        guest_end >= SHUTDOWN_CAUSE__MAX || clock_ns < 0 ||
        clock_ns > INT64_MAX / 2 || ticks > INT64_MAX / 2) {
        error_setg(errp, "its head is invalid");
        return NULL;
    }
    if (!state_resize_blocks(&reader, errp)) {
        return NULL;
    }
    devices = devices_new_foreign();
    if (!state_find_sections(&reader, state, devices, errp) ||
        !state_get_tail(&reader, devices, tail, errp)) {
        spec_devices_free(devices);
        return NULL;
    }
    devices->bytes = g_memdup2(state, reader.at - state);
    devices->guest_clock_ns = clock_ns;
    devices->guest_ticks = ticks;
    devices->pending_reset = guest_end ? SHUTDOWN_CAUSE_NONE : pending_reset;
    return checkpoint_new(devices, (SpecRunState){ guest_end });
}

bool machine_state_try(const uint8_t *state, Error **errp)
{
    Tail tail;
    g_autoptr(Checkpoint) checkpoint = state_decode(state, &tail, errp);

    return checkpoint &&
           (!spec_config->rollback || checkpoint_try_load(checkpoint, errp));
}

bool machine_state_take_over(const uint8_t *state, int64_t elapsed_ns,
                             Error **errp)
{
    Tail tail;
    Checkpoint *checkpoint = state_decode(state, &tail, errp);
    CheckpointLoad load = {};

    if (!checkpoint) {
        return false;
    }
    elapsed_ns += checkpoint->devices->age_ns;
    checkpoint->devices->age_ns = elapsed_ns;
    if (!checkpoint_load(checkpoint, &load, errp)) {
        return false;
    }
    addresses_decode(&tail.senders);
    if (tail.verified) {
        spec_verify_inherit();
    }
    if (spec_verify_prepare_run(&error_warn)) {
        vm_start();
    } else {
        runstate_set(RUN_STATE_PAUSED);
    }
    spec_x86_advance_clock(elapsed_ns);
    checkpoint_finish_load(&load);
    return true;
}
