/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A struct specvm_call in the guest's RAM.  Nothing but RAM is ever touched. */
#ifndef SPECULATION_FEATURES_PREDICT_CALL_MEMORY_H
#define SPECULATION_FEATURES_PREDICT_CALL_MEMORY_H

#include "speculation/specvm-calls.h"

/* The device's own copy, which the guest cannot change. */
typedef struct CallMemory {
    PCIDevice *device;
    uint64_t address;
    struct specvm_request request;
    uint64_t *pages;
} CallMemory;

/* Returns false unless there is a call at @address that has no outcome yet. */
bool call_memory_open(CallMemory *memory, PCIDevice *device, uint64_t address);

/* Checks the request and takes its pages.  Returns the question, or NULL. */
GBytes *call_memory_read(CallMemory *memory);

/* Writes what fits of @answer, which may be NULL, and then @reply. */
void call_memory_write(CallMemory *memory, struct specvm_reply reply,
                       GBytes *answer);

void call_memory_clear(CallMemory *memory);

#endif
