/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Has KVM map guest RAM again after a remap, which spares the guest an exit for
 * each page.  Does nothing without KVM, with its dirty ring, or before Linux
 * 6.11.  Main loop only.
 */
#ifndef SPECULATION_STATE_RAM_PREFAULT_H
#define SPECULATION_STATE_RAM_PREFAULT_H

/* Pages that the host has not allocated are left out. */
void spec_prefault_add(void *host, size_t size);

bool spec_prefault_is_pending(void);

/* Takes about that long, of every vCPU.  They need not be paused. */
void spec_prefault_some(int64_t ns);

void spec_prefault_cancel(void);

#endif
