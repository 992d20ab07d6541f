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
/* Between two trials lie 8 to 64 times their length. */
#define SHORTEST_REST 8
#define MOST_DOUBLINGS 3
/* What a trial has shown no longer holds if the rate moves by this factor. */
#define OTHER_LOAD 1.5
/* A trial that wins or loses by this factor need not be repeated soon. */
#define CLEAR_RESULT 1.25

static bool rates_differ(double a, double b, double factor)
{
    return MAX(a, b) > MIN(a, b) * factor;
}

static void choice_end_trial(FlushChoice *choice, int64_t now_us, double rate)
{
    bool is_clear = rates_differ(rate, choice->kept_rate, CLEAR_RESULT);

    if (rate > choice->kept_rate) {
        choice->kept_rate = rate;
        choice->doublings = 0;
    } else {
        choice->is_honest = !choice->is_honest;
        choice->doublings++;
    }
    choice->doublings = MIN(choice->doublings + 2 * is_clear, MOST_DOUBLINGS);
    choice->is_trial = false;
    choice->last_trial_us = now_us;
    choice->trial_length_us = now_us - choice->began_us;
}

static void choice_end_period(FlushChoice *choice, int64_t now_us, double rate)
{
    uint64_t waiting = choice->is_honest ? choice->outputs : choice->held;
    int64_t rest_us = MAX(choice->trial_length_us, PERIOD_US) * SHORTEST_REST;

    if (rates_differ(rate, choice->kept_rate, OTHER_LOAD)) {
        choice->doublings = 0;
    }
    if (waiting <= HARMLESS_OUTPUTS * choice->flushes) {
        *choice = (FlushChoice){};
    } else if (!choice->last_trial_us) {
        /* A short burst of output is worth no trial. */
        choice->last_trial_us = now_us;
    } else if (now_us - choice->last_trial_us >= rest_us << choice->doublings) {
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
