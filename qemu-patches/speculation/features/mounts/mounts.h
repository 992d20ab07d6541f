/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The mount source: output waits until the guest's agent has synced its xsync
 * mounts, and that sync is durable.  Call with the BQL.
 */
#ifndef SPECULATION_FEATURES_MOUNTS_MOUNTS_H
#define SPECULATION_FEATURES_MOUNTS_MOUNTS_H

#include "qapi/qapi-types-speculation.h"

/* It becomes a source only in a VM with the specvm-pci device. */
void spec_mounts_init(void);

/* NULL without the device. */
SpeculationMountsInfo *spec_mounts_query(void);

#endif
