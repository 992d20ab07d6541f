/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The QMP commands of replication. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-speculation-replica.h"
#include "qemu/coroutine.h"
#include "qemu/main-loop.h"
#include "speculation/base/config.h"
#include "speculation/features/replica/primary/primary.h"
#include "speculation/features/replica/session/pair-file.h"
#include "speculation/features/replica/session/resume.h"
#include "speculation/features/replica/session/status.h"
#include "speculation/features/replica/standby/standby.h"

static bool replica_check_session(const char *session, Error **errp)
{
    QemuUUID uuid;

    if (session &&
        (qemu_uuid_parse(session, &uuid) ||
         !qemu_uuid_is_equal(&uuid, &replica_status.terms.session))) {
        error_setg(errp,
                   "'%s' is not the current session of replication. See "
                   "query-speculation",
                   session);
        return false;
    }
    return true;
}

/* A command that waits for the peer, while the main loop runs. */
typedef struct Waiter {
    Coroutine *co;
    const void *options;
    const char *session;
    bool only_with_goodbye;
    Error **errp;
} Waiter;

static void waiter_done(void *opaque, Error *error)
{
    Waiter *waiter = opaque;

    error_propagate(waiter->errp, error);
    aio_co_wake(waiter->co);
}

/* @start runs outside the coroutine, and leads to one waiter_done(). */
static void coroutine_fn waiter_run(Waiter *waiter, QEMUBHFunc *start)
{
    waiter->co = qemu_coroutine_self();
    aio_bh_schedule_oneshot(iohandler_get_aio_context(), start, waiter);
    qemu_coroutine_yield();
}

static void replicate_bh(void *opaque)
{
    Waiter *waiter = opaque;
    Error *error = NULL;

    if (!spec_qmp_check_object(&error) ||
        !primary_start(waiter->options, waiter_done, waiter, &error)) {
        waiter_done(waiter, error);
    }
}

void coroutine_fn qmp_speculation_replicate(SpeculationReplicateOptions *arg,
                                            Error **errp)
{
    waiter_run(&(Waiter){ .options = arg, .errp = errp }, replicate_bh);
}

static void replica_confirm(Error **errp)
{
    if (replica_status.role == SPECULATION_ROLE_STANDBY &&
        !replica_status.synced && !replica_status.old_copy) {
        error_setg(errp, "These disks are an incomplete copy: their first sync "
                         "never ended. Use them for a standby again");
    } else if (pair_file_remove(errp)) {
        replica_status.state = SPECULATION_REPLICATION_STATE_OFF;
        replica_status_publish();
        resume_confirmed(errp);
    }
}

static bool replica_check_not_cut_off(Error **errp)
{
    if (replica_state_is(SPECULATION_REPLICATION_STATE_LOST) ||
        replica_state_is(SPECULATION_REPLICATION_STATE_UNCONFIRMED)) {
        error_setg(errp, "The standby cannot be told, and may take over. Make "
                         "sure that it cannot, then repeat this");
        return false;
    }
    return true;
}

static void unprotect_bh(void *opaque)
{
    Waiter *waiter = opaque;
    Error *error = NULL;

    if (spec_qmp_check_object(&error) &&
        replica_check_session(waiter->session, &error) &&
        (!waiter->only_with_goodbye || replica_check_not_cut_off(&error))) {
        switch (replica_status.state) {
        case SPECULATION_REPLICATION_STATE_SYNCING:
        case SPECULATION_REPLICATION_STATE_PROTECTED:
        case SPECULATION_REPLICATION_STATE_TRAILING:
        case SPECULATION_REPLICATION_STATE_LOST:
            primary_leave(waiter_done, waiter);
            return;
        case SPECULATION_REPLICATION_STATE_UNCONFIRMED:
            replica_confirm(&error);
            break;
        default:
            spec_replica_check_off("go on alone", &error);
        }
    }
    waiter_done(waiter, error);
}

void coroutine_fn qmp_speculation_unprotect(const char *session,
                                            bool has_only_with_goodbye,
                                            bool only_with_goodbye,
                                            Error **errp)
{
    Waiter waiter = {
        .session = session,
        .only_with_goodbye = has_only_with_goodbye && only_with_goodbye,
        .errp = errp,
    };

    waiter_run(&waiter, unprotect_bh);
}

static void hand_over_bh(void *opaque)
{
    Error *error = NULL;

    if (!spec_qmp_check_object(&error) ||
        !primary_hand_over(waiter_done, opaque, &error)) {
        waiter_done(opaque, error);
    }
}

void coroutine_fn qmp_speculation_hand_over(bool has_cancel, bool cancel,
                                            Error **errp)
{
    if (!has_cancel || !cancel) {
        waiter_run(&(Waiter){ .errp = errp }, hand_over_bh);
    } else if (spec_qmp_check_object(errp)) {
        primary_cancel_hand_over();
    }
}

static void standby_bh(void *opaque)
{
    Waiter *waiter = opaque;
    Error *error = NULL;

    if (spec_qmp_check_object(&error)) {
        standby_start(waiter->options, &error);
    }
    waiter_done(waiter, error);
}

void coroutine_fn qmp_speculation_standby(SpeculationStandbyOptions *arg,
                                          Error **errp)
{
    standby_await_goodbye();
    waiter_run(&(Waiter){ .options = arg, .errp = errp }, standby_bh);
}

static void takeover_bh(void *opaque)
{
    Waiter *waiter = opaque;
    Error *error = NULL;

    standby_take_over(waiter->options, &error);
    waiter_done(waiter, error);
}

void coroutine_fn qmp_speculation_takeover(const char *session,
                                           bool has_only_with_consent,
                                           bool only_with_consent, Error **errp)
{
    TakeoverTerms terms = {
        .only_in_session = session != NULL,
        .only_with_consent = has_only_with_consent && only_with_consent,
    };

    if (!spec_qmp_check_object(errp) || !replica_check_session(session, errp)) {
        return;
    }
    if (terms.only_with_consent) {
        standby_await_consent();
    }
    waiter_run(&(Waiter){ .options = &terms, .errp = errp }, takeover_bh);
}
