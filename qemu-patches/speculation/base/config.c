/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The properties of -object speculation, and whether it is there. */
#include "qemu/osdep.h"
#include "qapi/error.h"
#include "speculation/base/config.h"

const SpecConfig *spec_config;
bool spec_is_exiting;

bool spec_qmp_check_object(Error **errp)
{
    if (!spec_config) {
        error_setg(errp, "This VM does not speculate. Start it with "
                         "-object speculation,id=spec");
        return false;
    }
    /* A command under way still runs after the disks have closed. */
    if (spec_is_exiting) {
        error_setg(errp, "QEMU is exiting, and has dropped what was open");
        return false;
    }
    return true;
}
