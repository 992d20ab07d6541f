/* SPDX-License-Identifier: GPL-2.0-or-later */
/* All that a guest must find the same after a takeover.  BQL. */
#ifndef SPECULATION_FEATURES_REPLICA_IDENTITY_SAME_VM_H
#define SPECULATION_FEATURES_REPLICA_IDENTITY_SAME_VM_H

#include "speculation/features/replica/identity/description.h"

Description *same_vm_describe(void);

/*
 * Has a VM that has never run take over what QEMU derived from the host and
 * the media of @primary.  Fails, names them and changes nothing if differences
 * would remain.
 */
bool same_vm_become(const Description *primary, Error **errp);

#endif
