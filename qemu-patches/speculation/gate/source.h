/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The gate, as the sources of speculation see it.
 *
 * A new source is a file that fills in a SpecSource and registers it, from
 * type_init() or whenever it comes into use.  Its name goes at the end of
 * SpeculationSource in the schema, and that value is its id.  Guests need not
 * know of it: no hint then lowers its mark.
 */
#ifndef SPECULATION_GATE_SOURCE_H
#define SPECULATION_GATE_SOURCE_H

#include "speculation/core/gate/marks.h"

typedef struct SpecSource {
    /* The mark that output takes now.  Called with the BQL. */
    uint64_t (*current)(void);

    /* Optional.  The VM has produced output, held or not.  With the BQL. */
    void (*note_output)(void);

    /*
     * Optional.  Output is held that waits for @mark, so commit that far
     * without batching any longer.  Called with the BQL, for each held item.
     */
    void (*hurry)(uint64_t mark);

    /*
     * Optional, for a source that waits for others.  The gate is about to open
     * up to @committed; what the source commits in this call counts too.
     */
    void (*advance)(Marks committed);

    /*
     * Optional.  Whether output with this committed mark tells of something
     * that has been lost, and must be dropped.  Called for each item.
     */
    bool (*is_lost)(uint64_t mark);

    /*
     * Optional.  Whether the mark will rise only in a pause, or along with a
     * call that closes the shortcut (shortcut.h).  Without it, that never
     * opens.
     */
    bool (*is_quiet)(void);

    /*
     * Only for a source that commits by the guest's own work, and so neither
     * while the vCPUs wait nor while an explicit speculation is undecided.
     * Whether output that is produced now would wait for such work.
     */
    bool (*needs_guest)(void);

    /* Only for the explicit source: whether one waits for its owner. */
    bool (*is_undecided)(void);
} SpecSource;

void spec_source_register(MarkSource id, const SpecSource *source);

/* The current mark; 0 if there is no such source.  Call with the BQL. */
uint64_t spec_source_current(MarkSource id);

/*
 * For a source whose mark rises while the vCPUs run: it has reached @mark, and
 * the guest is about to depend on that.  Unless @guest_sees, no request of the
 * guest tells it so.  Any thread.
 */
void spec_source_raised(MarkSource id, uint64_t mark, bool guest_sees);

/*
 * Releases the output that waited for @mark or less.  Any thread, any
 * context: the release itself happens in the main loop.  A mark lower than
 * an earlier one is ignored.
 */
void spec_source_committed(MarkSource id, uint64_t mark);

#endif
