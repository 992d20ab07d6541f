/* SPDX-License-Identifier: GPL-2.0-or-later */
/* A list of coroutines that threads outside the block layer can wake. */
#include "qemu/osdep.h"

#include "block/block_int.h"
#include "speculation/state/disk/filter/park.h"

typedef struct Waiter {
    Coroutine *co;
    AioContext *context;
    struct Waiter *next;
} Waiter;

static unsigned forbidden; /* atomic: NoWaitReason bits */

static GMutex waiters_lock;
static Waiter *waiters;
static unsigned wakes; /* atomic; written under waiters_lock */

void park_wake(void)
{
    Waiter *waiter, *oldest = NULL;

    g_mutex_lock(&waiters_lock);
    qatomic_inc(&wakes);
    while ((waiter = waiters)) {
        waiters = waiter->next;
        waiter->next = oldest;
        oldest = waiter;
    }
    g_mutex_unlock(&waiters_lock);

    while ((waiter = oldest)) {
        oldest = waiter->next;
        aio_co_schedule(waiter->context, waiter->co);
    }
}

unsigned park_wakes(void)
{
    return qatomic_load_acquire(&wakes);
}

void coroutine_fn park_co_wait(unsigned seen)
{
    Waiter waiter = { qemu_coroutine_self(), qemu_get_current_aio_context() };
    bool missed;

    g_mutex_lock(&waiters_lock);
    missed = wakes != seen;
    if (!missed) {
        waiter.next = waiters;
        waiters = &waiter;
    }
    g_mutex_unlock(&waiters_lock);

    if (!missed) {
        qemu_coroutine_yield();
    }
}

void park_forbid(NoWaitReason reason, bool holds)
{
    if (!holds) {
        qatomic_and(&forbidden, ~reason);
    } else if (!(qatomic_fetch_or(&forbidden, reason) & reason)) {
        park_wake();
    }
}

bool park_is_allowed(BlockDriverState *filter, unsigned reasons)
{
    return !qatomic_read(&filter->quiesce_counter) &&
           !(qatomic_read(&forbidden) & reasons);
}
