/* SPDX-License-Identifier: GPL-2.0-or-later */
/* Makes character devices wait for the gate. */
#include "qemu/osdep.h"
#include "speculation/channels/char.h"
#include "speculation/char-hooks.h"
#include "speculation/gate/output.h"

typedef struct RoomWatch {
    GSource source;
    CharBackend *be;
} RoomWatch;

bool speculation_pushes_back(CharBackend *be)
{
    return be->gate &&
           (spec_char_is_blocked(be->gate) || spec_output_pushes_back());
}

/* Whatever makes room runs in the main loop or wakes it. */
static gboolean room_prepare(GSource *source, gint *timeout)
{
    *timeout = -1;
    return !speculation_pushes_back(((RoomWatch *)source)->be);
}

static gboolean room_dispatch(GSource *source, GSourceFunc callback,
                              gpointer opaque)
{
    return ((FEWatchFunc)callback)(NULL, G_IO_OUT, opaque);
}

guint speculation_watch_room(CharBackend *be, FEWatchFunc func, void *opaque)
{
    static GSourceFuncs funcs = {
        .prepare = room_prepare,
        .dispatch = room_dispatch,
    };
    g_autoptr(GSource) source = g_source_new(&funcs, sizeof(RoomWatch));

    ((RoomWatch *)source)->be = be;
    g_source_set_callback(source, (GSourceFunc)func, opaque, NULL);
    return g_source_attach(source, NULL);
}
