/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Joins replication to the rest of the subsystem. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "qemu/error-report.h"
#include "system/runstate.h"
#include "system/system.h"
#include "speculation/base/blockers.h"
#include "speculation/channels/net/packets.h"
#include "speculation/features/replica/contents/addresses.h"
#include "speculation/features/replica/contents/ram-stream.h"
#include "speculation/features/replica/primary/primary.h"
#include "speculation/features/replica/replica.h"
#include "speculation/features/replica/session/baseline.h"
#include "speculation/features/replica/session/pair-file.h"
#include "speculation/features/replica/session/resume.h"
#include "speculation/features/replica/standby/standby.h"

static Standby replica_standby(void)
{
    switch (replica_status.state) {
    case SPECULATION_REPLICATION_STATE_OFF:
        return STANDBY_NONE;
    case SPECULATION_REPLICATION_STATE_SYNCING:
    case SPECULATION_REPLICATION_STATE_TRAILING:
        return STANDBY_SYNCING;
    case SPECULATION_REPLICATION_STATE_PROTECTED:
        return STANDBY_READY;
    default:
        return STANDBY_MAY_RUN;
    }
}

bool spec_replica_read_pair_file(Error **errp)
{
    ERRP_GUARD();
    PairFile pair;

    if (!pair_file_read(&pair, errp)) {
        return !*errp;
    }
    replica_status_reset(SPECULATION_REPLICATION_STATE_UNCONFIRMED, pair.role);
    replica_status.terms = pair.terms;
    replica_status.synced = pair.synced;
    replica_status.old_copy = pair.old_copy;
    replica_status_publish();
    if (!runstate_check(RUN_STATE_INMIGRATE)) {
        warn_report("speculation: these disks were last used by a %s, and "
                    "another host may run the VM now. It will not run before "
                    "speculation-unprotect",
                    SpeculationRole_str(pair.role));
    }
    return true;
}

static bool replica_can_begin(const char *action, Error **errp)
{
    return replica_standby() == STANDBY_MAY_RUN
               ? spec_replica_check_off(action, errp)
               : primary_check_standby_can_verify(errp);
}

void spec_replica_shutdown(void)
{
    primary_shutdown();
    standby_shutdown();
    baseline_list_images();
}

void spec_replica_disks_closed(void)
{
    baseline_store();
}

static bool replica_can_reshape(const char *action, Error **errp)
{
    if (!spec_replica_check_off(action, errp)) {
        return false;
    }
    /* The blocks of RAM may change, so the next sync sends all. */
    ram_stream_stop();
    return true;
}

static void replica_machine_done(Notifier *notifier, void *unused)
{
    baseline_load();
}

void spec_replica_init_ahead_of_disks(void)
{
    static Notifier machine_done = { .notify = replica_machine_done };

    qemu_add_machine_init_done_notifier(&machine_done);
}

void spec_replica_init(void)
{
    spec_blocker_add(SPEC_ACTION_BEGIN, replica_can_begin);
    spec_blocker_add(SPEC_ACTION_RESHAPE, replica_can_reshape);
    spec_packets_follow_standby(replica_standby);
    addresses_init();
    primary_init();
    resume_init();
    standby_init();
}
