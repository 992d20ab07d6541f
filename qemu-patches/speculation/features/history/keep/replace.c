/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * While pages and blocks arrive, the machine is reset and gets no input, so no
 * device touches them.  That needs no long pause, and the monitor answers.
 */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/cutils.h"
#include "system/reset.h"
#include "speculation/base/blockers.h"
#include "speculation/base/wait.h"
#include "speculation/channels/net/stale.h"
#include "speculation/features/history/archive/archive.h"
#include "speculation/features/history/archive/jobs.h"
#include "speculation/features/history/disks/table.h"
#include "speculation/features/history/keep/head.h"
#include "speculation/features/history/keep/replace.h"
#include "speculation/features/verify/verify.h"
#include "speculation/gate/input-log.h"
#include "speculation/gate/output.h"
#include "speculation/gate/source.h"
#include "speculation/hooks.h"
#include "speculation/state/disk/put.h"
#include "speculation/state/pause.h"
#include "speculation/state/ram/blocks.h"
#include "speculation/timeline/explicit.h"
#include "speculation/trace.h"

/* Only the main loop uses it, in the job's steps among other times. */
static struct {
    uint64_t id; /* of the speculation; 0 once that has closed */
    int64_t began_us;
    bool was_reset, has_writes;
    GPtrArray *rams, *disks;
    Marks marks; /* that the commit depends on */
} replacing;

static void replace_trace(const char *step)
{
    trace_speculation_replace(step,
                              g_get_monotonic_time() - replacing.began_us);
}

bool replace_check(Error **errp)
{
    if (spec_verify_is_on()) {
        error_setg(errp, "the VM is verified, and its verifiers would not see "
                         "that state. Run 'specvm unverify' first");
        return false;
    }
    return spec_disk_check_steady(errp);
}

void replace_take(Speculation *speculation)
{
    replacing = (typeof(replacing)){
        .id = speculation->id,
        .began_us = g_get_monotonic_time(),
        .rams = spec_ram_list(),
        .disks = table_list(),
    };
    speculation->owner = SPECULATION_OWNER_HISTORY;
    timer_del(&speculation->deadline);
    spec_wait_set(SPECULATION_WAIT_REASON_REWIND, true);
}

static void replace_closed(uint64_t id)
{
    if (id == replacing.id) {
        replacing.id = 0;
        spec_input_shut(false);
        spec_output_retry();
        spec_wait_set(SPECULATION_WAIT_REASON_REWIND, false);
    }
}

static bool replace_allow_begin(const char *what, Error **errp)
{
    if (replacing.id) {
        error_setg(errp, "Cannot %s during a rewind. Wait for its end", what);
    }
    return !replacing.id;
}

/* A reset writes the firmware's data to RAM. */
static void replace_see_reset(void *opaque)
{
    replacing.was_reset |= !speculation_is_restoring();
}

static bool replace_check_open(Error **errp)
{
    if (!replacing.id || replacing.was_reset) {
        error_setg(errp, "somebody has %s meanwhile. Try again",
                   replacing.id ? "reset the VM" : "failed its speculation");
    }
    return replacing.id && !replacing.was_reset;
}

static bool replace_step_clear(void *input, Error **errp)
{
    if (!replace_check_open(errp) || !replace_check(errp)) {
        return false;
    }
    replace_trace("kept");
    spec_input_shut(true);
    if (!spec_explicit_clear(spec_open_lookup(replacing.id),
                             *(SpeculationInput *)input)) {
        error_setg(errp, "the host has no memory for a checkpoint. Try again");
        return false;
    }
    replace_trace("cleared");
    return true;
}

bool replace_clear(SpeculationInput input, Error **errp)
{
    return job_on_main(replace_step_clear, &input, errp);
}

/* Pages and blocks */

typedef struct Put {
    const Chunk *chunk;
    size_t next;
    JournalRequest write; /* what is left of the blocks before that */
    bool is_done;
} Put;

static bool chunk_fail(Error **errp)
{
    error_setg(errp, "it has a block that the VM has not");
    return false;
}

bool chunk_write_ram(const Chunk *chunk, size_t index, GPtrArray *rams,
                     Error **errp)
{
    uint64_t key = chunk->keys[index];
    SpecRam *ram =
        key_place(key) < rams->len ? rams->pdata[key_place(key)] : NULL;

    if (key_is_disk(key) || !ram || key_number(key) >= ram->pages) {
        return chunk_fail(errp);
    }
    spec_ram_write(ram, key_number(key), 1, chunk->data[index]);
    return true;
}

