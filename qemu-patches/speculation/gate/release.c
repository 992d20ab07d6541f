/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Opens the gate as far as the sources have committed, until QEMU exits. */
#include "qemu/osdep.h"
#include "qemu/main-loop.h"
#include "speculation/gate/internal.h"

/* How long an exit waits for a receiver that takes nothing. */
#define SHUTDOWN_PATIENCE_MS 1000

static bool shut_down;

void spec_output_release(void)
{
    SpecChannel *channel;
    Marks marks;

    if (shut_down) {
        return;
    }
    GATE_NOTIFY(releasing);
    marks = sources_advance();
    output_note_release(marks.of[MARK_EXPLICIT]);
    input_log_advance(marks);
    output_advance(marks);
    GATE_NOTIFY(released);

    QTAILQ_FOREACH(channel, &spec_channels, next) {
        if (channel->ops->resume) {
            channel->ops->resume(channel);
        }
    }
}

void spec_output_finish_release(void)
{
    while (output_was_cut_short() && !shut_down) {
        spec_output_release();
    }
}

static void release_bh(void *opaque)
{
    spec_output_release();
}

void spec_output_shutdown(void)
{
    size_t backlog = SIZE_MAX;

    for (int idle_ms = 0; idle_ms < SHUTDOWN_PATIENCE_MS; idle_ms++) {
        spec_output_release();
        if (output_backlog() < backlog) {
            backlog = output_backlog();
            idle_ms = 0;
        }
        if (!backlog) {
            break;
        }
        g_usleep(1000);
    }
    shut_down = true;
}

void spec_output_init(void)
{
    /* Unlike the main context, this one never runs inside a drain. */
    output_init(aio_bh_new(iohandler_get_aio_context(), release_bh, NULL));
}
