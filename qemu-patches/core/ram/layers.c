/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The history of one range of memory: a base, and layers of page copies. */
#include "speculation/core/ram/layers.h"

#include <string.h>

#include "speculation/core/ram/page-copy.h"

#define PENDING 0

typedef struct Layer {
    GList link;
    uint64_t checkpoint;
    GQueue copies;
} Layer;

typedef struct PageCopy PageCopy;

struct PageCopy {
    GList link; /* in layer->copies */
    Layer *layer;
    size_t page;
    const void *contents;
    void *buffer; /* the same, from the pool; NULL if they are borrowed */
    /* The same page in other layers. */
    PageCopy *older;
    PageCopy *newer;
};

struct Layers {
    PagePool *pool;
    uint8_t *base;
    PageCopy **newest; /* by page; NULL if only the base has it */
    GQueue stack;      /* oldest first; the last is always pending */
    size_t copies;
};

static void layers_push_pending(Layers *layers)
{
    Layer *layer = g_new0(Layer, 1);

    layer->link.data = layer;
    layer->checkpoint = PENDING;
    g_queue_push_tail_link(&layers->stack, &layer->link);
}

static Layer *layers_pending(const Layers *layers)
{
    return layers->stack.tail->data;
}

static Layer *layers_oldest(const Layers *layers)
{
    return layers->stack.head->data;
}

static Layer *layers_find(const Layers *layers, uint64_t checkpoint)
{
    for (GList *link = layers->stack.tail->prev; link; link = link->prev) {
        Layer *layer = link->data;

        if (layer->checkpoint == checkpoint) {
            return layer;
        }
    }
    return NULL;
}

static void layers_set_contents(Layers *layers, PageCopy *copy,
                                const void *borrowed)
{
    if (copy->buffer) {
        page_pool_put(layers->pool, g_steal_pointer(&copy->buffer));
    }
    copy->contents = borrowed;
}

static void *layers_own_buffer(Layers *layers, PageCopy *copy)
{
    if (!copy->buffer) {
        copy->contents = copy->buffer = page_pool_get(layers->pool);
    }
    return copy->buffer;
}

static void layers_drop_copy(Layers *layers, PageCopy *copy)
{
    if (copy->older) {
        copy->older->newer = copy->newer;
    }
    if (copy->newer) {
        copy->newer->older = copy->older;
    } else {
        layers->newest[copy->page] = copy->older;
    }
    g_queue_unlink(&copy->layer->copies, &copy->link);
    layers_set_contents(layers, copy, NULL);
    layers->copies--;
    g_free(copy);
}

static void layers_drop_newest(Layers *layers, void (*dropped)(size_t, void *),
                               void *opaque)
{
    Layer *layer = g_queue_pop_tail_link(&layers->stack)->data;
    PageCopy *copy;

    while ((copy = g_queue_peek_tail(&layer->copies))) {
        if (dropped) {
            dropped(copy->page, opaque);
        }
        layers_drop_copy(layers, copy);
    }
    g_free(layer);
}

Layers *layers_new(PagePool *pool, void *base, size_t pages)
{
    Layers *layers = g_new0(Layers, 1);

    layers->pool = pool;
    layers->base = base;
    layers->newest = g_new0(PageCopy *, pages);
    layers_push_pending(layers);
    return layers;
}

void layers_free(Layers *layers)
{
    while (layers->stack.length) {
        layers_drop_newest(layers, NULL, NULL);
    }
    g_free(layers->newest);
    g_free(layers);
}

static PageCopy *layers_pending_copy(Layers *layers, size_t page)
{
    Layer *pending = layers_pending(layers);
    PageCopy *copy = layers->newest[page];

    if (!copy || copy->layer != pending) {
        PageCopy *older = copy;

        copy = g_new(PageCopy, 1);
        *copy = (PageCopy){
            .link.data = copy,
            .layer = pending,
            .page = page,
            .older = older,
        };
        if (older) {
            older->newer = copy;
        }
        g_queue_push_tail_link(&pending->copies, &copy->link);
        layers->newest[page] = copy;
        layers->copies++;
    }
    return copy;
}

/* The buffer of @page in the pending layer, for the caller to fill. */
static void *layers_pending_buffer(Layers *layers, size_t page)
{
    return layers_own_buffer(layers, layers_pending_copy(layers, page));
}

void layers_capture_pages(Layers *layers, const size_t *pages, size_t count,
                          const void *memory)
{
    PageCopier copier = {};

    for (size_t i = 0; i < count; i++) {
        __builtin_prefetch(&layers->newest[pages[i]]);
    }
    for (size_t i = 0; i < count; i++) {
        page_copier_add(&copier, layers_pending_buffer(layers, pages[i]),
                        (const uint8_t *)memory + pages[i] * POOL_PAGE_SIZE);
    }
    page_copier_flush(&copier);
}

