/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What the gate holds, and why. */
#include "qemu/osdep.h"
#include "qemu/timer.h"
#include "speculation/base/clock.h"
#include "speculation/gate/internal.h"

/* Commits that are closer together share an entry, so these cover a minute. */
#define COMMIT_GRAIN_MS 250
#define COMMITS_KEPT 256

typedef struct Commit {
    uint64_t mark; /* explicit */
    int64_t first_ms;
    int64_t last_ms;
} Commit;

static Commit commits[COMMITS_KEPT];
static uint64_t commit_count;
static int64_t decided_ms; /* when the last undecided speculation ended */

void output_note_release(uint64_t mark)
{
    static bool was_undecided;
    Commit *commit = &commits[(commit_count - 1) % COMMITS_KEPT];

    if (was_undecided) {
        decided_ms = spec_now_ms();
    }
    was_undecided = sources_are_undecided();

    if (mark > commit->mark) {
        int64_t now_ms = spec_now_ms();

        if (!commit_count || now_ms - commit->first_ms >= COMMIT_GRAIN_MS) {
            commit = &commits[commit_count++ % COMMITS_KEPT];
            commit->first_ms = now_ms;
        }
        commit->mark = mark;
        commit->last_ms = now_ms;
    }
}

/* When explicit @mark committed, or 0 if that was long ago. */
static int64_t committed_ms(uint64_t mark)
{
    uint64_t oldest = commit_count - MIN(commit_count, COMMITS_KEPT);

    for (uint64_t i = oldest; mark && i < commit_count; i++) {
        if (commits[i % COMMITS_KEPT].mark >= mark) {
            return i && i == oldest ? 0 : commits[i % COMMITS_KEPT].last_ms;
        }
    }
    return 0;
}

/*
 * No other source commits what a speculation has done before that one does, and
 * the guest's own work does not count while one is undecided.  That time is not
 * those sources' doing.
 */
static void item_query_wait(SpecItem *item, SpeculationChannelInfo *info)
{
    SpeculationSourceList **tail = &info->waits_for;
    Marks marks = item->gate.depends_on, committed = spec_output_committed();
    bool needs_guest = sources_wait_for_guest(marks);
    int64_t since_ms = item->since_ms, now_ms = spec_now_ms();

    if (marks.of[MARK_EXPLICIT] > committed.of[MARK_EXPLICIT] ||
        (needs_guest && sources_are_undecided())) {
        QAPI_LIST_APPEND(tail, SPECULATION_SOURCE_EXPLICIT);
    } else {
        since_ms = MAX(since_ms, committed_ms(marks.of[MARK_EXPLICIT]));
        since_ms = MAX(since_ms, needs_guest ? decided_ms : 0);
        for (int id = 0; id < SPECULATION_SOURCE__MAX; id++) {
            if (marks.of[id] > committed.of[id]) {
                QAPI_LIST_APPEND(tail, (SpeculationSource)id);
            }
        }
    }
    info->waited_ms = now_ms - since_ms;
    info->held_ms = now_ms - item->since_ms;
}

typedef struct Held {
    size_t items;
    size_t bytes;
    size_t backlog; /* in queues whose oldest waits only for its receiver */
    SpecItem *oldest;
} Held;

static void held_add(GateChannel *queue, void *opaque)
{
    GateItem *oldest = gate_oldest(queue);
    Held *held = opaque;

    if (!oldest) {
        return;
    }
    held->items += queue->items.length;
    held->bytes += queue->bytes;
    if (marks_cover(spec_output_committed(), oldest->depends_on)) {
        held->backlog += queue->bytes;
    }
    if (!held->oldest ||
        spec_item_of(oldest)->since_ms < held->oldest->since_ms) {
        held->oldest = spec_item_of(oldest);
    }
}

static Held channel_held(SpecChannel *channel)
{
    Held held = {};

    output_foreach_queue(channel, held_add, &held);
    return held;
}

size_t output_backlog(void)
{
    SpecChannel *channel;
    size_t bytes = 0;

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        bytes += channel_held(channel).backlog;
    }
    return bytes;
}

static SpeculationChannelInfo *channel_query(SpecChannel *channel)
{
    SpeculationChannelInfo *info = g_new0(SpeculationChannelInfo, 1);
    Held held = channel_held(channel);
    SpecItem *oldest = held.oldest;

    info->name = g_strdup(channel->name);
    info->kind = channel->kind;
    info->allow = channel->allow;
    info->action = spec_verdict_action(channel->origin.verdict);
    info->held_items = held.items;
    info->held_bytes = held.bytes;
    if (oldest) {
        item_query_wait(oldest, info);
    }
    return info;
}

void spec_output_query(SpeculationInfo *info)
{
    SpeculationChannelInfoList **channel_tail = &info->channels;
    SpeculationMarkInfoList **mark_tail = &info->marks;
    SpecChannel *channel;

    info->held_bytes = output_held_bytes();
    info->input_bytes = input_log_bytes();
    QTAILQ_FOREACH(channel, &spec_channels, next) {
        if (channel->ops->send) {
            QAPI_LIST_APPEND(channel_tail, channel_query(channel));
        }
    }
    for (int id = 0; id < SPECULATION_SOURCE__MAX; id++) {
        SpeculationMarkInfo *mark = g_new(SpeculationMarkInfo, 1);

        mark->source = (SpeculationSource)id;
        mark->current = spec_source_current(id);
        mark->committed = spec_output_committed().of[id];
        QAPI_LIST_APPEND(mark_tail, mark);
    }
}
