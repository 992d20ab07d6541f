/* SPDX-License-Identifier: GPL-2.0-or-later */
/*
 * Domains: what the tasks that share memory depend on.
 *
 * They form a forest without locks.  A raise goes up the tree and reads each
 * link after it has raised that node; a join sets the link and then copies.
 * So one of the two always carries a mark across.
 */
#ifndef SPECVM_TRACKER_DOMAINS_H
#define SPECVM_TRACKER_DOMAINS_H

#include "marks.h"

static __always_inline struct domain *domain_at(__u32 id)
{
    return &records.domains[id % DOMAIN_COUNT];
}

static __always_inline bool domain_is_counted(__u32 id)
{
    return id >= FIRST_FREE_DOMAIN;
}

static __always_inline __u32 domain_get(__u32 id)
{
    if (domain_is_counted(id)) {
        __sync_fetch_and_add(&domain_at(id)->users, 1);
    }
    return id;
}

__noinline int domain_put(__u32 id)
{
#pragma nounroll
    for (int depth = 0; depth < MAX_DOMAIN_DEPTH; depth++) {
        struct domain *domain = domain_at(id);

        if (!domain_is_counted(id) ||
            __sync_fetch_and_add(&domain->users, -1) != 2) {
            break;
        }
        id = READ_ONCE(domain->parent);
        READ_ONCE(domain->users) = 0;
    }
    return 0;
}

static long domain_try_next(__u32 attempt, __u32 *found)
{
    __u32 id = __sync_fetch_and_add(&records.last_domain, 1) % DOMAIN_COUNT;
    struct domain *domain = domain_at(id);

    if (!domain_is_counted(id) ||
        __sync_val_compare_and_swap(&domain->users, 0, 2)) {
        return 0;
    }
    domain->needs = (struct dependency){};
    domain->parent = NO_DOMAIN;
    domain->shares_memory = false;
    *found = id;
    return 1;
}

/* Returns a domain with one reference and no marks. */
__noinline __u32 domain_new(void)
{
    __u32 id = FLOOR_DOMAIN;

    bpf_loop(DOMAIN_COUNT, domain_try_next, &id, 0);
    if (id == FLOOR_DOMAIN) {
        fall_back(FALLBACK_TASKS);
    }
    return id;
}

__noinline int domain_add_ancestors(__u32 id, struct dependency *sum)
{
#pragma nounroll
    for (int depth = 0; depth < MAX_DOMAIN_DEPTH; depth++) {
        id = READ_ONCE(domain_at(id)->parent);
        if (!id) {
            return 0;
        }
        dependency_add(sum, &domain_at(id)->needs);
    }
    fall_back(FALLBACK_SHARING);
    return 0;
}

/* Fills in the open marks that @id depends on.  Returns whether it has any. */
__noinline int domain_read(__u32 id, struct dependency *needs)
{
    struct domain *domain = domain_at(id);
    __u64 any = 0;

    if (!needs) {
        return false;
    }
    *needs = domain->needs;
    if (READ_ONCE(domain->parent)) {
        domain_add_ancestors(id, needs);
    }
    for_each_source(source) {
        __u64 mark = needs->marks.of[source];

        if (!mark) {
            continue;
        }
        if (mark == SPECVM_MARK_ALL) {
            mark = latest_mark(source);
        }
        if (!mark_is_open(source, mark)) {
            mark = 0;
        }
        needs->marks.of[source] = mark;
        any |= mark;
    }
    return any != 0;
}

/* Returns the parent, which is to be raised next. */
__noinline __u32 domain_raise_node(__u32 id, const struct dependency *to)
{
    if (!to) {
        return NO_DOMAIN;
    }
    dependency_raise(&domain_at(id)->needs, to);
    if (id == FLOOR_DOMAIN) {
        for_each_source(source) {
            mark_raise(&state.floor.of[source], to->marks.of[source]);
        }
    }
    return READ_ONCE(domain_at(id)->parent);
}

