/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Early release of the packets of NICs, for the device.  Call with the BQL. */
#ifndef SPECULATION_FEATURES_HINTS_FLOWS_H
#define SPECULATION_FEATURES_HINTS_FLOWS_H

#include "migration/vmstate.h"
#include "qapi/qapi-types-speculation.h"
#include "speculation/core/gate/marks.h"

/* For a standby: the connections that it must reset if it takes over. */
extern const VMStateInfo flows_vmstate_info;

void flows_init(void);

/* While hints are not enabled, every packet takes the VM's marks. */
void flows_set_enabled(bool enabled);

/* As hints_raise_floor().  Any thread. */
void flows_raise_floor(MarkSource source, uint64_t mark);

/* The guest runs again after a load that was no rollback. */
void flows_loaded(void);

/* Fills in all but the state. */
void flows_query(SpeculationHintsInfo *info);

#endif
