/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * The marks of files, pipes, sockets and the like.
 *
 * An object is only a 64-bit key, which names two slots of a fixed table.  A
 * writer raises both and a reader believes the lower, as in a count-min sketch.
 * A collision can therefore hold output, but never release it.  The table is
 * never full, needs no clean-up, and remembers a file past its inode's
 * eviction.
 */
#ifndef SPECVM_TRACKER_OBJECTS_H
#define SPECVM_TRACKER_OBJECTS_H

#include "marks.h"

static __always_inline __u64 key_of(__u64 space, __u64 name)
{
    __u64 key = (space * 0x9e3779b97f4a7c15ULL ^ name) * 0xd6e8feb86659fd93ULL;

    return (key ^ key >> 32) * 0x9e3779b97f4a7c15ULL;
}

static __always_inline struct slot *first_slot(__u64 key)
{
    return &records.slots[(key >> 48) % OBJECT_COUNT];
}

static __always_inline struct slot *second_slot(__u64 key)
{
    return &records.slots[(key >> 32) % OBJECT_COUNT];
}

static __always_inline void object_count(__u64 key, enum slot_count which,
                                         int change)
{
    __sync_fetch_and_add(&first_slot(key)->counts[which], change);
    __sync_fetch_and_add(&second_slot(key)->counts[which], change);
}

static __always_inline bool object_has(__u64 key, enum slot_count which)
{
    return READ_ONCE(first_slot(key)->counts[which]) &&
           READ_ONCE(second_slot(key)->counts[which]);
}

__noinline int object_raise(__u64 key, const struct dependency *to)
{
    if (to) {
        dependency_raise(&first_slot(key)->needs, to);
        dependency_raise(&second_slot(key)->needs, to);
    }
    return 0;
}

/* Adds the object's open marks to @sum.  Returns whether it has any. */
__noinline int object_read(__u64 key, __u32 device, struct dependency *sum)
{
    struct slot *first = first_slot(key), *second = second_slot(key);
    __u64 any = 0;

    if (!sum) {
        return false;
    }

    /* Counts first: a call raises the marks, and then takes its count back. */
    if (object_has(key, COUNT_RELAYING)) {
        dependency_add_latest(sum, ALL_SOURCES);
        return true;
    }
    if (object_has(key, COUNT_CHANGING)) {
        dependency_add_latest(sum, change_sources(device));
        any = 1;
    }
    for_each_source(source) {
        __u64 mark = READ_ONCE(first->needs.marks.of[source]), other;
        __u32 step;

        if (!mark || !mark_is_open(source, mark)) {
            continue;
        }
        step = first->needs.steps[source];
        other = READ_ONCE(second->needs.marks.of[source]);
        if (other < mark) {
            mark = other;
            step = second->needs.steps[source];
        }
        if (mark > sum->marks.of[source]) {
            sum->marks.of[source] = mark;
            sum->steps[source] = step;
            any |= mark;
        }
    }
    return any != 0;
}

/* For data that moves between objects without a task. */
__noinline int object_forward(__u64 from, __u64 to)
{
    struct dependency needs = {};

    if (object_read(from, 0, &needs)) {
        object_raise(to, &needs);
    }
    return 0;
}

__noinline int object_raise_to_latest(__u64 key)
{
    struct dependency needs = {};

    dependency_add_latest(&needs, ALL_SOURCES);
    return object_raise(key, &needs);
}

#endif
