/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The channels of the gate, and what a pause or rollback does to them all. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/base/config.h"
#include "speculation/base/participants.h"
#include "speculation/gate/internal.h"

SpecChannelList spec_channels = QTAILQ_HEAD_INITIALIZER(spec_channels);

bool spec_channel_is_called(const SpecChannel *channel, const char *name)
{
    return channel->kind != SPECULATION_CHANNEL_KIND_EVENT &&
           (g_str_equal(name, channel->name) ||
            !g_strcmp0(name, channel->alias));
}

void spec_channel_add(SpecChannel *channel, const SpecChannelOps *ops,
                      SpeculationChannelKind kind, const char *name,
                      const char *alias)
{
    channel->ops = ops;
    channel->kind = kind;
    channel->name = g_strdup(name);
    channel->alias = g_strdup(alias);
    for (strList *allow = spec_config->allow; allow; allow = allow->next) {
        channel->allow |= spec_channel_is_called(channel, allow->value);
    }
    channel->origin = (Origin){
        .name = channel->name,
        .alias = channel->alias,
        .exempt = channel->allow,
        .verdict = VERDICT_UNRULED,
    };
    GATE_NOTIFY(channel_added, channel);
    output_add_channel(channel);
    input_log_add_channel(channel);
    QTAILQ_INSERT_TAIL(&spec_channels, channel, next);
}

void spec_channel_remove(SpecChannel *channel)
{
    QTAILQ_REMOVE(&spec_channels, channel, next);
    output_remove_channel(channel);
    input_log_remove_channel(channel);
    g_free(channel->name);
    g_free(channel->alias);
    spec_output_retry();
}

static bool channels_have(const char *name)
{
    SpecChannel *channel;

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        if (spec_channel_is_called(channel, name)) {
            return true;
        }
    }
    return false;
}

bool spec_channels_check_allowed(Error **errp)
{
    for (strList *allow = spec_config->allow; allow; allow = allow->next) {
        if (!channels_have(allow->value)) {
            error_setg(errp,
                       "speculation: allow=%s names no channel of the guest. "
                       "Give the id of a chardev or netdev that a device uses, "
                       "'display' or 'sound'",
                       allow->value);
            return false;
        }
    }
    return true;
}

static void channels_settle(void)
{
    SpecChannel *channel;

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        if (channel->ops->settle) {
            channel->ops->settle(channel);
        }
    }
}

static void channels_roll_back(const SpecRollback *rollback)
{
    bool replay = rollback->input == SPECULATION_INPUT_REPLAY;
    SpecChannel *channel;

    output_discard_since(rollback->id);
    input_log_roll_back(rollback->id, replay);

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        if (channel->ops->rolled_back) {
            channel->ops->rolled_back(channel,
                                      !replay && !channel->origin.exempt);
        }
    }
}

void spec_channels_init(void)
{
    static SpecParticipant participant = {
        .order = SPEC_ORDER_GATE,
        .paused = channels_settle,
        .roll_back = channels_roll_back,
    };

    spec_participant_add(&participant);
}
