/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A change to a disk, on its way to a standby. */
#ifndef SPECULATION_CORE_JOURNAL_DISK_WRITE_H
#define SPECULATION_CORE_JOURNAL_DISK_WRITE_H

#include "speculation/core/journal/store/io.h"

/* Longer writes are split. */
#define DISK_WRITE_MAX_DATA (512 * 1024)

/* One allocation; free it with g_free(). */
typedef struct DiskWrite {
    uint32_t disk;
    JournalAction action; /* one that a record can have */
    uint64_t offset;
    uint64_t length;
    uint8_t data[]; /* @length bytes for JOURNAL_WRITE, else none */
} DiskWrite;

/* Of an array of them. */
static inline uint64_t disk_writes_data_bytes(const GPtrArray *writes)
{
    uint64_t bytes = 0;

    for (guint i = 0; i < writes->len; i++) {
        const DiskWrite *write = writes->pdata[i];

        bytes += write->action == JOURNAL_WRITE ? write->length : 0;
    }
    return bytes;
}

#endif
