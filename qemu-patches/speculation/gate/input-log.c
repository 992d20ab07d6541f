/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The input that is kept for replay.
 *
 * It is in a Gate of its own, since it lives by the same rules as output: it is
 * released (forgotten) when its speculation commits, and discarded (handed back
 * for replay) when that fails.
 */
#include "qemu/osdep.h"
#include "speculation/base/config.h"
#include "speculation/gate/input-log.h"
#include "speculation/gate/internal.h"

static Gate input_log;
static bool is_shut;
static bool replaying_input; /* what a rollback in progress does with it */

static Marks input_marks(void)
{
    return (Marks){ .of[MARK_EXPLICIT] = spec_source_current(MARK_EXPLICIT) };
}

static bool input_release(GateChannel *input, GateItem *item)
{
    spec_item_free(container_of(input, SpecChannel, input), item);
    return true;
}

static void input_discard(GateChannel *input, GateItem *item)
{
    SpecChannel *channel = container_of(input, SpecChannel, input);

    if (replaying_input) {
        channel->ops->replay(channel, spec_item_of(item));
    } else {
        spec_item_free(channel, item);
    }
}

static const GateChannelOps input_ops = {
    .release = input_release,
    .discard = input_discard,
};

bool spec_input_is_recorded(SpecChannel *channel)
{
    return !channel->origin.exempt && !channel->forgets_input &&
           spec_source_current(MARK_EXPLICIT);
}

bool spec_input_is_full(SpecChannel *channel)
{
    return is_shut ||
           (spec_input_is_recorded(channel) &&
            spec_items_memory(&input_log) >= spec_config->held_limit);
}

void spec_input_shut(bool shut)
{
    is_shut = shut;
}

void spec_input_record(SpecChannel *channel, SpecItem *item)
{
    item->gate.depends_on = input_marks();
    gate_hold(&input_log, &channel->input, &item->gate);
}

void spec_input_record_bytes(SpecChannel *channel, const void *buf, size_t len)
{
    SpecItem *item =
        spec_items_append(&input_log, &channel->input, input_marks(), buf, len);

    if (item) {
        spec_input_record(channel, item);
    }
}

void input_log_add_channel(SpecChannel *channel)
{
    gate_channel_init(&channel->input, &input_ops);
}

void input_log_remove_channel(SpecChannel *channel)
{
    gate_channel_remove(&input_log, &channel->input);
}

void input_log_advance(Marks committed)
{
    gate_advance(&input_log, committed);
}

void input_log_roll_back(uint64_t id, bool replay)
{
    replaying_input = replay;
    gate_discard(&input_log, MARK_EXPLICIT, id);
    replaying_input = false;
}

size_t input_log_bytes(void)
{
    return input_log.bytes;
}
