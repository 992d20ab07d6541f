/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Pages that KVM need not write-protect again.
 *
 * To copy a page once more costs a fraction of the fault that would tell us of
 * its next write.  So a page that is soon dirty again stays dirty in KVM's
 * bitmap, but for a probe now and then.  BQL.
 */
#ifndef SPECULATION_STATE_RAM_HOT_PAGES_H
#define SPECULATION_STATE_RAM_HOT_PAGES_H

/* One round is one emptying of the dirty log, for all blocks. */
void spec_hot_pages_begin_round(void);

/* @word counts 64 pages of ram_addr_t, and @dirty is that word of the log. */
void spec_hot_pages_note(size_t word, unsigned long dirty);

/* Until this, speculation_spare_hot_pages() has an effect. */
void spec_hot_pages_end_round(void);

#endif
