/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The sources of speculation, and the marks that output takes from them. */
#include "qemu/osdep.h"
#include "qemu/stats64.h"
#include "speculation/gate/internal.h"

#define SOURCES SPECULATION_SOURCE__MAX

QEMU_BUILD_BUG_ON(SOURCES > MARK_SOURCES);
QEMU_BUILD_BUG_ON((int)MARK_EXPLICIT != SPECULATION_SOURCE_EXPLICIT ||
                  (int)MARK_DISK != SPECULATION_SOURCE_DISK ||
                  (int)MARK_REPLICA != SPECULATION_SOURCE_REPLICA ||
                  (int)MARK_MOUNT != SPECULATION_SOURCE_MOUNT);

static SpecSource sources[SOURCES]; /* all NULL until it registers */
static Stat64 committed[SOURCES];   /* any thread */

void spec_source_register(MarkSource id, const SpecSource *source)
{
    assert(id < SOURCES && !sources[id].current);
    sources[id] = *source;
}

void spec_source_raised(MarkSource id, uint64_t mark, bool guest_sees)
{
    GATE_NOTIFY(raised, id, mark, guest_sees);
}

void spec_source_committed(MarkSource id, uint64_t mark)
{
    stat64_max(&committed[id], mark);
    spec_output_retry();
}

uint64_t spec_source_current(MarkSource id)
{
    return sources[id].current ? sources[id].current() : 0;
}

Marks spec_output_marks(void)
{
    Marks marks = {};

    for (int id = 0; id < SOURCES; id++) {
        marks.of[id] = spec_source_current(id);
    }
    return marks;
}

void sources_note_output(void)
{
    for (int id = 0; id < SOURCES; id++) {
        if (sources[id].note_output) {
            sources[id].note_output();
        }
    }
}

void spec_output_hurry(Marks marks)
{
    Marks passed = spec_output_committed();

    for (int id = 0; id < SOURCES; id++) {
        if (marks.of[id] > passed.of[id] && sources[id].hurry) {
            sources[id].hurry(marks.of[id]);
        }
    }
}

uint64_t sources_committed(MarkSource id)
{
    return stat64_get(&committed[id]);
}

Marks sources_advance(void)
{
    Marks marks = {};

    for (int id = 0; id < SOURCES; id++) {
        marks.of[id] = sources_committed(id);
    }
    for (int id = 0; id < SOURCES; id++) {
        if (sources[id].advance) {
            sources[id].advance(marks);
            marks.of[id] = sources_committed(id);
        }
    }
    return marks;
}

bool sources_have_lost(Marks marks)
{
    for (int id = 0; id < SOURCES; id++) {
        if (sources[id].is_lost && sources[id].is_lost(marks.of[id])) {
            return true;
        }
    }
    return false;
}

bool sources_are_undecided(void)
{
    return sources[MARK_EXPLICIT].is_undecided();
}

bool sources_are_quiet(void)
{
    for (int id = 0; id < SOURCES; id++) {
        if (sources[id].current &&
            !(sources[id].is_quiet && sources[id].is_quiet())) {
            return false;
        }
    }
    return true;
}

bool sources_need_guest(void)
{
    for (int id = 0; id < SOURCES; id++) {
        if (sources[id].needs_guest && sources[id].needs_guest()) {
            return !sources_are_undecided();
        }
    }
    return false;
}

bool sources_wait_for_guest(Marks marks)
{
    Marks passed = spec_output_committed();

    for (int id = 0; id < SOURCES; id++) {
        if (sources[id].needs_guest && marks.of[id] > passed.of[id]) {
            return true;
        }
    }
    return false;
}

Marks sources_without_guest(Marks marks)
{
    for (int id = 0; id < SOURCES; id++) {
        if (sources[id].needs_guest) {
            marks.of[id] = 0;
        }
    }
    return marks;
}
