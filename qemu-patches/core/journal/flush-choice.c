/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Whether xsync completes flushes early, or honestly. */
#include "speculation/core/journal/flush-choice.h"

#include <glib.h>

/* A period has at least this length, and so many flushes. */
#define PERIOD_US (250 * G_TIME_SPAN_MILLISECOND)
#define PERIOD_FLUSHES 8
/* A trial on a slow disk ends with fewer. */
#define LONGEST_TRIAL_US G_TIME_SPAN_SECOND
/* After so long without a flush, the load has ended. */
#define LONGEST_GAP_US (2 * G_TIME_SPAN_SECOND)

/* Up to this much output for each flush, an early one cannot lose much. */
#define HARMLESS_OUTPUTS 2
/* Trials take at most 1 part in 8 of the time, and cost 1 in 100 of the work.
 */
#define TIME_PER_TRIAL 8
#define WORK_PER_LOSS 100
/* What a trial has shown no longer holds if the rate moves by this factor. */
#define OTHER_LOAD 1.5

/* How much the lower rate lacks of the higher, from 0 to 1. */
static double rates_loss(double a, double b)
{
    return 1 - MIN(a, b) / MAX(a, b);
}

static void choice_end_trial(FlushChoice *choice, int64_t now_us, double rate)
{
    choice->trial_loss = rates_loss(rate, choice->kept_rate);
    if (rate > choice->kept_rate) {
        choice->kept_rate = rate;
    } else {
        choice->is_honest = !choice->is_honest;
    }
    choice->is_trial = false;
    choice->last_trial_us = now_us;
    choice->trial_length_us = now_us - choice->began_us;
}

static int64_t choice_rest_us(const FlushChoice *choice)
{
    return MAX(choice->trial_length_us, PERIOD_US) *
           MAX(TIME_PER_TRIAL, WORK_PER_LOSS * choice->trial_loss);
}

static void choice_end_period(FlushChoice *choice, int64_t now_us, double rate)
{
    uint64_t waiting = choice->is_honest ? choice->outputs : choice->held;

    if (rates_loss(rate, choice->kept_rate) > 1 - 1 / OTHER_LOAD) {
        choice->trial_loss = 0;
    }
    if (waiting <= HARMLESS_OUTPUTS * choice->flushes) {
        *choice = (FlushChoice){};
    } else if (!choice->last_trial_us) {
        /* A short burst of output is worth no trial. */
        choice->last_trial_us = now_us;
    } else if (now_us - choice->last_trial_us >= choice_rest_us(choice)) {
        choice->kept_rate = rate;
        choice->is_trial = true;
        choice->is_honest = !choice->is_honest;
    }
}

bool flush_choice_next(FlushChoice *choice, int64_t now_us, uint64_t outputs,
                       uint64_t held)
{
    int64_t length_us = now_us - choice->began_us;
    int64_t gap_us = now_us - choice->last_flush_us;
    double rate;

    /* The clock goes back if the VM is loaded. */
    if (gap_us > LONGEST_GAP_US || gap_us < 0) {
        *choice = (FlushChoice){ .began_us = now_us, .last_flush_us = now_us };
        return false;
    }
    choice->last_flush_us = now_us;
    choice->flushes++;
    choice->outputs += outputs;
    choice->held += held;
    if ((length_us < PERIOD_US || choice->flushes < PERIOD_FLUSHES) &&
        (!choice->is_trial || length_us < LONGEST_TRIAL_US)) {
        return choice->is_honest;
    }

    rate = (double)(choice->flushes + choice->outputs) / length_us;
    if (choice->is_trial) {
        choice_end_trial(choice, now_us, rate);
    } else {
        choice_end_period(choice, now_us, rate);
    }
    choice->began_us = choice->last_flush_us = now_us;
    choice->flushes = choice->outputs = choice->held = 0;
    return choice->is_honest;
}
