/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * A key names one block of a VM: a space, which is a RAM block or a disk, and a
 * number in it.  Keys sort by space.  A disk's space is odd, and none is 0.
 */
#ifndef SPECULATION_CORE_HISTORY_KEY_H
#define SPECULATION_CORE_HISTORY_KEY_H

#include <stdbool.h>
#include <stdint.h>

#define KEY_NUMBER_BITS 48
#define KEY_MAX_SPACE UINT16_MAX

static inline uint64_t key_make(uint32_t space, uint64_t number)
{
    return (uint64_t)space << KEY_NUMBER_BITS | number;
}

static inline uint32_t key_space(uint64_t key)
{
    return key >> KEY_NUMBER_BITS;
}

static inline uint64_t key_number(uint64_t key)
{
    return key & ((UINT64_C(1) << KEY_NUMBER_BITS) - 1);
}

static inline bool key_is_disk(uint64_t key)
{
    return key_space(key) & 1;
}

#endif
