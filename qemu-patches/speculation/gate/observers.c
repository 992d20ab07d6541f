/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Those who follow what happens at the gate. */
#include "qemu/osdep.h"
#include "speculation/gate/internal.h"

GateObservers gate_observers;

void spec_gate_observe(SpecGateObserver *observer)
{
    QSLIST_INSERT_HEAD(&gate_observers, observer, next);
}
