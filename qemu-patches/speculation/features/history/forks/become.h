/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Takes the state that another QEMU shares. */
#ifndef SPECULATION_FEATURES_HISTORY_FORKS_BECOME_H
#define SPECULATION_FEATURES_HISTORY_FORKS_BECOME_H

#include "speculation/features/history/forks/driver.h"
#include "speculation/state/ram/blocks.h"

typedef struct Inheritance {
    uint64_t origin;     /* names the parent's checkpoint in a race, or is 0 */
    int template;        /* RAM; or -1 */
    GPtrArray *disks;    /* of SharedDisk */
    GBytes *description; /* of this VM, when it became the fork */
} Inheritance;

void become_init(void);

/* NULL unless this VM has become a fork.  It never changes then.  Any thread.
 */
const Inheritance *become_inheritance(void);

/* A template has the RAM blocks in order.  This is the room for one. */
static inline uint64_t template_room(size_t pages)
{
    return ROUND_UP((uint64_t)pages * STORE_BLOCK, 2 * 1024 * 1024);
}

/* Main loop.  The keys of all that may differ from what it has inherited. */
GArray *become_list_changes(void);

#endif
