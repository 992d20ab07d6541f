/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Sets, reads and clears the flags of images. */
#include "qemu/osdep.h"

#include <sys/xattr.h>

#include "block/block_int.h"
#include "block/qcow2.h"
#include "block/thread-pool.h"
#include "qapi/error.h"
#include "qapi/qapi-commands-speculation-disk.h"
#include "qobject/qdict.h"
#include "speculation/state/disk/image/flag.h"
#include "system/block-backend.h"

#define XATTR "user.specvm.marker"
#define MAX_XATTR_BYTES 16384

/*
 * With the bit, the upper half of qcow2's compatible features has the start of
 * the session's name.  Both are in one sector, so they change together.
 */
#define TAG_SHIFT 32
#define TAG_BITS 32

static uint32_t flag_tag_of(const char *session)
{
    g_autofree char *start = g_strndup(session, TAG_BITS / 4);

    return g_ascii_strtoull(start, NULL, 16);
}

/* NULL unless @bs is qcow2 of a version that has feature bits. */
static BDRVQcow2State *flag_qcow2_state(BlockDriverState *bs)
{
    BDRVQcow2State *s = bs && bs->drv == &bdrv_qcow2 ? bs->opaque : NULL;

    return s && s->qcow_version >= 3 ? s : NULL;
}

static bool flag_has_bit(BlockDriverState *bs)
{
    BDRVQcow2State *s = flag_qcow2_state(bs);

    return s && (s->incompatible_features & QCOW2_INCOMPAT_JOURNAL);
}

bool flag_has_foreign_bit(BlockDriverState *bs, const char *session)
{
    return flag_has_bit(bs) &&
           (!session ||
            flag_qcow2_state(bs)->compatible_features >> TAG_SHIFT !=
                flag_tag_of(session));
}

static JournalMarker *flag_parse_marker(const char *text, ssize_t length)
{
    return length > 0 ? journal_marker_parse(text, length) : NULL;
}

JournalMarker *flag_read_marker(const char *path)
{
    g_autofree char *text = g_malloc(MAX_XATTR_BYTES);

    return flag_parse_marker(text,
                             getxattr(path, XATTR, text, MAX_XATTR_BYTES));
}

bool flag_has_own_bit(const ImageFlag *flag, const char *session)
{
    return flag_has_bit(flag->qcow2) &&
           !flag_has_foreign_bit(flag->qcow2, session);
}

bool flag_is_set_by(const ImageFlag *flag, const char *session)
{
    g_autofree char *text = g_malloc(MAX_XATTR_BYTES);
    g_autoptr(JournalMarker) marker = flag_parse_marker(
        text, fgetxattr(flag->fd, XATTR, text, MAX_XATTR_BYTES));

    return (marker && !strcmp(marker->session, session)) ||
           flag_has_own_bit(flag, session);
}

ImageFlag *flag_new(const Image *image)
{
    ImageFlag *flag = g_new0(ImageFlag, 1);

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    flag->fd = -1;
    if (image->kind == JOURNAL_DISK_TEMPORARY) {
        return flag;
    }
    flag->qcow2 = image->bs;
    while (flag->qcow2 && !flag_qcow2_state(flag->qcow2)) {
        flag->qcow2 = bdrv_primary_bs(flag->qcow2);
    }
    if (image->kind == JOURNAL_DISK_FILE) {
        flag->fd = qemu_open_old(image->path, O_RDONLY);
        /* Unlike a read, this also finds out whether we may write them. */
        flag->has_xattrs =
            fremovexattr(flag->fd, XATTR ".absent") && errno == ENODATA;
    }
    return flag;
}

void flag_free(ImageFlag *flag)
{
    if (flag->fd >= 0) {
        qemu_close(flag->fd);
    }
    g_free(flag->marker);
    g_free(flag);
}

void flag_set_marker(ImageFlag *flag, const JournalMarker *marker)
{
    flag->marker = journal_marker_format(marker);
    flag->tag = flag_tag_of(marker->session);
}

static int flag_set_xattr(void *opaque)
{
    ImageFlag *flag = opaque;

    return fsetxattr(flag->fd, XATTR, flag->marker, strlen(flag->marker), 0) ||
                   fsync(flag->fd)
               ? -errno
               : 0;
}

static int flag_clear_xattr(void *opaque)
{
    ImageFlag *flag = opaque;

    return (fremovexattr(flag->fd, XATTR) && errno != ENODATA) ||
                   fsync(flag->fd)
               ? -errno
               : 0;
}

/* Also if the header should say so already: the last try may have failed. */
static int GRAPH_RDLOCK flag_write_bit(ImageFlag *flag, bool set)
{
    BDRVQcow2State *s = flag->qcow2->opaque;

    s->incompatible_features = deposit64(s->incompatible_features,
                                         QCOW2_INCOMPAT_JOURNAL_BITNR, 1, set);
    s->compatible_features = deposit64(s->compatible_features, TAG_SHIFT,
                                       TAG_BITS, set ? flag->tag : 0);
    return qcow2_update_header(flag->qcow2);
}

int coroutine_fn flag_co_set(ImageFlag *flag, bool set)
{
    BDRVQcow2State *s = flag_qcow2_state(flag->qcow2);
    int ret = 0;

    if (s) {
        QEMU_LOCK_GUARD(&s->lock);
        ret = flag_write_bit(flag, set);
    }
    if (ret >= 0 && flag->has_xattrs) {
        ret = thread_pool_submit_co(set ? flag_set_xattr : flag_clear_xattr,
                                    flag);
    }
    return ret;
}

/* Giving up the writes */

static bool flag_discard(BlockBackend *blk, Error **errp)
{
    g_autoptr(Image) image = image_new(blk_bs(blk));
    ImageFlag *flag = flag_new(image);
    int ret = 0;

    GRAPH_RDLOCK_GUARD_MAINLOOP();
    if (flag_has_bit(flag->qcow2)) {
        ret = flag_write_bit(flag, false);
        ret = ret < 0 ? ret : bdrv_flush(flag->qcow2);
    }
    if (ret >= 0 && flag->has_xattrs) {
        ret = flag_clear_xattr(flag);
    }
    if (ret >= 0 && image->kind == JOURNAL_DISK_FILE) {
        ret = journal_marker_remove(image->path);
    }
    if (ret < 0) {
        error_setg_errno(errp, -ret, "cannot unmark '%s'", image->path);
    }
    flag_free(flag);
    return ret >= 0;
}

/* Needs no key, and opens no other file that the image names. */
static BlockBackend *flag_open(const char *name, const char *format, int flags,
                               Error **errp)
{
    QDict *options = qdict_new();

    qdict_put_str(options, "driver", format);
    return blk_new_open(name, NULL, options,
                        flags | BDRV_O_NO_BACKING | BDRV_O_NO_IO, errp);
}

void qmp_speculation_discard_marks(const char *image, const char *session,
                                   Error **errp)
{
    BlockBackend *blk = flag_open(image, "qcow2", 0, NULL);
    /* A guest can make its raw image look like qcow2, which is left alone. */
    const char *format = blk && flag_has_bit(blk_bs(blk)) ? "qcow2" : "raw";
    bool is_others =
        blk && session && flag_has_foreign_bit(blk_bs(blk), session);

    blk_unref(blk);
    if (is_others) {
        return;
    }
    blk = flag_open(image, format, BDRV_O_RDWR, errp);
    if (blk &&
        !blk_set_perm(blk, BLK_PERM_WRITE, BLK_PERM_CONSISTENT_READ, errp)) {
        flag_discard(blk, errp);
    }
    blk_unref(blk);
}
