/* SPDX-License-Identifier: GPL-2.0-or-later */
/* All that a guest must find the same where it goes on.  BQL. */
#ifndef SPECULATION_STATE_IDENTITY_SAME_VM_H
#define SPECULATION_STATE_IDENTITY_SAME_VM_H

#include "speculation/state/identity/description.h"

/* Where a guest goes on. */
typedef enum Successor {
    SUCCESSOR_STANDBY,
    SUCCESSOR_FORK,   /* has a UUID and a journal of its own */
    SUCCESSOR_ITSELF, /* the same, and has run: its CPUs cannot change */
} Successor;

Description *same_vm_describe(Successor successor);

/* NULL unless @blk has a read-only medium. */
char *same_vm_describe_medium(BlockBackend *blk);

/*
 * Fails and names the differences that would remain if this VM took over what
 * QEMU derived from the host and the media of @primary.
 */
bool same_vm_check(const Description *primary, Successor successor,
                   Error **errp);

/* The same, and takes that over unless it fails. */
bool same_vm_become(const Description *primary, Successor successor,
                    Error **errp);

#endif
