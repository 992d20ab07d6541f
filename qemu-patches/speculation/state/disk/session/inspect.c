/* SPDX-License-Identifier: GPL-2.0-or-later */
/* speculation-inspect-journal: the reader's findings, for tools. */
#include "qemu/osdep.h"

#include "qapi/qapi-commands-speculation-disk.h"
#include "speculation/core/journal/store/file.h"
#include "speculation/core/journal/store/marker.h"
#include "speculation/core/journal/store/scan.h"
#include "speculation/state/disk/session/report.h"

static SpeculationJournalDisk *inspect_disk(const JournalScan *scan,
                                            uint32_t index)
{
    static const SpeculationJournalDiskKind kinds[] = {
        [JOURNAL_DISK_FILE] = SPECULATION_JOURNAL_DISK_KIND_FILE,
        [JOURNAL_DISK_ADDRESS] = SPECULATION_JOURNAL_DISK_KIND_ADDRESS,
        [JOURNAL_DISK_TEMPORARY] = SPECULATION_JOURNAL_DISK_KIND_TEMPORARY,
    };
    JournalDisk *disk = journal_disk(&scan->header, index);
    SpeculationJournalDisk *info = g_new(SpeculationJournalDisk, 1);

    *info = (SpeculationJournalDisk){
        .index = index,
        .kind = kinds[disk->kind],
        .name = g_strdup(disk->name),
        .format = g_strdup(disk->format),
        .location = g_strdup(disk->location),
        .size = disk->size,
        .encrypted = disk->key_check,
        .records = journal_scan_count(scan, index),
    };
    return info;
}

static SpeculationJournalFile *inspect_scan(const JournalScan *scan)
{
    SpeculationJournalFile *info = g_new(SpeculationJournalFile, 1);

    *info = (SpeculationJournalFile){
        .version = scan->header.version,
        .state = scan->header.drained
                     ? SPECULATION_JOURNAL_FILE_STATE_CLEAN
                     : SPECULATION_JOURNAL_FILE_STATE_UNDRAINED,
        .session = journal_session_name(&scan->header),
        .size = JOURNAL_RING_OFFSET + scan->header.capacity,
        .records = scan->records->len,
        .uncommitted_records = scan->uncommitted,
        .torn_tail = scan->torn,
    };
    for (unsigned i = 0; i < scan->records->len; i++) {
        info->bytes += journal_record_data_bytes(
            &g_array_index(scan->records, JournalRecord, i));
    }
    for (unsigned i = scan->header.disks->len; i; i--) {
        QAPI_LIST_PREPEND(info->disks, inspect_disk(scan, i - 1));
    }
    return info;
}

SpeculationJournalFile *qmp_speculation_inspect_journal(const char *path,
                                                        Error **errp)
{
    g_autoptr(GError) error = NULL;
    JournalFile *file = journal_file_open(path, JOURNAL_ACCESS_READ, &error);
    g_autoptr(JournalScan) scan = file ? journal_scan(file, &error) : NULL;

    journal_file_close(file);
    if (!scan) {
        report_journal_error(path, error, errp);
        return NULL;
    }
    return inspect_scan(scan);
}
