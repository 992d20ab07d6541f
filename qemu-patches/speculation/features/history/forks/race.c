/* SPDX-License-Identifier: GPL-2.0-or-later */
/* speculation-give in a fork, and speculation-adopt in its parent. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-speculation-history.h"
#include "system/runstate.h"
#include "speculation/base/config.h"
#include "speculation/base/controller-link.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/disks/table.h"
#include "speculation/features/history/forks/become.h"
#include "speculation/features/history/forks/race.h"
#include "speculation/features/history/keep/head.h"
#include "speculation/features/history/keep/keep.h"
#include "speculation/features/history/keep/replace.h"
#include "speculation/hooks.h"
#include "speculation/state/devices/internal.h"
#include "speculation/state/disk/put.h"
#include "speculation/state/pause.h"

/* The parent's guest waits for the winner meanwhile. */
#define WINNER_TIMEOUT_S 30

uint64_t race_origin(const Speculation *speculation)
{
    static uint64_t base;

    base = base ?: (uint64_t)g_random_int() << 31 | 1ull << 63;
    return base + speculation->checkpoint->place;
}

/* Giving */

typedef struct Gift {
    int socket;
    GBytes *head;
    GArray *keys;
    size_t next;
    Chunk *chunk;
    bool is_ready;
} Gift;

static int64_t stopped_us;

static void race_follow_run_state(void *opaque, bool running, RunState state)
{
    if (!running && !speculation_is_restoring()) {
        stopped_us = g_get_real_time();
    }
}

void race_init(void)
{
    qemu_add_vm_change_state_handler(race_follow_run_state, NULL);
}

static bool gift_check_stopped(Error **errp)
{
    if (!runstate_check(RUN_STATE_PAUSED) || spec_open_count()) {
        error_setg(errp, "the fork must be stopped, with no speculation open");
        return false;
    }
    if (!g_bytes_equal(become_inheritance()->description,
                       head_own_description())) {
        error_setg(errp, "the fork's devices have changed");
        return false;
    }
    return true;
}

static bool gift_step_begin(void *opaque, Error **errp)
{
    g_autoptr(Checkpoint) checkpoint = NULL;
    Gift *gift = opaque;

    if (!gift_check_stopped(errp) || !spec_disk_check_steady(errp)) {
        return false;
    }
    gift->is_ready = spec_disk_is_in_images(spec_disk_next_mark());
    if (!gift->is_ready) {
        return true;
    }
    spec_pause_begin();
    spec_pause_drain();
    checkpoint = checkpoint_take(errp);
    spec_pause_end();
    if (checkpoint) {
        /* Its clocks have stood still since. */
        checkpoint->devices->real_us -= g_get_real_time() - stopped_us;
        gift->head = head_encode(checkpoint);
        gift->keys = become_list_changes();
    }
    return checkpoint;
}

/* Chooses the next keys, and copies those of RAM. */
static bool gift_step_copy(void *opaque, Error **errp)
{
    g_autoptr(GPtrArray) rams = spec_ram_list();
    Gift *gift = opaque;
    Chunk *chunk = gift->chunk;

    if (!gift_check_stopped(errp)) {
        return false;
    }
    for (chunk->count = 0;
         chunk->count < CHUNK_BLOCKS && gift->next < gift->keys->len;
         chunk->count++) {
        uint64_t key = g_array_index(gift->keys, uint64_t, gift->next++);

        chunk->keys[chunk->count] = key;
        if (!key_is_disk(key)) {
            memcpy(chunk->data[chunk->count],
                   spec_ram_live_page(rams->pdata[key_place(key)],
                                      key_number(key)),
                   STORE_BLOCK);
        }
    }
    return true;
}

static bool gift_read_disks(Chunk *chunk, Error **errp)
{
    GPtrArray *disks = become_inheritance()->disks;
    int ret = 0;

    for (size_t i = 0; !ret && i < chunk->count; i++) {
        if (key_is_disk(chunk->keys[i])) {
            ret =
                shared_disk_read(disks->pdata[key_place(chunk->keys[i])],
                                 key_number(chunk->keys[i]), 1, chunk->data[i]);
        }
    }
    return !ret || archive_fail(ret, errp);
}

static bool gift_send(Gift *gift, Error **errp)
{
    WireHeader head = { WIRE_HEAD, .first = become_inheritance()->origin };

    if (!job_repeat_on_main(gift_step_begin, gift, &gift->is_ready, errp) ||
        !wire_send_bytes(gift->socket, head, gift->head, errp)) {
        return false;
    }
    /* The last, empty one shows that the fork has stayed as it was. */
    do {
        if (!job_on_main(gift_step_copy, gift, errp) ||
            !gift_read_disks(gift->chunk, errp) ||
            !wire_send_chunk(gift->socket, gift->chunk, errp)) {
            return false;
        }
    } while (gift->chunk->count);
    return wire_send(gift->socket, (WireHeader){ WIRE_END }, NULL, -1, errp);
}

