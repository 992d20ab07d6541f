/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Makes another state the content of an open speculation, which then commits.
 * So the disks change whole or not at all, a standby follows, and a rollback
 * undoes whatever goes wrong on the way.  For a job, unless noted.
 *
 *     replace_take -> replace_clear -> replace_put ... -> replace_commit
 *
 * Whatever happens after the first, replace_end() follows.
 */
#ifndef SPECULATION_FEATURES_HISTORY_KEEP_REPLACE_H
#define SPECULATION_FEATURES_HISTORY_KEEP_REPLACE_H

#include "speculation/features/history/archive/chunk.h"
#include "speculation/features/history/archive/points.h"
#include "speculation/timeline/open.h"

void replace_init(void);

/* Main loop.  Fails if the VM may not get another state. */
bool replace_check(Error **errp);

/* Main loop.  The vCPUs wait, and nobody else can commit @speculation. */
void replace_take(Speculation *speculation);

/* RAM and disks go back to its beginning, and the devices are reset. */
bool replace_clear(SpeculationInput input, Error **errp);

/* @chunk is untrusted. */
bool replace_put(const Chunk *chunk, Error **errp);

/*
 * Loads the devices.  With @is_earlier, peers may have seen the guest's
 * connections go on.  Returns once all is durable, and any standby has it.
 */
bool replace_commit(GBytes *head, bool is_earlier, Error **errp);

/* Unless that has committed, the VM goes on from the speculation's beginning.
 */
void replace_end(void);

/* After a failure: @point, if it was kept for that, goes, and @undo is back. */
void replace_take_back_point(const Pin *point, uint64_t undo);

/* Main loop.  Writes the pages in @chunk, which is untrusted, to @rams. */
bool chunk_write_ram(const Chunk *chunk, size_t index, GPtrArray *rams,
                     Error **errp);

#endif
