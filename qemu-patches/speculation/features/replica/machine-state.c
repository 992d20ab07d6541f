/* SPDX-License-Identifier: GPL-2.0-or-later */
/* All of the VM but RAM and disks, as bytes for a standby. */
#include "qemu/osdep.h"
#include "exec/memory.h"
#include "exec/ramblock.h"
#include "migration/vmstate.h"
#include "qapi/error.h"
#include "qemu/seqlock.h"
#include "qemu/timer.h"
#include "system/cpu-timers.h"
#include "system/cpu-timers-internal.h"
#include "system/cpus.h"
#include "system/runstate.h"
#include "speculation/base/config.h"
#include "speculation/core/bytes.h"
#include "speculation/core/ram/page-pool.h"
#include "speculation/features/replica/addresses.h"
#include "speculation/features/replica/machine-state.h"
#include "speculation/features/verify/verify.h"
#include "speculation/gate/output.h"
#include "speculation/state/devices/internal.h"
#include "speculation/state/devices/quirks.h"
#include "speculation/state/x86/catch-up.h"
#include "speculation/state/x86/x86.h"
#include "speculation/timeline/checkpoint.h"

/*
 * Sections begin at multiples of this, so one that grows a little rarely moves
 * the others, which would spoil their deltas.
 */
#define SLOT_BYTES 512

/* These follow the sections.  Older primaries put nothing there. */
#define VERIFIED_TAG UINT64_C(0x6465696669726576) /* "verified" */
#define AGE_TAG UINT64_C(0x3a736e2d2d656761)      /* "age--ns:" */
#define JUMP_TAG UINT64_C(0x3a736e2d706d756a)     /* "jump-ns:" */
#define SENDERS_TAG UINT64_C(0x3a737265646e6573)  /* "senders:" */
#define MAX_AGE_NS (366 * 24 * 3600 * NANOSECONDS_PER_SECOND)

typedef struct Head {
    GuestTime clocks;
    ShutdownCause pending_reset, guest_end;
} Head;

