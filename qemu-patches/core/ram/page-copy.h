/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Copies scattered pages in batches.  A processor cannot guess which page comes
 * next, so one memcpy() after another waits for memory at the start of each.
 */
#ifndef SPECULATION_CORE_RAM_PAGE_COPY_H
#define SPECULATION_CORE_RAM_PAGE_COPY_H

#include <stddef.h>

#define PAGE_COPY_BATCH 256

/* It is empty if @count is 0. */
typedef struct PageCopier {
    size_t count;
    void *to[PAGE_COPY_BATCH];
    const void *from[PAGE_COPY_BATCH];
} PageCopier;

/*
 * The copy is made by the next flush at the latest, and both pages must stay
 * until then.  @to is aligned as malloc() aligns.
 */
void page_copier_add(PageCopier *copier, void *to, const void *from);

void page_copier_flush(PageCopier *copier);

#endif
