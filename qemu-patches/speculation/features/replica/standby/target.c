/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Where a standby puts its epochs. */
#include "qemu/osdep.h"
#include "qemu/units.h"
#include "speculation/features/replica/contents/machine-state.h"
#include "speculation/features/replica/contents/ram-stream.h"
#include "speculation/features/replica/standby/target.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/disk/stream.h"

/* Disk writes beyond the journal's size that one epoch may bring. */
#define DISK_SLACK (2 * GiB)

static struct {
    GPtrArray *rams;
    EpochBlock *blocks; /* the RAM blocks, and then the machine's state */
    uint64_t *disk_sizes;
    PageStage *stage;
    bool has_ram;
} target;

static EpochBlock *target_state_block(void)
{
    return &target.blocks[target.rams->len];
}

void target_open(void)
{
    if (target.rams) {
        return;
    }
    target.rams = spec_ram_list();
    target.blocks = g_new(EpochBlock, target.rams->len + 1);
    for (guint i = 0; i < target.rams->len; i++) {
        SpecRam *ram = target.rams->pdata[i];

        target.blocks[i] = (EpochBlock){ ram->host, ram->pages };
    }
    *target_state_block() = (EpochBlock){
        .host = g_malloc0(MACHINE_STATE_MAX_BYTES),
        .pages = MACHINE_STATE_MAX_BYTES / POOL_PAGE_SIZE,
    };
    target.disk_sizes = g_new(uint64_t, spec_disk_stream_count());
    target_measure_disks();
}

void target_close(void)
{
    g_clear_pointer(&target.stage, page_stage_free);
    g_free(target_state_block()->host);
    g_free(target.blocks);
    g_free(target.disk_sizes);
    g_ptr_array_unref(target.rams);
    memset(&target, 0, sizeof(target));
}

void target_measure_disks(void)
{
    for (uint32_t disk = 0; disk < spec_disk_stream_count(); disk++) {
        target.disk_sizes[disk] = spec_disk_stream_size(disk);
    }
}

EpochReceiver *target_new_receiver(void)
{
    g_autoptr(SpeculationJournalInfo) journal = spec_disk_query();
    EpochTarget limits = {
        .blocks = target.blocks,
        .block_count = target.rams->len + 1,
        .disk_sizes = target.disk_sizes,
        .disk_count = spec_disk_stream_count(),
        .max_bytes = journal ? journal->size + DISK_SLACK : 0,
    };

    for (size_t i = 0; i < limits.block_count; i++) {
        /* Each page once, with the overhead of its record. */
        limits.max_bytes += target.blocks[i].pages * (POOL_PAGE_SIZE + 128);
    }
    return epoch_receiver_new(&limits);
}

bool target_has_ram(void)
{
    return target.has_ram;
}

void target_clear_ram(void)
{
    g_clear_pointer(&target.stage, page_stage_free);
    for (guint i = 0; i < target.rams->len; i++) {
        SpecRam *ram = target.rams->pdata[i];
        size_t size = ram->pages * POOL_PAGE_SIZE;

        if (ram_block_discard_range(ram->block, 0, size)) {
            memset(ram->host, 0, size);
        }
    }
    g_free(target_state_block()->host);
    target_state_block()->host = g_malloc0(MACHINE_STATE_MAX_BYTES);
    target.has_ram = true;
}

GPtrArray *target_apply(EpochReceiver *receiver, bool aside, uint64_t *pages)
{
    if (aside) {
        target.stage = target.stage ?: page_stage_new();
    } else {
        g_clear_pointer(&target.stage, page_stage_commit);
    }
    return epoch_apply(receiver, target.stage, pages);
}

uint64_t target_hash_ram(void)
{
    return ram_stream_hash(target.rams, 0);
}

const uint8_t *target_machine_state(void)
{
    return target_state_block()->host;
}
