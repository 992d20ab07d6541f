/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Starts and stops the tracking of pages for restore points. */
#include "qemu/osdep.h"
#include "qemu/bitmap.h"
#include "speculation/base/clock.h"
#include "speculation/features/history/keep/unkept.h"

#define LINGER_MS (150 * 1000)

static bool is_watching;
static QEMUTimer stop_timer;

static void unkept_time_out(void *opaque)
{
    unkept_stop();
}

unsigned long *unkept_take(SpecRam *ram, Error **errp)
{
    unsigned long *bits = ram->unkept.bits;

    if (!is_watching) {
        if (spec_ram()->watch && !spec_ram()->watch(errp)) {
            return NULL;
        }
        is_watching = true;
        spec_timer_init(&stop_timer, SCALE_MS, unkept_time_out, NULL);
    }
    timer_del(&stop_timer);
    if (!bits) {
        bits = bitmap_new(ram->pages);
        bitmap_set(bits, 0, ram->pages);
    }
    ram->unkept = (PageSet){ bitmap_new(ram->pages) };
    return bits;
}

void unkept_stop(void)
{
    SpecRam *ram;

    if (!is_watching) {
        return;
    }
    is_watching = false;
    timer_del(&stop_timer);
    QLIST_FOREACH(ram, &spec_rams, next) {
        g_clear_pointer(&ram->unkept.bits, g_free);
    }
    if (spec_ram()->unwatch) {
        spec_ram()->unwatch();
    }
}

void unkept_linger(void)
{
    if (is_watching) {
        timer_mod(&stop_timer, spec_now_ms() + LINGER_MS);
    }
}
