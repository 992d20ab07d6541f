/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Where QEMU's TPM backends meet state/tpm/.  All need the BQL, and change
 * nothing in a VM without the speculation object.
 */
#ifndef SPECULATION_TPM_HOOKS_H
#define SPECULATION_TPM_HOOKS_H

#include "block/thread-pool.h"

struct CharBackend;
struct TPMBackend;

/* The block node of the TPM's image. */
#define SPEC_TPM_NODE "specvm-tpm"

/* The images on the command line are open, and no device has one yet. */
void spec_tpm_prepare(void);

/* The emulator backend has reached swtpm through @control. */
void spec_tpm_attach(struct TPMBackend *backend, struct CharBackend *control);

/* Ends the command that is under way, without waiting for the journal. */
void spec_tpm_finish(void);

/* A reset of the machine is about to switch the TPM off and on. */
void spec_tpm_restarting(void);

/* In the place of thread_pool_submit_aio() for a command, unless it is false.
 */
bool spec_tpm_submit(ThreadPoolFunc *run, BlockCompletionFunc *done);

#endif
