/* SPDX-License-Identifier: GPL-2.0-or-later */
/* QEMU's log of the pages that have been written. */
#include "qemu/osdep.h"
#include "cpu.h"
#include "exec/exec-all.h"
#include "exec/ram_addr.h"
#include "system/kvm.h"
#include "speculation/core/ram/page-pool.h"
#include "speculation/state/ram/blocks.h"
#include "speculation/state/ram/hot-pages.h"

#define WORDS_PER_DIRTY_BLOCK (DIRTY_MEMORY_BLOCK_SIZE / BITS_PER_LONG)

QEMU_BUILD_BUG_ON(TARGET_PAGE_SIZE != POOL_PAGE_SIZE);

static int users;

bool spec_dirty_log_start(Error **errp)
{
    if (!memory_global_dirty_log_start(GLOBAL_DIRTY_SPECULATION, errp)) {
        return false;
    }
    qatomic_inc(&users);
    return true;
}

void spec_dirty_log_stop(void)
{
    if (qatomic_dec_fetch(&users) == 0) {
        memory_global_dirty_log_stop(GLOBAL_DIRTY_SPECULATION);
    }
}

bool spec_dirty_log_is_wanted(void)
{
    /* QEMU puts off a stop for as long as the VM stands still. */
    return qatomic_read(&users) ||
           qatomic_read(&global_dirty_tracking) & ~GLOBAL_DIRTY_SPECULATION;
}

void spec_dirty_log_mark(RAMBlock *block, size_t offset, size_t length)
{
    cpu_physical_memory_set_dirty_range(block->offset + offset, length,
                                        1 << DIRTY_MEMORY_MIGRATION);
}

void spec_dirty_log_sync(void)
{
    memory_global_dirty_log_sync(false);
}

/* Most of the log is zero, and a cache line of it is one test. */
static size_t dirty_log_count_clean(const unsigned long *log, size_t count)
{
    size_t i = 0;

    while (i + 8 <= count &&
           !(log[i] | log[i + 1] | log[i + 2] | log[i + 3] | log[i + 4] |
             log[i + 5] | log[i + 6] | log[i + 7])) {
        i += 8;
    }
    while (i < count && !log[i]) {
        i++;
    }
    return i;
}

/*
 * Moves @index on to the block's next word of the log that is not zero, and
 * returns that word, or NULL at page @end.  Blocks begin on a word.  Needs the
 * RCU lock.
 */
static unsigned long *dirty_log_next(RAMBlock *block, size_t *index, size_t end)
{
    DirtyMemoryBlocks *log =
        qatomic_rcu_read(&ram_list.dirty_memory[DIRTY_MEMORY_MIGRATION]);
    size_t words = BITS_TO_LONGS(end);

    while (*index < words) {
        size_t word = BIT_WORD(block->offset >> TARGET_PAGE_BITS) + *index;
        size_t within = word % WORDS_PER_DIRTY_BLOCK;
        size_t count = MIN(words - *index, WORDS_PER_DIRTY_BLOCK - within);
        unsigned long *piece =
            log->blocks[word / WORDS_PER_DIRTY_BLOCK] + within;
        size_t clean = dirty_log_count_clean(piece, count);

        *index += clean;
        if (clean < count) {
            return piece + clean;
        }
    }
    return NULL;
}

void spec_dirty_log_collect(SpecRam *ram, size_t start, size_t end,
                            PageSet *pages)
{
    RAMBlock *block = ram->block;
    size_t first_word = BIT_WORD(block->offset >> TARGET_PAGE_BITS);
    /* The ring protects a page as it is read, and TCG's fault is cheap. */
    bool spare_hot = kvm_enabled() && !kvm_dirty_ring_enabled();
    unsigned long *word;
    bool any = false;

    end = MIN(end, block->used_length >> TARGET_PAGE_BITS);
    if (start >= end) {
        return;
    }
    assert(start % BITS_PER_LONG == 0);
    RCU_READ_LOCK_GUARD();
    for (size_t index = BIT_WORD(start);
         (word = dirty_log_next(block, &index, end)); index++) {
        unsigned long bits = qatomic_xchg(word, 0);

        if (index == BIT_WORD(end)) {
            bits &= BITMAP_LAST_WORD_MASK(end);
        }
        page_set_add_word(pages, index, bits);
        spec_ram_note_written(ram, index, bits);
        if (spare_hot) {
            spec_hot_pages_note(first_word + index, bits);
        }
        any = true;
    }

    /* Without this, neither accelerator would log the next write. */
    if (any) {
        ram_addr_t offset = start << TARGET_PAGE_BITS;
        ram_addr_t length = (end - start) << TARGET_PAGE_BITS;

        cpu_physical_memory_dirty_bits_cleared(block->offset + offset, length);
        memory_region_clear_dirty_bitmap(block->mr, offset, length);
    }
}

size_t spec_dirty_log_count(RAMBlock *block)
{
    size_t pages = 0, end = block->used_length >> TARGET_PAGE_BITS;
    unsigned long *word;

    RCU_READ_LOCK_GUARD();
    for (size_t index = 0; (word = dirty_log_next(block, &index, end));
         index++) {
        pages += ctpopl(*word);
    }
    return pages;
}

void spec_dirty_log_invalidate(RAMBlock *block, size_t page, size_t count)
{
    ram_addr_t start = block->offset + (page << TARGET_PAGE_BITS);
    ram_addr_t length = count << TARGET_PAGE_BITS;

    /* A page is clean for TCG while it holds translated code. */
    if (tcg_enabled() &&
        !cpu_physical_memory_all_dirty(start, length, DIRTY_MEMORY_CODE)) {
        tb_invalidate_phys_range(start, start + length - 1);
    }
    if (block->mr->vga_logging_count) {
        cpu_physical_memory_set_dirty_range(start, length,
                                            1 << DIRTY_MEMORY_VGA);
    }
}
