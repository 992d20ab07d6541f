/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Lets a TCG guest live through time that it has missed.  BQL. */
#ifndef SPECULATION_STATE_X86_CATCH_UP_H
#define SPECULATION_STATE_X86_CATCH_UP_H

typedef struct GuestTime {
    int64_t ns;    /* the virtual clock */
    int64_t ticks; /* what the TSC follows */
} GuestTime;

void spec_catch_up_init(void);

/* The last time that the guest can have seen. */
GuestTime spec_guest_time(void);

/* The longest jump that a guest which has stopped at @seen_ns can follow. */
int64_t spec_jump_limit_ns(int64_t seen_ns);

/*
 * The guest goes on from the time @seen.  If that is more than @limit_ns ago,
 * sets the clocks back to it, and runs them fast until they are right.  The
 * vCPUs are paused.
 */
void spec_catch_up(GuestTime seen, int64_t limit_ns);

/* How far the clocks are behind; and that they no longer are. */
int64_t spec_catch_up_lag_ns(void);
void spec_catch_up_cancel(void);

/* spec_catch_up(), with the limit of a guest that has run since. */
void spec_catch_up_after_rollback(GuestTime seen);

/* The vCPUs begin or cease to wait while the clocks go on. */
void spec_catch_up_set_waiting(bool waiting);

#endif
