/* SPDX-License-Identifier: GPL-2.0-or-later */
/* What particular devices need besides a save and a load.  BQL. */
#ifndef SPECULATION_STATE_DEVICES_QUIRKS_H
#define SPECULATION_STATE_DEVICES_QUIRKS_H

/* Before any device exists. */
void quirks_init(void);

/* In a drained pause. */
void quirks_before_save(void);

/* After a rollback's or takeover's load, once the vCPUs have their state. */
void quirks_after_load(void);

/* The guest must not go on with the random numbers of a discarded future. */
void quirks_renew_generation_ids(void);

#endif
