/* SPDX-License-Identifier: GPL-2.0-or-later */
/* The guest's memory that the device uses. */
#include "qemu/osdep.h"
#include "exec/address-spaces.h"
#include "exec/memory.h"
#include "qemu/lockable.h"
#include "qemu/rcu.h"
#include "system/runstate.h"
#include "speculation/base/config.h"
#include "speculation/features/hints/shared.h"
#include "speculation/gate/output.h"
#include "speculation/gate/source.h"

typedef struct Mapping {
    MemoryRegion *region; /* with a reference; NULL: nothing is mapped */
    hwaddr offset;
    void *host;
} Mapping;

static bool initialized; /* before any flush, and for good */
static Mapping table_mapping;

/* Flushes complete in iothreads, and need this much. */
static QemuMutex lock;
static Mapping page_mapping;
static HintTable table;
static Marks latest;

static Marks published_commits;

void shared_init(void)
{
    qemu_mutex_init(&lock);
    qatomic_store_release(&initialized, true);
}

static void mapping_clear(Mapping *mapping)
{
    if (mapping->region) {
        memory_region_unref(mapping->region);
    }
    *mapping = (Mapping){};
}

/* A bounce buffer would not do.  No IOMMU is admitted. */
static bool mapping_set(Mapping *mapping, hwaddr address, hwaddr size)
{
    hwaddr offset, length = size;
    MemoryRegion *region;

    RCU_READ_LOCK_GUARD();
    region = address_space_translate(&address_space_memory, address, &offset,
                                     &length, true, MEMTXATTRS_UNSPECIFIED);
    if (length < size || !memory_region_is_ram(region) ||
        !memory_access_is_direct(region, true, MEMTXATTRS_UNSPECIFIED)) {
        return false;
    }
    memory_region_ref(region);
    *mapping = (Mapping){
        .region = region,
        .offset = offset,
        .host = memory_region_get_ram_ptr(region) + offset,
    };
    return true;
}

bool shared_set_page(uint64_t address)
{
    QEMU_LOCK_GUARD(&lock);
    mapping_clear(&page_mapping);
    return !address ||
           (QEMU_IS_ALIGNED(address, SPECVM_PAGE_ALIGN) &&
            mapping_set(&page_mapping, address, sizeof(struct specvm_page)));
}

bool shared_set_table(uint64_t address, uint64_t buckets)
{
    bool valid;

    mapping_clear(&table_mapping);
    valid = !address || (hint_table_is_valid(address, buckets) &&
                         mapping_set(&table_mapping, address,
                                     buckets * sizeof(struct specvm_bucket)));
    table.buckets = table_mapping.host;
    table.count = buckets;
    return valid;
}

bool shared_has_page(void)
{
    return page_mapping.host;
}

const HintTable *shared_table(void)
{
    return &table;
}

/* The RAM of a stopped VM must not change.  It gets all when it runs again. */
static struct specvm_page *page_for_writing(void)
{
    return runstate_is_running() ? page_mapping.host : NULL;
}

static void page_store(__u64 *member, uint64_t value)
{
    if (qatomic_read(member) != value) {
        qatomic_set(member, value);
        memory_region_set_dirty(page_mapping.region, page_mapping.offset,
                                sizeof(struct specvm_page));
    }
}

static void latest_raise(MarkSource source, uint64_t mark)
{
    struct specvm_page *page = page_for_writing();

    latest.of[source] = MAX(latest.of[source], table.base.of[source] + mark);
    if (page) {
        page_store(&page->latest.of[source], latest.of[source]);
    }
}

void shared_raise(MarkSource source, uint64_t mark)
{
    if (qatomic_load_acquire(&initialized)) {
        QEMU_LOCK_GUARD(&lock);
        latest_raise(source, mark);
    }
}

static uint64_t hinted_sources(void)
{
    return BIT(MARK_DISK) | BIT(MARK_MOUNT) |
           (spec_config->early_explicit ? BIT(MARK_EXPLICIT) : 0) |
           (spec_config->early_replica ? BIT(MARK_REPLICA) : 0);
}

bool shared_publish(uint64_t incarnation)
{
    Marks committed = spec_output_committed();
    bool has_advanced = !marks_equal(committed, published_commits);
    struct specvm_page *page;

    QEMU_LOCK_GUARD(&lock);
    page = page_for_writing();
    for (int source = 0; source < SPECVM_SOURCES; source++) {
        latest_raise(source, spec_source_current(source));
    }
    if (!page) {
        return false;
    }
    for (int source = 0; source < SPECVM_SOURCES; source++) {
        page_store(&page->committed.of[source],
                   table.base.of[source] + committed.of[source]);
    }
    page_store(&page->incarnation, incarnation);
    page_store(&page->hinted_sources, hinted_sources());
    published_commits = committed;
    return has_advanced;
}

Marks shared_latest(void)
{
    QEMU_LOCK_GUARD(&lock);
    return latest;
}

void shared_rebase(Marks guest_latest)
{
    QEMU_LOCK_GUARD(&lock);
    latest = table.base = guest_latest;

    /* What waits in the guest's page cache has moved with it. */
    table.base.of[MARK_MOUNT] = 0;
}
