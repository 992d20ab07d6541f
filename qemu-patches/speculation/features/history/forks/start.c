/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Tells how this QEMU was started, for whoever starts its forks. */
#include "qemu/osdep.h"
#include "block/block_int.h"
#include "qapi/qapi-commands-speculation-history.h"
#include "system/block-backend.h"
#include "speculation/base/config.h"
#include "speculation/disk-hooks.h"
#include "speculation/state/disk/disks.h"
#include "speculation/state/disk/image/image.h"

static strList *start_arguments(void)
{
    g_autofree char *words = NULL;
    strList *list = NULL, **tail = &list;
    gsize length = 0;

    g_file_get_contents("/proc/self/cmdline", &words, &length, NULL);
    for (gsize at = 0; at < length; at += strlen(words + at) + 1) {
        QAPI_LIST_APPEND(tail, g_strdup(words + at));
    }
    return list;
}

SpeculationStartInfo *qmp_query_speculation_start(Error **errp)
{
    g_autoptr(GPtrArray) backends = disks_list();
    SpeculationStartDiskList **tail;
    SpeculationStartInfo *info;

    if (!spec_qmp_check_object(errp)) {
        return NULL;
    }
    info = g_new0(SpeculationStartInfo, 1);
    info->arguments = start_arguments();
    info->folder = g_strdup(image_start_folder());
    tail = &info->disks;
    for (guint i = 0; i < backends->len; i++) {
        BlockBackend *blk = backends->pdata[i];
        BlockDriverState *bs = spec_disk_image_of(blk_bs(blk));
        SpeculationStartDisk *disk = g_new(SpeculationStartDisk, 1);

        *disk = (SpeculationStartDisk){
            .device = blk_get_attached_dev_id(blk),
            .drive = *blk_name(blk) ? g_strdup(blk_name(blk)) : NULL,
            .node = g_strdup(bdrv_get_node_name(bs)),
            .size = bs->total_sectors * BDRV_SECTOR_SIZE,
        };
        QAPI_LIST_APPEND(tail, disk);
    }
    return info;
}
