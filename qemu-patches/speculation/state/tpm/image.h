/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The TPM's image: a small disk beside the journal, which the guest does not
 * see.  It holds the permanent state, or nothing.  docs/tpm.md has the format.
 */
#ifndef SPECULATION_STATE_TPM_IMAGE_H
#define SPECULATION_STATE_TPM_IMAGE_H

#include "system/block-backend.h"

/*
 * Opens it as the disk of @owner, and creates it if need be.  Without a @path
 * it is a fork's placeholder.  Its requests go on through a drain.
 */
BlockBackend *tpm_image_open(const char *path, DeviceState *owner,
                             Error **errp);

/* Before its first use, and after the journal has been replayed into it. */
bool tpm_image_take(BlockBackend *blk, Error **errp);

/* Empty if it holds nothing.  @is_foreign is set if another VM has put it. */
GBytes *coroutine_mixed_fn tpm_image_read(BlockBackend *blk, bool *is_foreign,
                                          Error **errp);

/* A crash leaves @state, which may be NULL, or the one before. */
bool coroutine_mixed_fn tpm_image_write(BlockBackend *blk, GBytes *state,
                                        Error **errp);

#endif
