/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Predictions: the guest's calls, as the rest of the subsystem sees them.
 * Call with the BQL.
 */
#ifndef SPECULATION_FEATURES_PREDICT_PREDICT_H
#define SPECULATION_FEATURES_PREDICT_PREDICT_H

#include "qapi/qapi-types-speculation-predict.h"

/* Serves the calls of the specvm-pci device, if the VM gets one. */
void spec_predict_init(void);

/*
 * Undoes the open predictions, whose calls then wait for their real answers.
 * The operator's own work must not share their fate.  Main loop only.
 */
void spec_predict_withdraw(void);

/* NULL unless enabled. */
SpeculationPredictionsInfo *spec_predict_query(void);

#endif