/* Takes as many blocks as make one write. */
static bool put_take_blocks(Put *put, Error **errp)
{
    const Chunk *chunk = put->chunk;
    uint64_t key = chunk->keys[put->next], count = 0;
    const uint8_t *data = chunk->data[put->next];
    bool is_zero = buffer_is_zero(data, STORE_BLOCK);
    uint64_t offset = key_number(key) * STORE_BLOCK;
    PastDisk *disk = key_place(key) < replacing.disks->len
                         ? replacing.disks->pdata[key_place(key)]
                         : NULL;

    if (!disk || offset >= disk->seal.size) {
        return chunk_fail(errp);
    }
    do {
        count++;
    } while (++put->next < chunk->count &&
             chunk->keys[put->next] == key + count &&
             buffer_is_zero(chunk->data[put->next], STORE_BLOCK) == is_zero);
    put->write = (JournalRequest){
        .action = is_zero ? JOURNAL_ZERO_UNMAP : JOURNAL_WRITE,
        .disk = key_place(key),
        .offset = offset,
        .length = MIN(count * STORE_BLOCK, disk->seal.size - offset),
        .data = is_zero ? NULL : (void *)data,
    };
    replacing.has_writes = true;
    return true;
}

static bool replace_step_put(void *opaque, Error **errp)
{
    Put *put = opaque;
    bool ok = replace_check_open(errp) && spec_disk_put(&put->write, errp);

    while (ok && !put->write.length && put->next < put->chunk->count) {
        ok =
            key_is_disk(put->chunk->keys[put->next])
                ? put_take_blocks(put, errp) && spec_disk_put(&put->write, errp)
                : chunk_write_ram(put->chunk, put->next++, replacing.rams,
                                  errp);
    }
    put->is_done = !put->write.length;
    return ok;
}

bool replace_put(const Chunk *chunk, Error **errp)
{
    Put put = { .chunk = chunk };

    return job_repeat_on_main(replace_step_put, &put, &put.is_done, errp);
}

/* Committing */

typedef struct Commit {
    GBytes *head;
    bool is_earlier, is_done;
} Commit;

static bool replace_load(Commit *commit, Error **errp)
{
    Checkpoint *checkpoint = head_decode(commit->head, SUCCESSOR_ITSELF, errp);

    if (!checkpoint || !checkpoint_load_other(checkpoint, errp)) {
        return false;
    }
    if (commit->is_earlier) {
        spec_stale_begin();
    }
    /* No hint of the new guest knows that all it says depends on these. */
    spec_disk_put_flush();
    spec_source_raised(MARK_REPLICA, spec_source_current(MARK_REPLICA), false);
    replacing.marks = (Marks){
        .of[MARK_DISK] = spec_source_current(MARK_DISK),
        .of[MARK_REPLICA] = spec_source_current(MARK_REPLICA),
    };
    spec_explicit_commit(replacing.id, &error_abort);
    return true;
}

static bool replace_step_commit(void *opaque, Error **errp)
{
    Commit *commit = opaque;
    bool ok;

    if (!replace_check_open(errp) || !replace_check(errp)) {
        return false;
    }
    commit->is_done = !replacing.has_writes || spec_disk_keep_whole(true);
    if (!commit->is_done) {
        return true;
    }
    replace_trace("written");
    spec_pause_begin();
    ok = replace_load(commit, errp);
    spec_pause_end();
    spec_output_hurry(replacing.marks);
    replace_trace("loaded");
    return ok;
}

static bool replace_step_await(void *done, Error **errp)
{
    *(bool *)done = marks_cover(spec_output_committed(), replacing.marks);
    return true;
}

bool replace_commit(GBytes *head, bool is_earlier, Error **errp)
{
    Commit commit = { head, is_earlier };

    return job_repeat_on_main(replace_step_commit, &commit, &commit.is_done,
                              errp) &&
           job_repeat_on_main(replace_step_await, &commit.is_done,
                              &commit.is_done, errp);
}

static bool replace_step_end(void *opaque, Error **errp)
{
    if (replacing.id) {
        spec_explicit_fail(replacing.id, SPECULATION_INPUT_REPLAY,
                           &error_abort);
    }
    if (replacing.has_writes) {
        spec_disk_keep_whole(false);
    }
    g_clear_pointer(&replacing.rams, g_ptr_array_unref);
    g_clear_pointer(&replacing.disks, g_ptr_array_unref);
    replace_trace("ended");
    return true;
}

void replace_end(void)
{
    job_on_main(replace_step_end, NULL, NULL);
}

void replace_take_back_point(const Pin *point, uint64_t undo)
{
    g_autoptr(Store) store = archive_get();

    /* As QEMU exits, the new state may have committed all the same. */
    if (store && job_may_go_on(NULL)) {
        points_set_undo(store, undo);
        if (point) {
            store_forget(point->store, point->id);
        }
    }
}

void replace_init(void)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_FEATURE,
        .closed = replace_closed,
    };

    spec_participant_add(&participant);
    spec_blocker_add(SPEC_ACTION_BEGIN, replace_allow_begin);
    qemu_register_reset(replace_see_reset, NULL);
}
