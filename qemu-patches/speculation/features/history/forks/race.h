/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The winner of a race gives its state to its parent. */
#ifndef SPECULATION_FEATURES_HISTORY_FORKS_RACE_H
#define SPECULATION_FEATURES_HISTORY_FORKS_RACE_H

#include "speculation/timeline/open.h"

/* Names the beginning of @speculation among those of all VMs.  Never 0. */
uint64_t race_origin(const Speculation *speculation);

void race_init(void);

#endif
