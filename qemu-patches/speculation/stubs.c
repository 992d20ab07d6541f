/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The hooks in files that QEMU's tools and tests link too. */
#include "qemu/osdep.h"
#include "hooks.h"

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
