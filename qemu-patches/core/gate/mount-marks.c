/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The marks of the guest's xsync mounts. */
#include "speculation/core/gate/mount-marks.h"

#include <string.h>

typedef struct MountReport {
    uint64_t generation;
    MountRange lost;
    Marks depends_on;
} MountReport;

void mount_marks_clear(MountMarks *marks)
{
    g_queue_clear_full(&marks->reports, g_free);
    *marks = (MountMarks){};
}

uint64_t mount_marks_current(const MountMarks *marks)
{
    return marks->closed + marks->open;
}

uint64_t mount_marks_close(MountMarks *marks)
{
    marks->closed = mount_marks_current(marks);
    return marks->closed;
}

static void mount_range_extend(MountRange *range, MountRange later)
{
    if (!range->last) {
        *range = later;
    } else if (later.last) {
        range->last = later.last;
    }
}

static void mount_marks_push(MountMarks *marks, uint64_t generation,
                             MountRange lost, Marks now)
{
    MountReport *report = g_queue_peek_tail(&marks->reports);

    /* A rollback must find the reports of each speculation apart. */
    if (marks->reports.length < MOUNT_MAX_REPORTS ||
        report->depends_on.of[MARK_EXPLICIT] < now.of[MARK_EXPLICIT]) {
        report = g_new0(MountReport, 1);
        g_queue_push_tail(&marks->reports, report);
    }
    report->generation = marks->reported = generation;
    mount_range_extend(&report->lost, lost);

    /*
     * Not the replica mark: a standby that missed the sync has the same
     * writes in its page cache, and syncs them before it says anything.
     */
    report->depends_on.of[MARK_DISK] = now.of[MARK_DISK];
    report->depends_on.of[MARK_EXPLICIT] =
        MAX(report->depends_on.of[MARK_EXPLICIT], now.of[MARK_EXPLICIT]);
}

bool mount_marks_report(MountMarks *marks, uint64_t generation, Marks now)
{
    if (generation > marks->closed) {
        return false;
    }
    if (generation > marks->reported) {
        mount_marks_push(marks, generation, (MountRange){}, now);
    }
    return true;
}

void mount_marks_set_open(MountMarks *marks, bool open, Marks now)
{
    if (!open) {
        mount_marks_report(marks, mount_marks_close(marks), now);
    }
    marks->open = open;
}

void mount_marks_lose(MountMarks *marks, Marks now)
{
    MountRange lost = { marks->reported, mount_marks_current(marks) };

    if (marks->open) {
        /* Output from now on needs a mark that is not among the lost. */
        marks->open = false;
        marks->closed = lost.last + 1;
        mount_marks_push(marks, marks->closed, lost, now);
    }
}

void mount_marks_roll_back(MountMarks *marks, uint64_t id)
{
    MountReport *report;

    while ((report = g_queue_peek_tail(&marks->reports)) &&
           report->depends_on.of[MARK_EXPLICIT] >= id) {
        g_free(g_queue_pop_tail(&marks->reports));
    }
    marks->reported = report ? report->generation : marks->committed;
}

void mount_marks_load(MountMarks *marks, bool open, uint64_t closed)
{
    marks->closed = MAX(mount_marks_current(marks), closed);
    marks->open = open;
}

static void mount_marks_note_loss(MountMarks *marks, MountRange lost)
{
    MountRange *losses = marks->losses;

    if (marks->loss_count == MOUNT_MAX_LOSSES) {
        losses[1].after = losses[0].after;
        memmove(losses, losses + 1, --marks->loss_count * sizeof(*losses));
    }
    losses[marks->loss_count++] = lost;
}

void mount_marks_advance(MountMarks *marks, Marks committed)
{
    MountReport *report;

    while ((report = g_queue_peek_head(&marks->reports)) &&
           marks_cover(committed, report->depends_on)) {
        if (report->lost.last) {
            mount_marks_note_loss(marks, report->lost);
        }
        marks->committed = report->generation;
        g_free(g_queue_pop_head(&marks->reports));
    }
}

bool mount_marks_is_lost(const MountMarks *marks, uint64_t mark)
{
    for (unsigned i = marks->loss_count; i--;) {
        if (mark > marks->losses[i].after) {
            return mark <= marks->losses[i].last;
        }
    }
    return false;
}
