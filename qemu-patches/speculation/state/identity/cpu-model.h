/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What the guest sees of its x86 CPUs, beyond their properties.  BQL. */
#ifndef SPECULATION_STATE_IDENTITY_CPU_MODEL_H
#define SPECULATION_STATE_IDENTITY_CPU_MODEL_H

#include "speculation/state/identity/description.h"

/* With @primary, as they would be after cpu_model_adopt(). */
void cpu_model_describe(Description *description, const Description *primary);

/*
 * Gives vCPUs that have never run the model of @primary, which has matched.
 * @changed says that their properties have changed already.
 */
void cpu_model_adopt(const Description *primary, bool changed);

#endif
