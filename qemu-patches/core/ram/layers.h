/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The history of one range of memory: a base, and layers of page copies.
 *
 *   base | layer of checkpoint 3 | layer of checkpoint 7 | pending layer
 *
 * Memory at a checkpoint is the base with the layers up to its own on top.
 * Nothing can go back past the oldest layer, so that one may be folded into
 * the base at leisure.  Finding a page takes the same time at any depth.
 * Not thread-safe.
 */
#ifndef SPECULATION_CORE_RAM_LAYERS_H
#define SPECULATION_CORE_RAM_LAYERS_H

#include <stdbool.h>
#include <stdint.h>

#include "speculation/core/ram/page-pool.h"

typedef struct Layers Layers;

/* @base holds @pages pages.  It and @pool must outlive the layers. */
Layers *layers_new(PagePool *pool, void *base, size_t pages);
void layers_free(Layers *layers);

/* Copies the present contents of these pages into the pending layer. */
void layers_capture_pages(Layers *layers, const size_t *pages, size_t count,
                          const void *memory);

/*
 * Captures without a copy: @contents stay where they are, and unchanged, until
 * layers_give_back().
 */
void layers_borrow(Layers *layers, size_t page, const void *contents);

/* Stops using @contents: folds or copies them if they are still needed. */
void layers_give_back(Layers *layers, size_t page, const void *contents);

/* Makes the pending layer that of @checkpoint, which is not 0 and rises. */
void layers_seal(Layers *layers, uint64_t checkpoint);

/* The number of checkpoints. */
size_t layers_depth(const Layers *layers);

/* Gives up going back to @checkpoint: its layer joins the next. */
void layers_release(Layers *layers, uint64_t checkpoint);

/*
 * Drops all that is newer than @checkpoint and releases it, so that
 * layers_read() gives memory as it was then.  Calls @dropped for each copy.
 */
void layers_rewind(Layers *layers, uint64_t checkpoint,
                   void (*dropped)(size_t page, void *opaque), void *opaque);

/* The newest captured contents of @page. */
const void *layers_read(const Layers *layers, size_t page);

/* The contents of @page at @checkpoint. */
const void *layers_read_at(const Layers *layers, uint64_t checkpoint,
                           size_t page, bool *captured_since);

/* Whether layers_read() gives the base. */
bool layers_page_is_base(const Layers *layers, size_t page);

/* Drops the copy of @page, which the caller changes in the base instead. */
void layers_forget(Layers *layers, size_t page);

/* Moves up to @limit pages of the oldest layer to the base; says how many. */
size_t layers_fold(Layers *layers, size_t limit);

/* The number of copies that cannot be folded. */
size_t layers_pinned_pages(const Layers *layers);

#endif