void layers_borrow(Layers *layers, size_t page, const void *contents)
{
    layers_set_contents(layers, layers_pending_copy(layers, page), contents);
}

void layers_give_back(Layers *layers, size_t page, const void *contents)
{
    PageCopy *copy = layers->newest[page];

    while (copy && copy->contents != contents) {
        copy = copy->older;
    }
    if (copy && copy->layer == layers_oldest(layers)) {
        memcpy(layers->base + page * POOL_PAGE_SIZE, contents, POOL_PAGE_SIZE);
        layers_drop_copy(layers, copy);
    } else if (copy) {
        memcpy(layers_own_buffer(layers, copy), contents, POOL_PAGE_SIZE);
    }
}

void layers_seal(Layers *layers, uint64_t checkpoint)
{
    g_assert(checkpoint != PENDING);
    layers_pending(layers)->checkpoint = checkpoint;
    layers_push_pending(layers);
}

size_t layers_depth(const Layers *layers)
{
    return layers->stack.length - 1;
}

static void layers_move_copy(PageCopy *copy, Layer *to)
{
    g_queue_unlink(&copy->layer->copies, &copy->link);
    g_queue_push_tail_link(&to->copies, &copy->link);
    copy->layer = to;
}

/* Walks the smaller of the two, so that a chain of merges stays cheap. */
static void layers_merge(Layers *layers, Layer *older, Layer *newer)
{
    Layer *emptied = older;
    PageCopy *copy;

    if (older->copies.length < newer->copies.length) {
        while ((copy = g_queue_peek_head(&older->copies))) {
            if (copy->newer && copy->newer->layer == newer) {
                layers_drop_copy(layers, copy);
            } else {
                layers_move_copy(copy, newer);
            }
        }
    } else {
        while ((copy = g_queue_peek_head(&newer->copies))) {
            if (copy->older && copy->older->layer == older) {
                layers_drop_copy(layers, copy->older);
            }
            layers_move_copy(copy, older);
        }
        older->checkpoint = newer->checkpoint;
        emptied = newer;
    }
    g_queue_unlink(&layers->stack, &emptied->link);
    g_free(emptied);
}

void layers_release(Layers *layers, uint64_t checkpoint)
{
    Layer *layer = layers_find(layers, checkpoint);

    g_assert(layer);
    layers_merge(layers, layer, layer->link.next->data);
}

void layers_rewind(Layers *layers, uint64_t checkpoint,
                   void (*dropped)(size_t page, void *opaque), void *opaque)
{
    Layer *layer = layers_find(layers, checkpoint);

    g_assert(layer);
    while (layer->link.next) {
        layers_drop_newest(layers, dropped, opaque);
    }
    layer->checkpoint = PENDING;
}

const void *layers_read(const Layers *layers, size_t page)
{
    const PageCopy *copy = layers->newest[page];

    return copy ? copy->contents : layers->base + page * POOL_PAGE_SIZE;
}

const void *layers_read_at(const Layers *layers, uint64_t checkpoint,
                           size_t page, bool *captured_since)
{
    const PageCopy *copy = layers->newest[page];

    while (copy && (copy->layer->checkpoint == PENDING ||
                    copy->layer->checkpoint > checkpoint)) {
        copy = copy->older;
    }
    *captured_since = copy != layers->newest[page];
    return copy ? copy->contents : layers->base + page * POOL_PAGE_SIZE;
}

bool layers_page_is_base(const Layers *layers, size_t page)
{
    return !layers->newest[page];
}

void layers_forget(Layers *layers, size_t page)
{
    g_assert(layers->stack.length == 1);
    if (layers->newest[page]) {
        layers_drop_copy(layers, layers->newest[page]);
    }
}

size_t layers_fold(Layers *layers, size_t limit)
{
    Layer *oldest = layers_oldest(layers);
    size_t folded = MIN(limit, oldest->copies.length);
    GList *link = oldest->copies.head;
    PageCopier copier = {};

    for (size_t i = 0; i < folded; i++, link = link->next) {
        PageCopy *copy = link->data;

        page_copier_add(&copier, layers->base + copy->page * POOL_PAGE_SIZE,
                        copy->contents);
    }
    page_copier_flush(&copier);
    for (size_t i = 0; i < folded; i++) {
        layers_drop_copy(layers, g_queue_peek_head(&oldest->copies));
    }
    return folded;
}

size_t layers_pinned_pages(const Layers *layers)
{
    return layers->copies - layers_oldest(layers)->copies.length;
}
