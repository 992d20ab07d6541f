/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The host's own writes take the way of a guest's. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/state/disk/copy/changes.h"
#include "speculation/state/disk/filter/flush.h"
#include "speculation/state/disk/put.h"
#include "speculation/state/disk/session/report.h"
#include "speculation/state/disk/session/session.h"

uint64_t spec_disk_next_mark(void)
{
    return session_journal() ? journal_status(session_journal()).next : 0;
}

static bool put_check_storage(Error **errp)
{
    g_autoptr(SpeculationStorageError) error = report_current_error();

    if (error) {
        error_setg(errp, "storage fails for '%s': %s", error->file,
                   error->reason);
    }
    return !error;
}

bool spec_disk_put(JournalRequest *write, Error **errp)
{
    Journal *journal = session_journal();

    while (write->length) {
        JournalRequest part = *write;

        if (journal_status(journal).full) {
            error_setg(errp, "the disks differ by more than the journal can "
                             "hold. Give it room, or a larger journal-size");
            return false;
        }
        if (!put_check_storage(errp)) {
            return false;
        }
        if (journal_route(journal, &part, true) != JOURNAL_ROUTE_APPEND) {
            break;
        }
        if (part.action == JOURNAL_WRITE) {
            part.length = MIN(part.length, journal_max_write(journal));
            part.data = g_memdup2(part.data, part.length);
            write->data = (uint8_t *)write->data + part.length;
        }
        journal_append(journal, &part);
        if (!changes_are_queued()) {
            changes_add((BlockRange){ part.disk, part.offset, part.length });
        }
        write->offset += part.length;
        write->length -= part.length;
    }
    return true;
}

bool spec_disk_keep_whole(bool wanted)
{
    JournalStatus status;

    session_need_replay(wanted);
    if (!wanted) {
        session_await_images();
    }
    if (!session_journal()) {
        return true;
    }
    status = journal_status(session_journal());
    return !status.through || status.misplaced;
}

void spec_disk_put_flush(void)
{
    if (session_io()) {
        flush_unseen(session_io());
    }
}

bool spec_disk_is_in_images(uint64_t mark)
{
    return !session_journal() || journal_reach(session_journal(), mark);
}

bool spec_disk_check_steady(Error **errp)
{
    if (session_is_frozen()) {
        error_setg(errp, "the guest's file systems are frozen. Thaw them");
        return false;
    }
    return put_check_storage(errp);
}
