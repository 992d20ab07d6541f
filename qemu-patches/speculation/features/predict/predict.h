/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Predictions: the guest's calls, as the device and QMP see them.  Call with
 * the BQL.  Any value from the guest is safe.
 */
#ifndef SPECULATION_FEATURES_PREDICT_PREDICT_H
#define SPECULATION_FEATURES_PREDICT_PREDICT_H

#include "qapi/qapi-types-speculation-predict.h"

/* At most once.  Unless @enabled, every call is refused. */
void spec_predict_attach(PCIDevice *device, bool enabled);

/* Takes the struct specvm_call at @address, unless it has taken it before. */
void spec_predict_call(uint64_t address);

/* That call's memory is the guest's again; with 0, that of all calls. */
void spec_predict_cancel(uint64_t address);

/* The VM runs; @has_arrived, for the first time since it was loaded. */
void spec_predict_resume(bool has_arrived);

/*
 * Undoes the open predictions, whose calls then wait for their real answers.
 * The operator's own work must not share their fate.  Main loop only.
 */
void spec_predict_withdraw(void);

/* NULL unless enabled. */
SpeculationPredictionsInfo *spec_predict_query(void);

#endif
