/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * All of the VM but RAM and disks, as the bytes that a standby keeps until it
 * takes over.  They travel as the pages of one more block.  BQL.
 */
#ifndef SPECULATION_FEATURES_REPLICA_CONTENTS_MACHINE_STATE_H
#define SPECULATION_FEATURES_REPLICA_CONTENTS_MACHINE_STATE_H

#include "speculation/timeline/checkpoint.h"

#define MACHINE_STATE_MAX_BYTES (64 * 1024 * 1024)

/* Whole pages. */
GByteArray *machine_state_encode(const Checkpoint *checkpoint);

/*
 * Whether @state would load, given the RAM that goes with it.  If not, the VM
 * is fit only to quit.  With rollback=off, RAM could not be put back, and the
 * devices are not tried.
 */
bool machine_state_try(const uint8_t *state, Error **errp);

/*
 * Loads @state, of MACHINE_STATE_MAX_BYTES, into a VM that has never run, and
 * starts it with its clocks as they were @elapsed_ns after it was encoded.
 */
bool machine_state_take_over(const uint8_t *state, int64_t elapsed_ns,
                             Error **errp);

#endif
