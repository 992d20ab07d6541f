/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Takes programs' calls to the device, and waits for their answers. */
#ifndef SPECVM_DRIVER_CALLS_H
#define SPECVM_DRIVER_CALLS_H

#include "driver.h"
#include "specvm-calls.h"

/* The device takes calls, also those that it may not know of or have lost. */
void specvm_calls_resume(struct specvm_device *dev);

/* The device forgets all calls.  They go on waiting. */
void specvm_calls_suspend(struct specvm_device *dev);

/* After a suspend: returns when all calls have failed. */
void specvm_calls_detach(void);

/* Any context.  @causes are SPECVM_IRQ_* bits. */
void specvm_calls_interrupt(u64 causes);

long specvm_call(struct specvm_call_args __user *argp);

#endif
