/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Where the journal's file is. */
#include "qemu/osdep.h"

#include "qapi/error.h"
#include "speculation/base/config.h"
#include "speculation/core/journal/store/marker.h"
#include "speculation/state/disk/image/image.h"
#include "speculation/state/disk/session/location.h"
#include "system/block-backend.h"
#include "system/runstate.h"

static char *journal_path;

/* Like the paths of images, so that one can be told relative to the other. */
static char *location_resolve(const char *path)
{
    g_autofree char *folder = g_path_get_dirname(path);
    g_autofree char *name = g_path_get_basename(path);
    g_autofree char *real_folder = realpath(folder, NULL);

    return realpath(path, NULL)
               ?: g_build_filename(real_folder ?: folder, name, NULL);
}

/* Beside the first writable image, unless a crash has left one elsewhere. */
static char *location_default(void)
{
    g_autoptr(GPtrArray) images = image_list_roots();
    g_autofree char *first = NULL;

    for (unsigned i = 0; i < images->len; i++) {
        Image *image = images->pdata[i];
        g_autofree char *marker = journal_marker_path(image->path);
        g_autofree char *path =
            g_strconcat(image->path, ".specvm-journal", NULL);

        if (image->kind != JOURNAL_DISK_FILE) {
            continue;
        }
        if (g_file_test(marker, G_FILE_TEST_EXISTS) &&
            g_file_test(path, G_FILE_TEST_EXISTS)) {
            return g_steal_pointer(&path);
        }
        if (!first) {
            first = g_steal_pointer(&path);
        }
    }
    return g_steal_pointer(&first);
}

const char *location_choose(void)
{
    /* A fork's disks end with it, whatever stands in for them at first. */
    if (!journal_path && (spec_config->journal || !spec_config->fork)) {
        journal_path = spec_config->journal
                           ? location_resolve(spec_config->journal)
                           : location_default();
    }
    return journal_path;
}

const char *location_path(void)
{
    return journal_path;
}

bool location_check_disks(GPtrArray *backends, Error **errp)
{
    if (location_choose() ||
        (spec_config->fork && runstate_check(RUN_STATE_PRELAUNCH))) {
        return true;
    }
    for (unsigned i = 0; i < backends->len; i++) {
        g_autoptr(Image) image = image_new(blk_bs(backends->pdata[i]));

        if (image->kind != JOURNAL_DISK_TEMPORARY) {
            error_setg(errp,
                       "disk '%s' is no local file to put a journal beside. "
                       "Add journal=PATH to the speculation object. If the VM "
                       "crashed with xsync, that must be the journal that it "
                       "had, which holds the disk's last writes",
                       image->path);
            return false;
        }
    }
    return true;
}

bool location_check_access(Error **errp)
{
    g_autofree char *folder = g_path_get_dirname(journal_path);

    if (access(journal_path, R_OK | W_OK) &&
        (errno != ENOENT || access(folder, W_OK))) {
        error_setg(errp,
                   "journal '%s' cannot be written: %s. Create its folder for "
                   "QEMU's user, or run 'specvm enable' on this host",
                   journal_path, strerror(errno));
        return false;
    }
    return true;
}
