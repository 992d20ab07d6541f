/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Sets the VM's clocks to those of another time or VM.  BQL. */
#ifndef SPECULATION_STATE_X86_CLOCKS_H
#define SPECULATION_STATE_X86_CLOCKS_H

#include "speculation/state/x86/catch-up.h"

void spec_clocks_init(void);

/* They showed @then, @elapsed_ns ago.  The vCPUs are paused. */
void spec_clocks_set(GuestTime then, int64_t elapsed_ns);

#endif
