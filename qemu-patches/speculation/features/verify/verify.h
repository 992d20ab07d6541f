/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Verification, as the rest of the subsystem sees it.  It outlives its
 * controller, and ends only when somebody says so.  Call with the BQL.
 */
#ifndef SPECULATION_FEATURES_VERIFY_VERIFY_H
#define SPECULATION_FEATURES_VERIFY_VERIFY_H

#include "qapi/qapi-types-speculation-verify.h"

void spec_verify_init(void);

bool spec_verify_is_on(void);

/* For what needs all so far to pass.  Fails if there is no controller. */
bool spec_verify_hurry_all(const char *action, Error **errp);

/* A standby takes a controller, but has nothing to show it yet. */
void spec_verify_set_standby(bool standby);

/* This standby takes over from a primary that was verified. */
void spec_verify_inherit(void);

/* Before a stopped VM starts.  Fails if it needs an interval and gets none. */
bool spec_verify_prepare_run(Error **errp);

/* NULL unless it is on. */
SpeculationVerificationInfo *spec_verify_query(void);

#endif
