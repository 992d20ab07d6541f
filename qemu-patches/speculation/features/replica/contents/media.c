/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The CDs of a primary and of its standby. */
#include "qemu/osdep.h"
#include <xxhash.h>
#include "block/block_int.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-block.h"
#include "qemu/error-report.h"
#include "system/block-backend.h"
#include "speculation/features/replica/contents/media.h"
#include "speculation/state/disk/disk.h"
#include "speculation/state/identity/same-vm.h"

static bool media_has_drive(BlockBackend *blk)
{
    return blk_get_attached_dev(blk) && blk_dev_has_tray(blk);
}

/* Of the drive, and of what is in it. */
static uint64_t media_hash(BlockBackend *blk)
{
    g_autofree char *drive = blk_get_attached_dev_id(blk);
    g_autofree char *medium = same_vm_describe_medium(blk);
    g_autofree char *both = g_strjoin("\n", drive, medium, NULL);

    return XXH3_64bits(both, strlen(both));
}

void media_encode(GByteArray *state)
{
    static GByteArray *hashes;
    static uint64_t generation;

    /* This reads each medium, which is too slow for each epoch. */
    if (!hashes || generation != spec_disk_generation()) {
        generation = spec_disk_generation();
        hashes = g_byte_array_set_size(hashes ?: g_byte_array_new(), 0);
        for (BlockBackend *blk = NULL; (blk = blk_all_next(blk));) {
            if (media_has_drive(blk)) {
                bytes_append(hashes, media_hash(blk), 8);
            }
        }
    }
    bytes_append(state, hashes->len / 8, 4);
    g_byte_array_append(state, hashes->data, hashes->len);
}

static bool media_lists(ByteReader list, uint64_t hash)
{
    for (uint32_t left = bytes_get(&list, 4); left && !list.overrun; left--) {
        if (bytes_get(&list, 8) == hash) {
            return true;
        }
    }
    return false;
}

void media_eject_others(ByteReader *reader)
{
    for (BlockBackend *blk = NULL; (blk = blk_all_next(blk));) {
        g_autofree char *drive = NULL;

        if (media_has_drive(blk) && !media_lists(*reader, media_hash(blk))) {
            drive = blk_get_attached_dev_id(blk);
            warn_report("speculation: the primary had another medium in '%s', "
                        "which is empty now. Insert that one again",
                        drive);
            qmp_eject(NULL, drive, true, true, &error_warn);
        }
    }
}
