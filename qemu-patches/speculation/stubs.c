/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The hooks in files that QEMU's tools and tests link too. */
#include "qemu/osdep.h"
#include "qapi/qmp-registry.h"
#include "speculation/disk-hooks.h"
#include "speculation/hooks.h"
#include "speculation/monitor-hooks.h"
#include "speculation/nbd-hooks.h"

QEMUFile *speculation_state_file;

bool speculation_put_array(QEMUFile *f, const struct VMStateField *field,
                           void *elements, int count, int size)
{
    g_assert_not_reached();
}

bool speculation_get_array(QEMUFile *f, const struct VMStateField *field,
                           void *elements, int count, int size)
{
    g_assert_not_reached();
}

void speculation_note_subsection(const VMStateDescription *vmsd, void *opaque)
{
    g_assert_not_reached();
}

void speculation_char_detach(struct CharBackend *be)
{
    g_assert_not_reached();
}

void speculation_char_wrap_handlers(struct CharBackend *be)
{
    g_assert_not_reached();
}

void speculation_char_set_open(struct CharBackend *be, bool open)
{
    g_assert_not_reached();
}

bool speculation_char_hold(struct CharBackend *be, const uint8_t *buf, int len)
{
    g_assert_not_reached();
}

bool speculation_check_device(DeviceState *dev, Error **errp)
{
    return true;
}

bool speculation_hold_event(int event, QDict *message)
{
    return false;
}

void coroutine_mixed_fn speculation_run_qmp(const QmpCommand *command,
                                            QDict *args, QObject **ret,
                                            Error **errp)
{
    command->fn(args, ret, errp);
}

bool spec_disk_check_whole(BlockDriverState *bs, Error **errp)
{
    return true;
}

int coroutine_fn spec_disk_co_before_write(BlockBackend *blk, int64_t offset,
                                           int64_t bytes, bool has_data)
{
    return 0;
}

NBDUnflushed *nbd_unflushed_new(void)
{
    return NULL;
}

void nbd_unflushed_free(NBDUnflushed *unflushed)
{
    g_assert_not_reached();
}

bool nbd_unflushed_is_full(NBDUnflushed *unflushed)
{
    g_assert_not_reached();
}

NBDKeptRequest *nbd_unflushed_begin(NBDUnflushed *unflushed,
                                    const NBDRequest *request,
                                    QEMUIOVector *data)
{
    g_assert_not_reached();
}

void nbd_unflushed_end(NBDUnflushed *unflushed, NBDKeptRequest *kept,
                       int result)
{
    g_assert_not_reached();
}

bool coroutine_fn nbd_unflushed_co_resend(NBDUnflushed *unflushed,
                                          BlockDriverState *bs, QIOChannel *ioc,
                                          NBDMode mode)
{
    g_assert_not_reached();
}
