/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Files that are read or written without a system call: through mappings, by
 * sockets that have borrowed their pages, or asynchronously.
 *
 * Those who map a file for writing join one domain, and so do those who map it
 * for reading while that lasts.  Any other mapper only watches.  The C library
 * has too many watchers to list, so they get their marks through the floor.
 */
#ifndef SPECVM_TRACKER_MAPPINGS_H
#define SPECVM_TRACKER_MAPPINGS_H

#include "domains.h"
#include "things.h"

#define NOTE_SHARED 0x1
#define NOTE_LENT 0x2   /* pipes or sockets may hold its pages */
#define NOTE_OPAQUE 0x4 /* writes to it complete at unknown times */

/* Lives as long as the inode is in memory. */
struct file_note {
    __u32 flags;
    __u32 domain; /* of the writable mappings; holds a reference */
    __u64 address_space;

    /* Of each pair, the first counts mappings; the second is how many ended. */
    __u32 writers, past_writers;
    __u32 watchers, past_watchers;
};

struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, 131072);
    __type(key, __u64);
    __type(value, struct file_note);
} file_notes SEC(".maps");

/* An insertion can fail while the allocator's cache is being refilled. */
static __always_inline void *find_or_insert(void *map, const __u64 *key,
                                            const void *initial)
{
    for (int try = 0; try < 3; try ++) {
        void *value = bpf_map_lookup_elem(map, key);

        if (value) {
            return value;
        }
        bpf_map_update_elem(map, key, initial, BPF_NOEXIST);
    }
    return bpf_map_lookup_elem(map, key);
}

static __always_inline struct file_note *note_make(__u64 key)
{
    static const struct file_note empty;
    struct file_note *note = find_or_insert(&file_notes, &key, &empty);

    if (!note) {
        fall_back(FALLBACK_FILES);
    }
    return note;
}

static __always_inline struct file_note *note_find(__u64 key)
{
    return object_has(key, COUNT_NOTED) ? bpf_map_lookup_elem(&file_notes, &key)
                                        : NULL;
}

static __always_inline void note_set(struct file_note *note, __u64 key,
                                     __u32 flag)
{
    if (READ_ONCE(note->flags) & flag) {
        return;
    }
    object_count(key, COUNT_NOTED, 1);
    if (__sync_fetch_and_or(&note->flags, flag)) {
        object_count(key, COUNT_NOTED, -1);
    }
}

__noinline int file_flag(__u64 key, __u32 flag)
{
    struct file_note *note = note_make(key);

    if (note) {
        note_set(note, key, flag);
    }
    return 0;
}

static __always_inline bool has_writers(struct file_note *note)
{
    return READ_ONCE(note->writers) != READ_ONCE(note->past_writers);
}

static __always_inline bool has_watchers(struct file_note *note)
{
    return READ_ONCE(note->watchers) != READ_ONCE(note->past_watchers);
}

/*
 * Adds to @sum what has reached the file past its slots.  Once no writable
 * mapping is left, that goes into the slots for good.
 */
static __always_inline bool mapping_read(__u64 key, struct dependency *sum)
{
    struct file_note *note = note_find(key);
    struct dependency needs = {};
    struct address_space *space;
    __u32 writers;
    bool ended;

    if (!note) {
        return false;
    }
    if (READ_ONCE(note->flags) & NOTE_OPAQUE) {
        dependency_add_latest(sum, ALL_SOURCES);
        return true;
    }
    writers = READ_ONCE(note->writers);
    if (writers == READ_ONCE(note->past_writers)) {
        return false;
    }
    space = (struct address_space *)note->address_space;
    ended = FETCH(space, i_mmap_writable.counter) <= 0;
    domain_read(note->domain, &needs);
    dependency_add(sum, &needs);
    if (ended) {
        object_raise(key, &needs);
        READ_ONCE(note->past_writers) = writers;
    }
    return true;
}

