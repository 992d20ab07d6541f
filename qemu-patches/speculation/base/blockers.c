/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Reasons to refuse an action. */
#include "qemu/osdep.h"
#include "speculation/base/blockers.h"
#include "speculation/hooks.h"

static GSList *blockers[SPEC_ACTIONS];

void spec_blocker_add(SpecAction action, SpecBlocker *blocker)
{
    blockers[action] = g_slist_prepend(blockers[action], blocker);
}

bool spec_blockers_check(SpecAction action, const char *what, Error **errp)
{
    for (GSList *link = blockers[action]; link; link = link->next) {
        SpecBlocker *blocker = link->data;

        if (!blocker(what, errp)) {
            return false;
        }
    }
    return true;
}

bool speculation_check_idle(const char *action, Error **errp)
{
    return spec_blockers_check(SPEC_ACTION_INTERFERE, action, errp);
}

bool speculation_check_fixed(const char *action, Error **errp)
{
    return speculation_check_idle(action, errp) &&
           spec_blockers_check(SPEC_ACTION_RESHAPE, action, errp);
}
