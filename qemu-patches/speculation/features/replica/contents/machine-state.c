/* SPDX-License-Identifier: GPL-2.0-or-later */
/* All of the VM but RAM and disks, as bytes for a standby. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "system/runstate.h"
#include "speculation/base/config.h"
#include "speculation/core/ram/page-pool.h"
#include "speculation/features/replica/contents/addresses.h"
#include "speculation/features/replica/contents/machine-state.h"
#include "speculation/features/replica/contents/media.h"
#include "speculation/features/verify/verify.h"
#include "speculation/state/devices/internal.h"
#include "speculation/state/x86/catch-up.h"
#include "speculation/timeline/encoding.h"

/* These follow the sections.  The first release sends only the first two. */
#define VERIFIED_TAG UINT64_C(0x6465696669726576) /* "verified" */
#define AGE_TAG UINT64_C(0x3a736e2d2d656761)      /* "age--ns:" */
#define JUMP_TAG UINT64_C(0x3a736e2d706d756a)     /* "jump-ns:" */
#define SENDERS_TAG UINT64_C(0x3a737265646e6573)  /* "senders:" */
#define MEDIA_TAG UINT64_C(0x3a2d2d616964656d)    /* "media--:" */
#define MAX_AGE_NS (366 * 24 * 3600 * NANOSECONDS_PER_SECOND)

/* What follows the sections, besides the devices' age. */
typedef struct Tail {
    bool verified;
    ByteReader senders; /* and the media after them; empty if there are none */
} Tail;

GByteArray *machine_state_encode(const Checkpoint *checkpoint)
{
    SpecDevices *saved = checkpoint->devices;
    GByteArray *state = checkpoint_encode(checkpoint);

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
    bytes_append(state, MEDIA_TAG, 8);
    media_encode(state);
    encoding_pad(state, POOL_PAGE_SIZE);
    return state;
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
    Checkpoint *checkpoint = checkpoint_decode(&reader, errp);

    if (checkpoint &&
        !state_get_tail(&reader, checkpoint->devices, tail, errp)) {
        g_clear_pointer(&checkpoint, checkpoint_unref);
    }
    return checkpoint;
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
    checkpoint->devices->age_ns += elapsed_ns;
    if (!checkpoint_load(checkpoint, &load, errp)) {
        return false;
    }
    addresses_decode(&tail.senders);
    if (bytes_get(&tail.senders, 8) == MEDIA_TAG) {
        media_eject_others(&tail.senders);
    }
    if (tail.verified) {
        spec_verify_inherit();
    }
    if (spec_verify_prepare_run(&error_warn)) {
        vm_start();
    } else {
        runstate_set(RUN_STATE_PAUSED);
    }
    checkpoint_finish_load(&load);
    return true;
}
