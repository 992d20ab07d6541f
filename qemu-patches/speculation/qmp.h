/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What all QMP commands of the subsystem share. */
#ifndef SPECULATION_QMP_H
#define SPECULATION_QMP_H

/* Fails without the speculation object, and once QEMU is exiting. */
bool spec_qmp_check_object(Error **errp);

#endif
