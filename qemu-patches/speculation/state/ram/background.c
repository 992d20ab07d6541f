/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The portable backend's work outside checkpoints.
 *
 * Left alone, every page that the guest writes would cost twice: once in the
 * base and once as a private copy.  So written pages are captured, folded into
 * the base and, once cold, dropped.  Each step is a slice of a millisecond at
 * most, with the main loop running in between.
 */
#include "qemu/osdep.h"
#include "hw/boards.h"
#include "qemu/timer.h"
#include "qemu/units.h"
#include "speculation/base/clock.h"
#include "speculation/core/ram/page-pool.h"
#include "speculation/state/pause.h"
#include "speculation/state/ram/background.h"
#include "speculation/state/ram/portable.h"
#include "speculation/state/ram/remap.h"
#include "speculation/state/x86/x86.h"

#define SLICE_PAGES 1024
/* A page is cold after one to two periods; they shorten under pressure. */
#define PERIOD_MS 250
#define PRESSED_PERIOD_MS 25
/* Between steps that stop the vCPUs. */
#define PAUSE_INTERVAL_MS 2
/* Between a checkpoint or commit and the first slice. */
#define GRACE_MS 4
#define SHARE_AFTER_IDLE_MS 10000

static QEMUTimer background_timer;
static int64_t last_open_ms;
static int64_t period_began_ms;
static bool dropping; /* this period may have cold pages left */

/* Whether there are enough private pages to be worth pauses to drop them. */
static bool background_is_pressed(void)
{
    return spec_ram_private_pages() * POOL_PAGE_SIZE >
           MAX(8 * MiB, current_machine->ram_size / 64);
}

static int64_t background_next_period_ms(void)
{
    return period_began_ms +
           (background_is_pressed() ? PRESSED_PERIOD_MS : PERIOD_MS);
}

static void background_collect(void)
{
    spec_pause_begin();
    spec_ram_collect();
    spec_pause_end();
}

/* While a speculation is open, a copy is of use only to a nested one. */
static bool background_copy_slice(void)
{
    return spec_ram_fold(SLICE_PAGES) ||
           (!spec_ram_has_checkpoint() && spec_ram_capture(SLICE_PAGES));
}

static bool background_drop_slice(void)
{
    size_t dropped;

    if (!background_is_pressed() || !spec_ram_may_have_cold()) {
        return false;
    }
    spec_pause_begin();
    spec_pause_drain();
    dropped = spec_x86_check_remap(NULL) ? spec_ram_drop_cold(SLICE_PAGES) : 0;
    spec_pause_end();
    return dropped == SLICE_PAGES;
}

static void background_new_period(void)
{
    period_began_ms = spec_now_ms();
    dropping = true;
    spec_ram_age();
    if (spec_ram_has_checkpoint()) {
        return;
    }
    if (spec_now_ms() - last_open_ms < SHARE_AFTER_IDLE_MS ||
        !spec_remap_step_shared(NULL)) {
        background_collect();
    }
}

static void background_step(void *opaque)
{
    int64_t next_ms = 0;

    if (spec_remap_step_prefault()) {
        next_ms = spec_now_ms() + PAUSE_INTERVAL_MS;
    } else if (spec_remap_is_sharing()) {
        next_ms =
            spec_now_ms() +
            (spec_remap_step_shared(NULL) ? PAUSE_INTERVAL_MS : PERIOD_MS);
    } else if (!spec_remap_has_begun()) {
        return;
    } else if (background_copy_slice() || spec_ram_prepare_buffers()) {
        /* Come back at once. */
    } else if (spec_now_ms() >= background_next_period_ms()) {
        background_new_period();
    } else {
        dropping = dropping && background_drop_slice();
        next_ms = dropping ? spec_now_ms() + PAUSE_INTERVAL_MS
                           : background_next_period_ms();
    }
    /* A timer that is already due would run again without a break. */
    timer_mod_ns(&background_timer,
                 MAX(next_ms * SCALE_MS, spec_now_ns() + 100 * SCALE_US));
}

void spec_background_notify(void)
{
    if (!background_timer.cb) {
        spec_timer_init(&background_timer, SCALE_MS, background_step, NULL);
    }
    last_open_ms = spec_now_ms();
    if (!timer_pending(&background_timer)) {
        period_began_ms = spec_now_ms();
    }
    timer_mod_anticipate(&background_timer, MAX(background_next_period_ms(),
                                                spec_now_ms() + GRACE_MS));
}

static bool background_precopy(SpecPrecopy *precopy)
{
    /* It would not see what is copied ahead. */
    if (spec_page_observer) {
        return false;
    }
    if (precopy->rounds && spec_ram_capture(SLICE_PAGES)) {
        spec_ram_fold(SLICE_PAGES);
        return true;
    }
    if (!spec_precopy_next_round(precopy, spec_ram_count_dirty())) {
        return false;
    }
    background_collect();
    return true;
}

bool spec_background_prepare(SpecPrecopy *precopy)
{
    if (spec_remap_step_private()) {
        spec_ram_prepare_buffers();
        /* No checkpoint may follow, and RAM must then be shared again. */
        spec_background_notify();
        return true;
    }
    return background_precopy(precopy);
}

bool spec_background_share_now(Error **errp)
{
    SpecPrecopy precopy = {};

    while (spec_remap_has_begun() && background_precopy(&precopy)) {
    }
    while (spec_remap_has_begun()) {
        if (!spec_remap_step_shared(errp)) {
            return false;
        }
    }
    return true;
}
