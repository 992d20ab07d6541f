/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * What background.c and remap.c can do to the RAM of the portable backend.
 * Main loop only.
 *
 * While RAM is copy-on-write, each page of the guest's mapping either equals
 * its newest captured contents, or is dirty: in the dirty log, or collected
 * from it and not yet captured.
 */
#ifndef SPECULATION_STATE_RAM_PORTABLE_H
#define SPECULATION_STATE_RAM_PORTABLE_H

#include "speculation/state/ram/blocks.h"

#define FOREACH_LAYERED_RAM(ram)         \
    QLIST_FOREACH(ram, &spec_rams, next) \
        if (ram->layers)

/* Counts are in pages. */

/* A block has layers while any of it may be private. */
bool spec_ram_start_layers(SpecRam *ram, Error **errp);
void spec_ram_free_layers(SpecRam *ram);

bool spec_ram_has_checkpoint(void);

/* These need a drained pause. */

/* Frees up to @limit private pages that have not been written for a while. */
size_t spec_ram_drop_cold(size_t limit);

/*
 * Copies what has been written in a slice to the base, which is about to take
 * its place.  There is no checkpoint, and the log has been synced.
 */
void spec_ram_update_base(SpecRam *ram, size_t start, size_t end);

/* These need paused vCPUs. */

/* Empties a slice of the dirty log into @pages, without a sync. */
void spec_ram_collect_range(SpecRam *ram, size_t start, size_t end,
                            PageSet *pages);

/* Empties the dirty log.  Returns how many pages await capture. */
size_t spec_ram_collect(void);

/* These work while the guest runs. */

/* About how many pages a checkpoint would copy now. */
size_t spec_ram_count_dirty(void);

/* Each does up to @limit pages, and returns how many it did. */
size_t spec_ram_capture(size_t limit);
size_t spec_ram_fold(size_t limit);

/* Gets some buffers ready for later checkpoints; false once it has enough. */
bool spec_ram_prepare_buffers(void);
void spec_ram_free_buffers(void);

/* Whether spec_ram_drop_cold() could find anything. */
bool spec_ram_may_have_cold(void);

/* Pages that are not written between two calls of this become cold. */
void spec_ram_age(void);

size_t spec_ram_private_pages(void);

#endif
