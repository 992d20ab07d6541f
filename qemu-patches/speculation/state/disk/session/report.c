/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Error messages, and the storage error that the VM waits for. */
#include "qemu/osdep.h"

#include "qapi/clone-visitor.h"
#include "qapi/error.h"
#include "qapi/qapi-events-speculation-disk.h"
#include "qapi/qapi-visit-speculation-disk.h"
#include "qemu/error-report.h"
#include "qemu/main-loop.h"
#include "speculation/base/wait.h"
#include "speculation/state/disk/session/report.h"

static const SpeculationStorageOperation operations[] = {
    [JOURNAL_OP_READ] = SPECULATION_STORAGE_OPERATION_READ,
    [JOURNAL_OP_WRITE] = SPECULATION_STORAGE_OPERATION_WRITE,
    [JOURNAL_OP_FLUSH] = SPECULATION_STORAGE_OPERATION_FLUSH,
};

static GMutex lock;
static SpeculationStorageError *current; /* under @lock */

bool report_journal_error(const char *journal, const GError *error,
                          Error **errp)
{
    error_setg(errp, "journal '%s' %s", journal, error->message);
    return false;
}

bool report_fault(const char *file, const JournalFault *fault, Error **errp)
{
    error_setg_errno(
        errp, fault->error, "cannot %s '%s'",
        SpeculationStorageOperation_str(operations[fault->operation]), file);
    return false;
}

const char *report_own_file(const char *journal, const JournalFault *fault)
{
    return fault->disk == JOURNAL_GUARD ? "the restore points" : journal;
}

SpeculationStorageError *report_describe_fault(const char *file,
                                               const JournalFault *fault)
{
    SpeculationStorageError *error = g_new(SpeculationStorageError, 1);

    *error = (SpeculationStorageError){
        .file = g_strdup(file),
        .operation = operations[fault->operation],
        .reason = g_strdup(g_strerror(fault->error)),
        .nospace = fault->error == ENOSPC || fault->error == EDQUOT,
        .recoverable = !fault->permanent,
    };
    return error;
}

static const char *report_advice(const SpeculationStorageError *error)
{
    if (error->recoverable) {
        return "The VM waits, and goes on when that is mended";
    }
    return error->operation == SPECULATION_STORAGE_OPERATION_READ
               ? "It was cut short, and the writes in it are lost. End the VM, "
                 "and run 'specvm journal discard' on it and its images"
               : "Writes that no output depends on are lost; restart the VM";
}

static void report_announce(void *opaque)
{
    g_autoptr(SpeculationStorageError) error = opaque;

    error_report("cannot %s '%s': %s. %s",
                 SpeculationStorageOperation_str(error->operation), error->file,
                 error->reason, report_advice(error));
    qapi_event_send_speculation_storage_error(error);
}

static bool report_differs(const SpeculationStorageError *error)
{
    return !current || strcmp(current->file, error->file) ||
           strcmp(current->reason, error->reason) ||
           current->operation != error->operation ||
           current->recoverable != error->recoverable;
}

void report_storage_error(SpeculationStorageError *error)
{
    g_mutex_lock(&lock);
    if (error && report_differs(error)) {
        aio_bh_schedule_oneshot(qemu_get_aio_context(), report_announce,
                                QAPI_CLONE(SpeculationStorageError, error));
    }
    if (!error != !current) {
        spec_wait_set(SPECULATION_WAIT_REASON_STORAGE_ERROR, error);
    }
    qapi_free_SpeculationStorageError(current);
    current = error;
    g_mutex_unlock(&lock);
}

SpeculationStorageError *report_current_error(void)
{
    SpeculationStorageError *copy;

    g_mutex_lock(&lock);
    copy = QAPI_CLONE(SpeculationStorageError, current);
    g_mutex_unlock(&lock);
    return copy;
}
