/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A checkpoint's devices as bytes.  docs/replication.md has the format. */
#include "qemu/osdep.h"
#include "exec/memory.h"
#include "exec/ramblock.h"
#include "qapi/error.h"
#include "speculation/state/devices/internal.h"
#include "speculation/timeline/encoding.h"

/*
 * Sections begin at multiples of this, so one that grows a little rarely moves
 * the others, which would spoil their deltas.
 */
#define SLOT_BYTES 512

void encoding_pad(GByteArray *state, size_t multiple)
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

GByteArray *checkpoint_encode(const Checkpoint *checkpoint)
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

        encoding_pad(state, SLOT_BYTES);
        state_put_name(state, section->name);
        bytes_append(state, section->instance, 4);
        bytes_append(state, section->end - section->start, 4);
        g_byte_array_append(state, saved->bytes + section->start,
                            section->end - section->start);
    }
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

Checkpoint *checkpoint_decode(ByteReader *reader, Error **errp)
{
    const uint8_t *state = reader->at;
    int64_t clock_ns = bytes_get(reader, 8);
    int64_t ticks = bytes_get(reader, 8);
    ShutdownCause pending_reset = bytes_get(reader, 1);
    ShutdownCause guest_end = bytes_get(reader, 1);
    SpecDevices *devices;

    if (pending_reset >= SHUTDOWN_CAUSE__MAX ||
        guest_end >= SHUTDOWN_CAUSE__MAX || clock_ns < 0 ||
        clock_ns > INT64_MAX / 2 || ticks > INT64_MAX / 2) {
        error_setg(errp, "its head is invalid");
        return NULL;
    }
    if (!state_resize_blocks(reader, errp)) {
        return NULL;
    }
    devices = devices_new_foreign();
    if (!state_find_sections(reader, state, devices, errp)) {
        spec_devices_free(devices);
        return NULL;
    }
    devices->bytes = g_memdup2(state, reader->at - state);
    devices->guest_clock_ns = clock_ns;
    devices->guest_ticks = ticks;
    devices->pending_reset = guest_end ? SHUTDOWN_CAUSE_NONE : pending_reset;
    return checkpoint_new(devices, (SpecRunState){ guest_end });
}
