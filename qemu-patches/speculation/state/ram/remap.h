/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Makes the portable backend's RAM copy-on-write, and shared again.
 *
 * Either takes time for each page that KVM has mapped.  So it is done in steps
 * of one short pause each, between which the guest runs.  Main loop only.
 */
#ifndef SPECULATION_STATE_RAM_REMAP_H
#define SPECULATION_STATE_RAM_REMAP_H

/* From the first step towards copy-on-write until the last one back. */
bool spec_remap_has_begun(void);

/* Whether it is on the way back. */
bool spec_remap_is_sharing(void);

/* Returns false once a checkpoint finds nothing left, or will say why not. */
bool spec_remap_step_private(void);

/* In a drained pause: does all that is left for a checkpoint. */
bool spec_remap_finish_private(Error **errp);

/* For as long as spec_remap_has_begun().  There must be no checkpoint. */
bool spec_remap_step_shared(Error **errp);

/* Gives KVM back some of the mappings that it has lost, if there are any. */
bool spec_remap_step_prefault(void);

#endif
