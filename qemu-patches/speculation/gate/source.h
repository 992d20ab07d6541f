/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The gate, as the sources of speculation see it. */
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
} SpecSource;

void spec_source_register(MarkSource id, const SpecSource *source);

/* The current mark; 0 if there is no such source.  Call with the BQL. */
uint64_t spec_source_current(MarkSource id);

/*
 * Releases the output that waited for @mark or less.  Any thread, any
 * context: the release itself happens in the main loop.  A mark lower than
 * an earlier one is ignored.
 */
void spec_source_committed(MarkSource id, uint64_t mark);

#endif
