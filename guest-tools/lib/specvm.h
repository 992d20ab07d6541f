/* SPDX-License-Identifier: LGPL-2.1-or-later */
/*
 * libspecvm: asks the host a slow question, and goes on with a predicted
 * answer.  See libspecvm(3).  Any thread may call any function.  On an error
 * they return -1 and set errno.
 */
#ifndef SPECVM_H
#define SPECVM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define SPECVM_MAX_QUESTION 65536
#define SPECVM_MAX_ANSWER 1048576
#define SPECVM_MAX_OPEN 1024

/* Wait for the real answer. */
#define SPECVM_EXACT 0x1

struct specvm_answer {
    size_t length;
    uint64_t prediction; /* the id of its speculation; 0 if it is real */
    bool corrected;      /* the VM has come back from a failed prediction */
};

struct specvm_speculation {
    uint64_t id;
    uint32_t age_ms;
    bool is_prediction; /* and not one of the host's own */
};

/* Returns a descriptor for the other functions.  close() it. */
int specvm_open(void);

/*
 * Puts the answer into @buffer.  If it was predicted and turns out wrong, the
 * whole VM rolls back, and this same call returns the real one.
 */
int specvm_ask(int vm, const char *resolver, const void *question,
               size_t length, void *buffer, size_t capacity, unsigned flags,
               struct specvm_answer *answer);

/* Returns when nothing that the VM has done so far can be taken back. */
int specvm_barrier(int vm);

/* Returns how many are open, and puts up to @count into @list, oldest first. */
int specvm_list(int vm, struct specvm_speculation *list, size_t count);

/*
 * Rolls back to the specvm_ask() that got @prediction, or the newest if that is
 * 0, which then waits for the real answer.  Returns only on an error.
 */
int specvm_abort(int vm, uint64_t prediction);

/* The cause and the way out, for an errno that these functions have set. */
const char *specvm_strerror(int error);

#ifdef __cplusplus
}
#endif

#endif
