/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The RAM half of checkpoints and epochs, behind one of two backends.
 * Counts are in pages.  Main loop only, unless noted.
 */
#ifndef SPECULATION_STATE_RAM_RAM_H
#define SPECULATION_STATE_RAM_RAM_H

#include "qapi/qapi-types-speculation.h"

/* A pause may deal with this many pages; more are done ahead of it. */
#define SPEC_PAUSE_PAGES 4096

typedef struct SpecRam SpecRam;

/* Progress of the work ahead of one checkpoint.  It starts as all zero. */
typedef struct SpecPrecopy {
    int rounds;
    size_t last_dirty;
    size_t cursor;
} SpecPrecopy;

typedef struct SpecRamBackend {
    /* Takes over the untouched memory of a new block. */
    bool (*add)(SpecRam *ram, Error **errp);
    void (*remove)(SpecRam *ram);

    /* Zeroes and frees pages, unless a checkpoint needs them.  0 or -errno. */
    int (*discard)(SpecRam *ram, size_t page, size_t count);

    /*
     * Does a slice of what keeps the next checkpoint's pause short, while the
     * guest runs.  Returns false when the checkpoint should be taken.
     */
    bool (*prepare)(SpecPrecopy *precopy);

    /*
     * In a drained pause.  Returns how many pages it had to deal with, or -1
     * and then changes nothing.
     */
    ssize_t (*checkpoint)(uint64_t id, Error **errp);

    /* In a drained pause.  Releases checkpoint @id and all later ones. */
    size_t (*restore)(uint64_t id);

    /* Straight after that: makes @id a checkpoint again. */
    bool (*keep)(uint64_t id, Error **errp);

    void (*release)(uint64_t id);

    /* Optional.  Ends the use of a copy that the observer has lent. */
    void (*take_back)(SpecRam *ram, size_t page, const void *copy);

    /* Optional.  The set of checkpoints may have changed. */
    void (*notify)(void);

    /* The copies that only nested checkpoints make necessary. */
    size_t (*pinned_pages)(void);

    /* A migration or first sync will read all RAM.  There is no checkpoint. */
    bool (*settle)(Error **errp);

    /* Between these two, the blocks' watchers hear of writes.  Both are
     * optional. */
    bool (*watch)(Error **errp);
    void (*unwatch)(void);

    /* With the vCPUs paused: tells them what has been written. */
    void (*collect)(void);

    /* About how many pages that would add. */
    size_t (*count_uncollected)(void);

    /*
     * A page at checkpoint @id, or in a view.  The result may
     * or may not be @buffer.  @changed tells whether it was written since.
     */
    const void *(*read)(SpecRam *ram, uint64_t id, size_t page, void *buffer,
                        bool *changed);

    /*
     * Optional.  In a drained pause with no speculation open: makes a view of
     * the blocks in use, or returns 0.  Any thread can read and drop it.
     */
    uint64_t (*hold_view)(void);
    void (*drop_view)(SpecRam *ram, uint64_t view);

    void (*query)(SpeculationMemoryInfo *info);
} SpecRamBackend;

extern const SpecRamBackend spec_ram_portable;
extern const SpecRamBackend spec_ram_module;

const SpecRamBackend *spec_ram(void);

/*
 * Is shown the pages that have changed since the checkpoint before, in one that
 * cannot fail any more.  @changed gives a bitmap, or NULL.  Unless @lend is
 * NULL, it takes copies of them, which must stay until @take_back.
 */
typedef void SpecPageObserver(const unsigned long *(*changed)(SpecRam *ram),
                              void (*lend)(SpecRam *ram, size_t page,
                                           const void *copy));

/* NULL if there is none.  While there is, nothing is copied ahead. */
extern SpecPageObserver *spec_page_observer;

/* For backends: begins another round if it is worth it for @dirty pages. */
bool spec_precopy_next_round(SpecPrecopy *precopy, size_t dirty);

#endif
