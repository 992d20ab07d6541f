/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Connects QEMU's own writers to the guard of the disks. */
#include "qemu/osdep.h"
#include "speculation/base/config.h"
#include "speculation/disk-hooks.h"
#include "speculation/state/disk/session/guard.h"
#include "system/block-backend.h"

const SpecDiskGuard *spec_disk_guard;

int coroutine_fn spec_disk_co_before_write(BlockBackend *blk, int64_t offset,
                                           int64_t bytes, bool has_data)
{
    JournalRequest write = {
        .action = has_data ? JOURNAL_WRITE : JOURNAL_ZERO,
        .offset = offset,
        .length = bytes,
    };

    return spec_config && offset >= 0 && bytes > 0
               ? spec_disk_guard->co_write(blk, &write)
               : 0;
}

void spec_disk_before_revert(void)
{
    if (spec_config) {
        spec_disk_guard->overwrite();
    }
}