static __always_inline void domain_raise(__u32 id, const struct dependency *to)
{
#pragma nounroll
    for (int depth = 0; depth < MAX_DOMAIN_DEPTH; depth++) {
        id = domain_raise_node(id, to);
        if (!id) {
            return;
        }
    }
    fall_back(FALLBACK_SHARING);
}

/* Raises @id to @news, and records that it came about in that @way. */
__noinline int domain_learn(__u32 id, const struct dependency *news, __u32 way,
                            __u64 detail)
{
    struct domain *domain = domain_at(id);
    struct dependency rise = {};
    __u64 any = 0;

    if (!news) {
        return 0;
    }
    for_each_source(source) {
        __u64 mark = news->marks.of[source];

        /* An equal mark may be one that its raiser has yet to pass upwards. */
        if (!mark_is_open(source, mark)) {
            continue;
        }
        if (mark > READ_ONCE(domain->needs.marks.of[source])) {
            rise.steps[source] = step_record(news->steps[source], way, detail);
        } else if (id != FLOOR_DOMAIN && !READ_ONCE(domain->parent)) {
            continue;
        }
        rise.marks.of[source] = mark;
        any |= mark;
    }
    if (any) {
        domain_raise(id, &rise);
    }
    return 0;
}

__noinline int domain_learn_latest(__u32 id, __u32 sources, __u32 way,
                                   __u64 detail)
{
    struct dependency news = {};

    dependency_add_latest(&news, sources);
    return domain_learn(id, &news, way, detail);
}

/* From now on, @id depends on the latest marks of @sources at any moment. */
__noinline int domain_follow(__u32 id, __u32 sources, __u32 way, __u64 detail)
{
    struct dependency news = {};

    for_each_source(source) {
        news.marks.of[source] = -(__u64)(sources >> source & 1);
    }
    return domain_learn(id, &news, way, detail);
}

/* Passes what @from depends on to @to. */
__noinline int domain_tell(__u32 from, __u32 to, __u32 way, __u64 detail)
{
    struct dependency news = {};

    if (domain_read(from, &news)) {
        domain_learn(to, &news, way, detail);
    }
    return 0;
}

__noinline __u32 domain_root(__u32 id)
{
#pragma nounroll
    for (int depth = 0; depth < MAX_DOMAIN_DEPTH; depth++) {
        __u32 parent = READ_ONCE(domain_at(id)->parent);

        if (!parent) {
            break;
        }
        id = parent;
    }
    return id;
}

/*
 * Links lead to a lower rank, so there are no cycles.  Ranks are shuffled ids,
 * which keeps trees shallow; the floor's is the lowest.
 */
static __always_inline __u32 domain_rank(__u32 id)
{
    return (id - FLOOR_DOMAIN) * 0x9e3779b1u % DOMAIN_COUNT;
}

/* Returns false if another CPU linked one of the two first. */
__noinline int domain_try_join(__u32 a, __u32 b)
{
    struct dependency needs;
    __u32 lower, upper;

    a = domain_root(a);
    b = domain_root(b);
    if (a == b) {
        return true;
    }
    upper = domain_rank(a) < domain_rank(b) ? a : b;
    lower = upper == a ? b : a;
    if (__sync_val_compare_and_swap(&domain_at(lower)->parent, NO_DOMAIN,
                                    domain_get(upper))) {
        domain_put(upper);
        return false;
    }
    needs = domain_at(lower)->needs;
    domain_raise(upper, &needs);
    return true;
}

/* From now on, each depends on all that the other does. */
__noinline int domain_join(__u32 a, __u32 b)
{
    /* Linked, the kernel would make every later helper a member too. */
    if (a == KERNEL_DOMAIN || b == KERNEL_DOMAIN) {
        return domain_follow(a == KERNEL_DOMAIN ? b : a, ALL_SOURCES,
                             WAY_MAPPING, 0);
    }
#pragma nounroll
    for (int try = 0; try < MAX_RETRIES; try ++) {
        if (domain_try_join(a, b)) {
            return 0;
        }
    }
    fall_back(FALLBACK_CONTENTION);
    return 0;
}

#endif
