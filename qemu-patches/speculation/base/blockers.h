/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Reasons to refuse an action.  Those who have one register it here.  BQL. */
#ifndef SPECULATION_BASE_BLOCKERS_H
#define SPECULATION_BASE_BLOCKERS_H

typedef enum SpecAction {
    /* Beginning a speculation */
    SPEC_ACTION_BEGIN,
    /* What the host does to the VM and a rollback would undo, or not undo */
    SPEC_ACTION_INTERFERE,
    /* Changing the set of devices, or moving the VM, whoever asks for it */
    SPEC_ACTION_RESHAPE,
    SPEC_ACTIONS,
} SpecAction;

/* Returns false to refuse.  @what completes the sentence "Cannot ...". */
typedef bool SpecBlocker(const char *what, Error **errp);

/* For good.  The newest is asked first. */
void spec_blocker_add(SpecAction action, SpecBlocker *blocker);

bool spec_blockers_check(SpecAction action, const char *what, Error **errp);

#endif
