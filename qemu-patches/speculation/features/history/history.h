/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Restore points and forks, as the rest of the subsystem sees them.  BQL. */
#ifndef SPECULATION_FEATURES_HISTORY_HISTORY_H
#define SPECULATION_FEATURES_HISTORY_HISTORY_H

/* Before the features that refuse what a keep would give way to. */
void spec_history_init(void);

/* QEMU exits.  One comes before the journal is drained, and one after. */
void spec_history_stop(void);
void spec_history_shutdown(void);

#endif
