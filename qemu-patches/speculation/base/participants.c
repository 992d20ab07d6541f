/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Those who take part in a pause, a checkpoint or a rollback. */
#include "qemu/osdep.h"
#include "speculation/base/participants.h"
#include "speculation/hooks.h"

union SpecParticipantList spec_participants =
    QTAILQ_HEAD_INITIALIZER(spec_participants);

static bool is_paused, is_restoring, is_loading_other;

void spec_participant_add(SpecParticipant *participant)
{
    SpecParticipant *other;

    if (QTAILQ_IN_USE(participant, next)) {
        return;
    }
    QTAILQ_FOREACH(other, &spec_participants, next) {
        if (other->order > participant->order) {
            QTAILQ_INSERT_BEFORE(other, participant, next);
            return;
        }
    }
    QTAILQ_INSERT_TAIL(&spec_participants, participant, next);
}

bool spec_participants_prepare(Error **errp)
{
    SpecParticipant *each;

    QTAILQ_FOREACH(each, &spec_participants, next) {
        if (each->prepare && !each->prepare(errp)) {
            return false;
        }
    }
    return true;
}

void spec_set_paused(bool paused)
{
    is_paused = paused;
}

bool speculation_is_paused(void)
{
    return is_paused;
}

void spec_set_restoring(bool restoring)
{
    is_restoring = restoring;
}

bool speculation_is_restoring(void)
{
    return is_restoring;
}

void spec_set_loading_other(bool loading)
{
    is_loading_other = loading;
}

bool spec_is_loading_other(void)
{
    return is_loading_other;
}
