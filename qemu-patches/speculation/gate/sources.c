/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The sources of speculation, and the marks that output takes from them. */
#include "qemu/osdep.h"
#include "qemu/stats64.h"
#include "speculation/gate/output-internal.h"
#include "speculation/gate/source.h"

QEMU_BUILD_BUG_ON((int)MARK_EXPLICIT != SPECULATION_SOURCE_EXPLICIT ||
                  (int)MARK_DISK != SPECULATION_SOURCE_DISK ||
                  (int)MARK_REPLICA != SPECULATION_SOURCE_REPLICA ||
                  (int)MARK_MOUNT != SPECULATION_SOURCE_MOUNT);

static const SpecSource *sources[MARK_SOURCES];
static Stat64 committed[MARK_SOURCES]; /* any thread */

void spec_source_register(MarkSource id, const SpecSource *source)
{
    sources[id] = source;
}

void spec_source_committed(MarkSource id, uint64_t mark)
{
    stat64_max(&committed[id], mark);
    spec_output_retry();
}

uint64_t spec_source_current(MarkSource id)
{
    return sources[id] ? sources[id]->current() : 0;
}

Marks spec_output_marks(void)
{
    Marks marks;

    for (int id = 0; id < MARK_SOURCES; id++) {
        marks.of[id] = spec_source_current(id);
    }
    return marks;
}

Marks sources_committed(void)
{
    Marks marks;

    for (int id = 0; id < MARK_SOURCES; id++) {
        marks.of[id] = stat64_get(&committed[id]);
    }
    return marks;
}

Marks spec_output_take_marks(bool bypasses)
{
    Marks marks = bypasses ? (Marks){} : spec_output_marks();

    for (int id = 0; id < MARK_SOURCES; id++) {
        if (sources[id] && sources[id]->note_output) {
            sources[id]->note_output();
        }
    }
    return marks;
}

void spec_output_hurry(Marks marks)
{
    Marks passed = spec_output_committed();

    for (int id = 0; id < MARK_SOURCES; id++) {
        if (marks.of[id] > passed.of[id] && sources[id]->hurry) {
            sources[id]->hurry(marks.of[id]);
        }
    }
}