/* Passes @needs to all who may see a write to @file without asking for it. */
__noinline int mapping_tell(const struct thing *file,
                            const struct dependency *needs)
{
    __u32 audience = NO_DOMAIN;
    struct file_note *note;

    if (!file) {
        return 0;
    }
    note = note_find(file->key);
    if (note && READ_ONCE(note->flags) & NOTE_LENT) {
        audience = FLOOR_DOMAIN;
    } else if (file->flags & THING_MAPPED) {
        audience = note && has_writers(note) && !has_watchers(note)
                       ? note->domain
                       : FLOOR_DOMAIN;
    }
    if (audience) {
        domain_learn(audience, needs, WAY_CHANGE, file->detail);
    }
    return 0;
}

/* Before a mapping is made: if it is the only one, all watchers have gone. */
static __always_inline void mapping_prepare(__u64 key,
                                            struct address_space *space)
{
    struct file_note *note = bpf_map_lookup_elem(&file_notes, &key);
    __u32 watchers;

    if (note) {
        watchers = READ_ONCE(note->watchers);
        if (!FETCH(space, i_mmap.rb_root.rb_node)) {
            READ_ONCE(note->past_watchers) = watchers;
        }
    }
}

/* After @domain has mapped @file, whose detail is its address space. */
static __always_inline void mapping_add_writer(__u32 domain,
                                               const struct thing *file)
{
    struct file_note *note = note_make(file->key);
    __u32 first;

    domain_at(domain)->shares_memory = true;
    if (!note) {
        return;
    }
    note->address_space = file->detail;
    first = __sync_val_compare_and_swap(&note->domain, NO_DOMAIN,
                                        domain_get(domain));
    if (first) {
        domain_put(domain);
        domain_join(domain, first);
    }
    note_set(note, file->key, NOTE_SHARED);
    __sync_fetch_and_add(&note->writers, 1);
    if (has_watchers(note)) {
        domain_join(domain, FLOOR_DOMAIN);
    }

    /* Any store may change the file, whose mount may become xsync later. */
    if (READ_ONCE(note->flags) & (NOTE_OPAQUE | NOTE_LENT)) {
        domain_follow(domain, ALL_SOURCES, WAY_MAPPING, 0);
    } else if (!(file->flags & THING_VOLATILE)) {
        domain_follow(domain, ROLLBACK_SOURCES | SOURCE(MOUNT), WAY_MAPPING, 0);
    }
    if (READ_ONCE(note->flags) & NOTE_LENT) {
        domain_join(domain, FLOOR_DOMAIN);
    }
}

static __always_inline void mapping_add_watcher(__u32 domain, __u64 key)
{
    struct file_note *note = note_make(key);

    if (!note) {
        return;
    }
    if (!has_writers(note)) {
        __sync_fetch_and_add(&note->watchers, 1);
    }
    if (has_writers(note)) {
        domain_at(domain)->shares_memory = true;
        domain_join(domain, note->domain);
    }
    if (READ_ONCE(note->flags) & NOTE_OPAQUE) {
        domain_follow(domain, ALL_SOURCES, WAY_MAPPING, 0);
    }
}

/* Before a pipe or socket takes the file's pages in place of a copy. */
__noinline int mapping_lend(__u64 key)
{
    struct file_note *note = note_make(key);

    if (note) {
        note_set(note, key, NOTE_LENT);
        if (has_writers(note)) {
            domain_join(note->domain, FLOOR_DOMAIN);
        }
    }
    return 0;
}

/* When the file's inode leaves memory. */
static __always_inline void mapping_forget(__u64 key)
{
    struct file_note *note = bpf_map_lookup_elem(&file_notes, &key);
    struct dependency needs = {};
    __u32 flags, domain;

    if (!note) {
        return;
    }
    flags = note->flags;
    domain = note->domain;
    if (flags & NOTE_OPAQUE) {
        object_raise_to_latest(key);
    } else if (has_writers(note) && domain_read(domain, &needs)) {
        object_raise(key, &needs);
    }
    if (bpf_map_delete_elem(&file_notes, &key) == 0 && flags) {
        object_count(key, COUNT_NOTED, -1);
        domain_put(domain);
    }
}

#endif