typedef struct Tail {
    bool verified;
    int64_t age_ns; /* a checkpoint is sent only when it becomes the oldest */
    int64_t jump_limit_ns;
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

GByteArray *machine_state_encode(SpecDevices *saved, ShutdownCause guest_end)
{
    GByteArray *state = g_byte_array_sized_new(64 * 1024);

    bytes_append(state, saved->guest_clock_ns, 8);
    bytes_append(state, saved->guest_ticks, 8);
    bytes_append(state, saved->pending_reset, 1);
    bytes_append(state, guest_end, 1);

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

/* Looks past the sections, which can be loaded only once the clocks are set. */
static Tail state_peek_tail(ByteReader reader, const uint8_t *state)
{
    Tail tail = { .jump_limit_ns = INT64_MAX };

    for (uint32_t left = bytes_get(&reader, 4); left && !reader.overrun;
         left--) {
        state_skip_to_slot(&reader, state);
        g_free(state_get_name(&reader));
        bytes_take(&reader, 4);
        bytes_take(&reader, bytes_get(&reader, 4));
    }
    tail.verified = bytes_get(&reader, 8) == VERIFIED_TAG;
    if (bytes_get(&reader, 8) == AGE_TAG) {
        uint64_t age_ns = bytes_get(&reader, 8);

        tail.age_ns = age_ns <= MAX_AGE_NS ? age_ns : 0;
    }
    if (bytes_get(&reader, 8) == JUMP_TAG) {
        tail.jump_limit_ns = bytes_get(&reader, 8);
    }
    if (bytes_get(&reader, 8) == SENDERS_TAG) {
        tail.senders = reader;
    }
    return tail;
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

static bool state_load_devices(ByteReader *reader, const uint8_t *state,
                               Error **errp)
{
    /* Saving is the way to learn our own sections, and their order. */
    SpecDevices *ours = spec_devices_save(errp);
    uint8_t *own_bytes;
    bool loaded;

    if (!ours) {
        return false;
    }
    own_bytes = ours->bytes;
    ours->bytes = (uint8_t *)state;
    cpu_synchronize_all_pre_loadvm();
    loaded = state_find_sections(reader, state, ours, errp) &&
             devices_load_sections(ours, errp);
    ours->bytes = own_bytes;
    spec_devices_free(ours);
    return loaded;
}

/* Both at one moment: this thread may lose its core between two readings. */
static void host_read_clocks(int64_t *ns, int64_t *ticks)
{
    int64_t least_gap_ns = INT64_MAX;

    for (int attempt = 0; attempt < 8; attempt++) {
        int64_t before_ns = get_clock();
        int64_t counter = cpu_get_host_ticks();
        int64_t gap_ns = get_clock() - before_ns;

        if (!attempt || gap_ns < least_gap_ns) {
            least_gap_ns = gap_ns;
            *ns = before_ns;
            *ticks = counter;
        }
    }
}

/* The host's counter of cycles, which TCG's TSC follows, has no known rate. */
static int64_t host_ticks_in(int64_t ns)
{
    int64_t start_ns, start_ticks, end_ns, end_ticks;

    host_read_clocks(&start_ns, &start_ticks);
    g_usleep(1000);
    host_read_clocks(&end_ns, &end_ticks);
    return (double)(end_ticks - start_ticks) / (end_ns - start_ns) * ns;
}

/* While the clocks are stopped, their offsets are their values. */
static void clocks_set(GuestTime clocks)
{
    timers_state.cpu_clock_offset = clocks.ns;
    timers_state.cpu_ticks_offset = timers_state.cpu_ticks_prev = clocks.ticks;
}

/* Leaves @reader at the sections. */
static bool state_begin(ByteReader *reader, Head *head, Error **errp)
{
    head->clocks.ns = bytes_get(reader, 8);
    head->clocks.ticks = bytes_get(reader, 8);
    head->pending_reset = bytes_get(reader, 1);
    head->guest_end = bytes_get(reader, 1);
    if (head->pending_reset >= SHUTDOWN_CAUSE__MAX ||
        head->guest_end >= SHUTDOWN_CAUSE__MAX || head->clocks.ns < 0 ||
        head->clocks.ns > INT64_MAX / 2 || head->clocks.ticks > INT64_MAX / 2) {
        error_setg(errp, "its head is invalid");
        return false;
    }
    return state_resize_blocks(reader, errp);
}

typedef struct Trial {
    const uint8_t *state;
    ByteReader reader;
} Trial;

static bool state_load_on_trial(void *opaque, Error **errp)
{
    Trial *trial = opaque;

    if (!state_load_devices(&trial->reader, trial->state, errp)) {
        return false;
    }
    /* QEMU exits if KVM refuses a register, which is better now than later. */
    cpu_synchronize_all_post_init();
    return true;
}

bool machine_state_try(const uint8_t *state, Error **errp)
{
    Trial trial = { state, { .at = state, .left = MACHINE_STATE_MAX_BYTES } };
    Head head;

    return state_begin(&trial.reader, &head, errp) &&
           (!spec_config->rollback ||
            checkpoint_try_load(state_load_on_trial, &trial, errp));
}

bool machine_state_run(const uint8_t *state, int64_t elapsed_ns, Error **errp)
{
    ByteReader reader = { .at = state, .left = MACHINE_STATE_MAX_BYTES };
    Head head;
    Tail tail;

    if (!state_begin(&reader, &head, errp)) {
        return false;
    }
    tail = state_peek_tail(reader, state);
    elapsed_ns += tail.age_ns;
    clocks_set((GuestTime){ head.clocks.ns + elapsed_ns,
                            head.clocks.ticks + host_ticks_in(elapsed_ns) });
    spec_catch_up(head.clocks, tail.jump_limit_ns);
    if (!state_load_devices(&reader, state, errp)) {
        return false;
    }
    spec_x86_loaded(elapsed_ns);
    cpu_synchronize_all_post_init();
    quirks_after_load();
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
    if (head.guest_end) {
        spec_events_end_guest(head.guest_end);
    } else if (head.pending_reset) {
        qemu_system_reset_request(head.pending_reset);
    }
    return true;
}
