/* SPDX-License-Identifier: GPL-2.0-or-later */
/* "cont" for a VM that was started with -S. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-misc.h"
#include "system/runstate.h"
#include "speculation/features/replica/session/resume.h"
#include "speculation/features/replica/session/status.h"
#include "speculation/features/verify/verify.h"
#include "speculation/hooks.h"
#include "speculation/timeline/explicit.h"

/* A reset of a paused VM leads back to the run state "prelaunch". */
static bool has_run;
static bool standby_from_paused;

static void resume_state_changed(void *opaque, bool running, RunState state)
{
    has_run |= running;
}

void resume_init(void)
{
    qemu_add_vm_change_state_handler(resume_state_changed, NULL);
}

bool resume_is_unused(void)
{
    return runstate_check(RUN_STATE_PRELAUNCH) && !has_run &&
           !spec_open_count() &&
           (replica_status.state == SPECULATION_REPLICATION_STATE_OFF ||
            replica_status.state == SPECULATION_REPLICATION_STATE_UNCONFIRMED);
}

void resume_become_standby(void)
{
    if (runstate_check(RUN_STATE_PRELAUNCH)) {
        runstate_set(RUN_STATE_INMIGRATE);
        standby_from_paused = true;
        replica_start_is_pending = false;
    }
}

void resume_confirmed(Error **errp)
{
    if (replica_start_is_pending) {
        replica_start_is_pending = false;
        qmp_cont(errp);
    }
}

static bool resume_is_standby(void)
{
    return replica_status.state == SPECULATION_REPLICATION_STATE_STANDBY &&
           standby_from_paused;
}

/* Without -incoming, a reset writes the ROM images over the primary's RAM. */
bool speculation_check_reset(Error **errp)
{
    if (resume_is_standby()) {
        error_setg(errp, "This VM is a standby. Reset its primary");
        return false;
    }
    return true;
}

bool speculation_hold_cont(Error **errp)
{
    if (resume_is_standby()) {
        error_setg(errp, "This VM is a standby, and runs only after a "
                         "takeover. Use 'specvm switchover' or 'specvm "
                         "takeover'");
        return true;
    }
    if (!runstate_check(RUN_STATE_INMIGRATE) &&
        !spec_verify_prepare_run(errp)) {
        return true;
    }
    if (replica_status.state != SPECULATION_REPLICATION_STATE_UNCONFIRMED ||
        !replica_status.terms.confirm_restart ||
        !runstate_check(RUN_STATE_PRELAUNCH)) {
        return false;
    }
    /* The first is part of the start, which would fail with it. */
    if (replica_start_is_pending) {
        error_setg(errp, "These disks were replicated, and another host may "
                         "run the VM now. Use 'specvm unprotect'");
    }
    replica_start_is_pending = true;
    return true;
}
