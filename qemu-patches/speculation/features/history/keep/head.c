/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Encodes and decodes heads.  docs/history-internals.md has the format. */
#include "qemu/osdep.h"
#include "hw/qdev-core.h"
#include "qapi/error.h"
#include "qemu/timer.h"
#include "speculation/base/blockers.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/keep/head.h"
#include "speculation/state/devices/internal.h"
#include "speculation/state/x86/catch-up.h"
#include "speculation/timeline/encoding.h"

#define MAX_AGE_US (100LL * 366 * 24 * 3600 * G_USEC_PER_SEC)

/* Each part begins a block, so that the description is stored only once. */
typedef struct Parts {
    int64_t time_us, jump_limit_ns;
    GBytes *description;
    ByteReader state;
} Parts;

/* To make it takes many times as long as a checkpoint. */
static GBytes *own_description;

static void head_forget_description(void)
{
    g_clear_pointer(&own_description, g_bytes_unref);
}

static void head_see_device(DeviceListener *listener, DeviceState *dev)
{
    head_forget_description();
}

/* Refuses nothing.  It hears of each command that may change a disk. */
static bool head_see_command(const char *what, Error **errp)
{
    head_forget_description();
    return true;
}

void head_init(void)
{
    static DeviceListener listener = {
        .realize = head_see_device,
        .unrealize = head_see_device,
    };

    device_listener_register(&listener);
    spec_blocker_add(SPEC_ACTION_INTERFERE, head_see_command);
}

GBytes *head_own_description(void)
{
    if (!own_description) {
        g_autoptr(Description) ours = same_vm_describe(SUCCESSOR_ITSELF);
        GByteArray *bytes = g_byte_array_new();

        description_encode(ours, bytes);
        own_description = g_byte_array_free_to_bytes(bytes);
    }
    return own_description;
}

int64_t head_time_us(const Checkpoint *checkpoint)
{
    return MIN(checkpoint->devices->real_us + spec_catch_up_lag_ns() / SCALE_US,
               g_get_real_time());
}

GBytes *head_encode(const Checkpoint *checkpoint)
{
    g_autoptr(GByteArray) state = checkpoint_encode(checkpoint);
    GByteArray *head = g_byte_array_new();
    size_t length;
    const void *description = g_bytes_get_data(head_own_description(), &length);

    bytes_append(head, 0, 8);
    bytes_append(head, length, 8);
    bytes_append(head, checkpoint->devices->real_us, 8);
    bytes_append(head, spec_jump_limit_ns(checkpoint->devices->guest_clock_ns),
                 8);
    encoding_pad(head, STORE_BLOCK);
    g_byte_array_append(head, description, length);
    encoding_pad(head, STORE_BLOCK);
    g_byte_array_append(head, state->data, state->len);
    encoding_pad(head, STORE_BLOCK);
    bytes_put(head->data, head->len, 8);
    return g_byte_array_free_to_bytes(head);
}

uint32_t head_space(Store *store)
{
    return store_space(store, "", false, true);
}

GBytes *head_read(const Pin *point, Error **errp)
{
    uint64_t first = key_make(head_space(point->store), 0);
    g_autofree uint8_t *bytes = g_malloc(STORE_BLOCK);
    g_autofree uint64_t *keys = NULL;
    int ret = store_read(point->store, point->id, &first, 1, NULL, bytes);
    size_t count = ret < 0 ? 0 : bytes_peek(bytes, 8) / STORE_BLOCK;

    if (ret >= 0 && (!count || count > HEAD_MAX_BYTES / STORE_BLOCK)) {
        ret = -EBADMSG;
    }
    if (ret >= 0) {
        keys = g_new(uint64_t, count);
        for (size_t i = 0; i < count; i++) {
            keys[i] = first + i;
        }
        bytes = g_realloc(bytes, count * STORE_BLOCK);
        ret = store_read(point->store, point->id, keys, count, NULL, bytes);
    }
    if (ret < 0) {
        archive_fail(ret, errp);
        return NULL;
    }
    return g_bytes_new_take(g_steal_pointer(&bytes), count * STORE_BLOCK);
}

static bool head_split(GBytes *head, Parts *parts, Error **errp)
{
    ByteReader reader = { g_bytes_get_data(head, NULL),
                          g_bytes_get_size(head) };
    uint64_t length;

    bytes_get(&reader, 8);
    length = bytes_get(&reader, 8);
    parts->time_us = bytes_get(&reader, 8);
    parts->jump_limit_ns = bytes_get(&reader, 8);
    bytes_take(&reader, STORE_BLOCK - 32);
    bytes_take(&reader, length);
    bytes_take(&reader, -length % STORE_BLOCK);
    if (reader.overrun || parts->time_us < 0) {
        error_setg(errp, "its head is invalid");
        return false;
    }
    parts->description = g_bytes_new_from_bytes(head, STORE_BLOCK, length);
    parts->state = reader;
    return true;
}

static bool head_compare(GBytes *bytes, Successor successor, bool adopt,
                         Error **errp)
{
    g_autoptr(Description) theirs = NULL;

    if (g_bytes_equal(bytes, head_own_description())) {
        return true;
    }
    theirs = description_decode(g_bytes_get_data(bytes, NULL),
                                g_bytes_get_size(bytes));
    if (!adopt) {
        return same_vm_check(theirs, successor, errp);
    }
    head_forget_description();
    return same_vm_become(theirs, successor, errp);
}

bool head_check(GBytes *head, Successor successor, Error **errp)
{
    Parts parts;
    g_autoptr(GBytes) description =
        head_split(head, &parts, errp) ? parts.description : NULL;

    return description && head_compare(description, successor, false, errp);
}

Checkpoint *head_decode(GBytes *head, Successor successor, Error **errp)
{
    Parts parts;
    g_autoptr(GBytes) description =
        head_split(head, &parts, errp) ? parts.description : NULL;
    Checkpoint *checkpoint;

    if (!description || !head_compare(description, successor, true, errp) ||
        !(checkpoint = checkpoint_decode(&parts.state, errp))) {
        return NULL;
    }
    checkpoint->devices->is_repeat = true;
    checkpoint->devices->jump_limit_ns = parts.jump_limit_ns;
    checkpoint->devices->age_ns =
        CLAMP(g_get_real_time() - parts.time_us, 0, MAX_AGE_US) * SCALE_US;
    return checkpoint;
}
