/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Moves a TPM's state in and out of swtpm, through its control socket.  Each
 * call waits for the answer.  BQL, while no TPM command is under way.
 */
#ifndef SPECULATION_STATE_TPM_SWTPM_H
#define SPECULATION_STATE_TPM_SWTPM_H

#include "chardev/char-fe.h"
#include "qemu/units.h"

/* The parts of the state, in the order in which swtpm takes them. */
typedef enum SwtpmPart {
    SWTPM_PERMANENT, /* what a TPM keeps without power */
    SWTPM_VOLATILE,
    SWTPM_SUSPENDED, /* only a TPM 1.2 has this */
    SWTPM_PARTS,
} SwtpmPart;

/* A TPM that is full has about 200 KiB. */
#define SWTPM_MAX_PART (508 * KiB)

/*
 * The TPM must be on.  The part may be empty.  It is encrypted if swtpm has any
 * key, and then differs at each call.
 */
GBytes *swtpm_get(CharBackend *control, SwtpmPart part, Error **errp);

bool swtpm_is_encrypted(GBytes *part);

/*
 * Switches the TPM off, and on again with @parts; after a failure it stays off.
 * Without a permanent part it keeps its own.  Without a volatile one it is as
 * after a power cut.
 */
bool swtpm_load(CharBackend *control, GBytes *const parts[SWTPM_PARTS],
                Error **errp);

/*
 * Switches the TPM off, and sees whether swtpm understands @permanent.  That
 * reaches its file only if the TPM goes on again without another.
 */
bool swtpm_offer(CharBackend *control, GBytes *permanent, Error **errp);

#endif
