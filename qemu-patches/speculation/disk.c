/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Until disks have their journal, a VM with writable disks cannot speculate. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "system/block-backend.h"
#include "disk.h"

void spec_disk_init(void)
{
}

bool spec_disk_can_begin(Error **errp)
{
    for (BlockBackend *blk = NULL; (blk = blk_all_next(blk));) {
        if (blk_get_attached_dev(blk) && blk_is_inserted(blk) &&
            blk_is_writable(blk)) {
            error_setg(errp, "Writable disks cannot be rolled back");
            return false;
        }
    }
    return true;
}

void spec_disk_set_checkpointing(bool checkpointing)
{
}

void spec_disk_begin(uint64_t id)
{
}

void spec_disk_commit(uint64_t id)
{
}

void spec_disk_abort(uint64_t id)
{
}

bool spec_disk_prepare_migration(Error **errp)
{
    return true;
}

void spec_disk_shutdown(void)
{
}

SpeculationJournalInfo *spec_disk_query(void)
{
    return NULL;
}
