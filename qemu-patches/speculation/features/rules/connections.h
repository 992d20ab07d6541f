/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The VM's connections that run ahead: core/net/early-flows.h.  With the BQL. */
#ifndef SPECULATION_FEATURES_RULES_CONNECTIONS_H
#define SPECULATION_FEATURES_RULES_CONNECTIONS_H

#include "speculation/core/net/early-flows.h"

void spec_connections_init(void);

EarlyFlows *spec_connections(void);
int64_t spec_connections_now_ms(void);

/* Has the table see to its resets soon. */
void spec_connections_wake(void);

/* Fails if the guest would go on elsewhere with a doomed connection. */
bool spec_connections_can_migrate(Error **errp);

#endif
