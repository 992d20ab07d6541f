/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Sets the clocks of a VM that has never run to those of another.  BQL. */
#ifndef SPECULATION_STATE_X86_CLOCKS_H
#define SPECULATION_STATE_X86_CLOCKS_H

#include "speculation/state/x86/catch-up.h"

/* They showed @then, @elapsed_ns ago. */
void spec_clocks_set(GuestTime then, int64_t elapsed_ns);

#endif