static bool give_run(void *opaque, SpeculationJobState *result, Error **errp)
{
    g_autofree Chunk *chunk = g_new(Chunk, 1);
    Gift gift = { .socket = GPOINTER_TO_INT(opaque), .chunk = chunk };
    bool ok;

    wire_set_timeout(gift.socket, 0);
    job_set_socket(gift.socket);
    ok = gift_send(&gift, errp);
    job_set_socket(-1);
    close(gift.socket);
    g_clear_pointer(&gift.head, g_bytes_unref);
    g_clear_pointer(&gift.keys, g_array_unref);
    return ok;
}

SpeculationJob *qmp_speculation_give(const char *fd, Error **errp)
{
    int socket;

    if (!spec_qmp_check_object(errp) || !jobs_check_room(errp)) {
        return NULL;
    }
    if (!become_inheritance() || !become_inheritance()->origin) {
        error_setg(errp, "Only a fork in a race can give its state");
        return NULL;
    }
    socket = spec_take_socket(fd, errp);
    return socket < 0 ? NULL
                      : job_submit(give_run, GINT_TO_POINTER(socket),
                                   g_strdup("give the fork's state"));
}

/* Adopting */

typedef struct Adoption {
    int socket;
    uint64_t id;
    bool wants_keep;
    char *note;
    WireMessage *head;
    Keep *keep;
    uint64_t undo; /* before it */
} Adoption;

static bool adopt_step_take(void *opaque, Error **errp)
{
    Adoption *adoption = opaque;
    Speculation *speculation = spec_open_find(adoption->id, errp);
    KeepLabel label = { SPECULATION_POINT_KIND_TRY, .note = adoption->note };
    const WireMessage *head = adoption->head;
    g_autoptr(Store) store = archive_get();

    if (!speculation || !replace_check(errp)) {
        return false;
    }
    if (head->header.type != WIRE_HEAD ||
        head->header.first != race_origin(speculation)) {
        error_setg(errp, "it is no fork of that speculation");
        return false;
    }
    adoption->undo = store ? points_get_undo(store) : 0;
    if (!head_check(head->data, SUCCESSOR_ITSELF, errp) ||
        (adoption->wants_keep &&
         !(adoption->keep = keep_new(speculation, &label, errp)))) {
        return false;
    }
    replace_take(speculation);
    return true;
}

static bool adopt_receive(Adoption *adoption, Error **errp)
{
    for (;;) {
        g_autoptr(WireMessage) message = wire_receive(adoption->socket, errp);
        const Chunk *chunk;

        if (message && message->header.type == WIRE_END) {
            return true;
        }
        if (!message || !(chunk = wire_chunk(message, errp)) ||
            !replace_put(chunk, errp)) {
            return false;
        }
    }
}

static bool adopt(Adoption *adoption, char **kept, Error **errp)
{
    g_autoptr(Pin) before = NULL;
    bool ok;

    adoption->head = wire_receive(adoption->socket, errp);
    if (!adoption->head || !job_on_main(adopt_step_take, adoption, errp)) {
        return false;
    }
    ok = (!adoption->keep ||
          (before = keep_finish(adoption->keep, kept, errp))) &&
         replace_clear(SPECULATION_INPUT_REPLAY, errp) &&
         adopt_receive(adoption, errp) &&
         replace_commit(adoption->head->data, false, errp);
    replace_end();
    if (ok && !adoption->keep) {
        points_forget_undo(NULL);
    } else if (!ok && adoption->keep) {
        replace_take_back_point(before, adoption->undo);
    }
    return ok;
}

static bool adopt_run(void *opaque, SpeculationJobState *result, Error **errp)
{
    g_autofree Adoption *adoption = opaque;
    bool ok;

    wire_set_timeout(adoption->socket, WINNER_TIMEOUT_S);
    job_set_socket(adoption->socket);
    ok = adopt(adoption, &result->kept, errp);
    job_set_socket(-1);
    close(adoption->socket);
    g_clear_pointer(&adoption->head, wire_message_free);
    g_free(adoption->note);
    points_retire_soon();
    return ok;
}

SpeculationJob *qmp_speculation_adopt(uint64_t speculation, const char *fd,
                                      bool has_keep, bool keep,
                                      const char *note, Error **errp)
{
    Adoption adoption = { .id = speculation, .wants_keep = !has_keep || keep };

    if (!spec_qmp_check_object(errp) || !jobs_check_room(errp) ||
        !points_check_text(NULL, note, errp) ||
        (adoption.socket = spec_take_socket(fd, errp)) < 0) {
        return NULL;
    }
    adoption.note = g_strdup(note);
    return job_submit(adopt_run, g_memdup2(&adoption, sizeof(adoption)),
                      g_strdup("adopt the fork's state"));
}
