/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The head of a point: all of it but RAM and disks, and a description of the VM
 * that it fits.  It is whole blocks, and is untrusted.  BQL, unless noted.
 */
#ifndef SPECULATION_FEATURES_HISTORY_KEEP_HEAD_H
#define SPECULATION_FEATURES_HISTORY_KEEP_HEAD_H

#include "speculation/features/history/archive/points.h"
#include "speculation/state/identity/same-vm.h"
#include "speculation/timeline/checkpoint.h"

#define HEAD_MAX_BYTES (64 * 1024 * 1024)

void head_init(void);

/* The VM's own description, as a head has it. */
GBytes *head_own_description(void);

GBytes *head_encode(const Checkpoint *checkpoint);

/* The host's time of day at @checkpoint. */
int64_t head_time_us(const Checkpoint *checkpoint);

/* Its blocks are in this space.  Any thread. */
uint32_t head_space(Store *store);

/* Waits for storage.  Any thread. */
GBytes *head_read(const Pin *point, Error **errp);

/* Fails unless the VM can go on from it, as @successor. */
bool head_check(GBytes *head, Successor successor, Error **errp);

/*
 * Makes the VM that successor.  The result's clocks are as if the guest had
 * gone on until now.
 */
Checkpoint *head_decode(GBytes *head, Successor successor, Error **errp);

#endif
